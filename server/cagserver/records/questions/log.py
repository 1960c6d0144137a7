"""Reads one tenant's replies, the latest first."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, or_, select

from cagserver.prompt.events import CacheResult, Verdict
from cagserver.records.questions import signatures
from cagserver.records.questions.ids import time_of
from cagserver.records.questions.writing import Rating
from cagserver.records.tables import among, exchanges, replies

_WINDOW = 20_000
"""Replies that one transaction looks through, so that a long search holds up nothing."""
_MOST_CANDIDATES = 50_000
"""A search for which the index leaves more goes through the windows, and soon fills its page."""
_BEYOND_LIKE = re.compile(r"[^ -~]+|[%_\\]")
"""SQLite's LIKE knows the capitals of ASCII only. The others are its own signs."""


@dataclass(frozen=True)
class LogEntry:
    id: str
    at: float
    tenant: str
    question: str
    answer: str | None
    """None once words that it may quote have left the documents."""
    sources: list[str]
    verdict: Verdict
    cache: CacheResult
    corpus: str
    public: bool
    follow_up: bool
    rating: Rating | None
    comment: str | None


@dataclass(frozen=True)
class Filter:
    search: str = ""
    """Words that must all stand in the question, the answer or the comment."""
    verdict: Verdict | None = None
    ratings: tuple[Rating, ...] = ()


def candidates(connection: Connection, tenant: str, wanted: Filter) -> list[str] | None:
    """Exchanges among which are all that the search finds, but for those that it finds by a
    comment. None if no index narrows it down."""
    if wanted.ratings or not (wanted.search.strip() or wanted.verdict):
        return None
    if wanted.search.strip():
        chosen = signatures.candidates(tenant, wanted.search)
    else:
        chosen = select(exchanges.c.id).filter_by(tenant=tenant, verdict=wanted.verdict)
    found = connection.scalars(chosen.limit(_MOST_CANDIDATES + 1)).all()
    return list(found) if len(found) <= _MOST_CANDIDATES else None


def read(
    connection: Connection,
    tenant: str,
    wanted: Filter,
    since: str,
    before: str,
    limit: int,
    likely: list[str] | None = None,
    window: int = 0,
) -> tuple[list[LogEntry], str | None]:
    """Perhaps fewer than `limit`, and the `before` to go on with. That is None at the end.

    `likely` is from `candidates`.
    """
    window = window or _WINDOW
    ours, latest_first = replies.c.tenant == tenant, replies.c.id.desc()
    in_time = replies.c.id < before, replies.c.id >= since
    ids = select(replies.c.id).where(ours, *in_time).order_by(latest_first)
    if likely is not None:
        found = _matching(connection, wanted, likely, in_time, limit)
        commented = ids.where(replies.c.comment.is_not(None)).limit(window)
        found += (latest := connection.scalars(commented).all())
        edge = latest[-1] if len(latest) == window else None
        within = [among(connection, replies.c.id, (id for id in found if id >= (edge or "")))]
    elif wanted.ratings:
        ids = ids.where(replies.c.rating.is_not(None))  # which has an index of its own
        edge = connection.scalar(ids.offset(window - 1).limit(1))
        within = [replies.c.id.in_(ids.limit(window))]
    else:
        edge = connection.scalar(ids.offset(window - 1).limit(1))
        within = [replies.c.id < before, replies.c.id >= (edge or since)]
    texts = exchanges.c.question, exchanges.c.answer, replies.c.comment
    rated = [replies.c.rating.in_(wanted.ratings)] if wanted.ratings else []
    rows = connection.execute(
        select(*replies.c["id", "rating", "comment"], *(c for c in exchanges.c if c.name != "id"))
        .join_from(replies, exchanges, exchanges.c.id == replies.c.exchange)
        .where(ours, *within, *rated, *_conditions(connection, wanted, texts))
        .order_by(latest_first)
        .limit(limit)
    ).all()
    entries = [_entry(row) for row in rows if _holds(row, wanted.search)]
    return entries, rows[-1].id if len(rows) == limit else edge


def _matching(
    connection: Connection,
    wanted: Filter,
    likely: list[str],
    in_time: Iterable[ColumnElement[bool]],
    limit: int,
) -> list[str]:
    """The latest replies. In two steps, so that no planner takes to reading every reply."""
    conditions = _conditions(connection, wanted, (exchanges.c.question, exchanges.c.answer))
    chosen = select(exchanges.c.id).where(among(connection, exchanges.c.id, likely), *conditions)
    said = among(connection, replies.c.exchange, connection.scalars(chosen).all())
    ids = select(replies.c.id).where(said, *in_time).order_by(replies.c.id.desc())
    return list(connection.scalars(ids.limit(limit)))


def _conditions(
    connection: Connection, wanted: Filter, texts: Iterable[ColumnElement[str]]
) -> list[ColumnElement[bool]]:
    """These let through some that `_holds` does not."""
    # For SQLite, `ilike` would make a copy of each text in small letters, and for nothing.
    like = "LIKE" if connection.dialect.name == "sqlite" else "ILIKE"
    patterns = [f"%{_BEYOND_LIKE.sub('%', word)}%" for word in wanted.search.split()]
    conditions = [or_(*(text.bool_op(like)(each) for text in texts)) for each in patterns]
    return conditions + ([exchanges.c.verdict == wanted.verdict] if wanted.verdict else [])


def _holds(row: Row[Any], search: str) -> bool:
    if not search:
        return True
    text = f"{row.question}\n{row.answer or ''}\n{row.comment or ''}".casefold()
    return all(word in text for word in search.casefold().split())


def _entry(row: Row[Any]) -> LogEntry:
    return LogEntry(
        row.id,
        time_of(row.id),
        row.tenant,
        row.question,
        row.answer,
        row.sources.split("\n") if row.sources else [],
        row.verdict,
        row.cache,
        row.corpus,
        row.is_public,
        row.is_follow_up,
        row.rating,
        row.comment,
    )
