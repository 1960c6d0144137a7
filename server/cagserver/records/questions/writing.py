"""Adds replies and their ratings."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import JSON, Connection, Text, case, cast, func, literal, select

from cagserver.prompt.events import CacheResult, Verdict
from cagserver.records.questions import signatures
from cagserver.records.tables import exchanges, insert_missing, purges, quotations, replies

Rating = Literal["up", "down"]
GAP_VERDICTS = ("declined", "unsupported")
RATED_DOWN = "rated_down"

_LOCK = int.from_bytes(b"cag_asks")
_NOT_STORABLE = re.compile(r"[\x00\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Exchange:
    id: str
    tenant: str
    digest: str
    """The question's, as the caches and purges know it."""
    question: str
    answer: str | None
    sources: list[str]
    passages: list[str]
    """Digests of those that it cites."""
    verdict: Verdict
    cache: CacheResult
    corpus: str
    is_public: bool
    is_follow_up: bool

    @property
    def keeps_to_its_passages(self) -> bool:
        """Any other answer may hold any words of its corpus."""
        return self.verdict == "supported" and bool(self.passages)

    @property
    def quoted(self) -> list[str]:
        """Digests of all that the answer may quote."""
        if self.answer is None:
            return []
        return self.passages if self.keeps_to_its_passages else [self.corpus]


def storable(text: str) -> str:
    return _NOT_STORABLE.sub("\ufffd", text)


def take_turn(connection: Connection) -> None:
    """Or one server could add to what another is erasing. SQLite has one writer anyway."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_LOCK})")


def add(connection: Connection, said: Mapping[str, Exchange], by_id: Mapping[str, str]) -> None:
    """`by_id` names each reply's exchange among those `said`. Adding twice changes nothing."""
    take_turn(connection)
    if not (by_id := _unpurged(connection, said, by_id)):
        return
    used = set(by_id.values())
    known = set(connection.scalars(select(exchanges.c.id).where(exchanges.c.id.in_(used))))
    if new := [said[each] for each in used - known]:
        connection.execute(exchanges.insert(), list(map(_row, new)))
        texts = ((each.tenant, each.id, f"{each.question} {each.answer or ''}") for each in new)
        signatures.store(connection, ((tenant, id, storable(text)) for tenant, id, text in texts))
    if quoted := [
        {"tenant": each.tenant, "quoted": digest, "exchange": each.id}
        for each in new
        for digest in each.quoted
    ]:
        connection.execute(insert_missing(connection, quotations), quoted)
    _add_replies(connection, by_id)


def rate(connection: Connection, tenant: str, id: str, rating: Rating, comment: str) -> bool:
    """Replaces an earlier rating. False if the tenant has no such reply."""
    ours = (replies.c.tenant == tenant, replies.c.id == id)
    about = select(exchanges.c.digest, exchanges.c.verdict, replies.c.reason, replies.c.rating)
    found = connection.execute(about.where(exchanges.c.id == replies.c.exchange, *ours)).first()
    if found is None:
        return False
    changes: dict[str, str | None] = {"rating": rating, "comment": storable(comment) or None}
    if rating == "down" and found.rating != "down":
        changes |= {"gap": found.digest, "reason": RATED_DOWN}
    elif rating == "up" and found.reason == RATED_DOWN:
        is_gap = found.verdict in GAP_VERDICTS
        changes |= {"reason": found.verdict} if is_gap else {"gap": None, "reason": None}
    connection.execute(replies.update().where(*ours).values(changes))
    return True


def _row(exchange: Exchange) -> dict[str, object]:
    answer = exchange.answer
    return {name: getattr(exchange, name) for name in Exchange.__slots__} | {
        "question": storable(exchange.question),
        "answer": None if answer is None else storable(answer),
        "sources": None if answer is None else storable("\n".join(exchange.sources)),
        "passages": " ".join(exchange.passages),
    }


def _unpurged(
    connection: Connection, said: Mapping[str, Exchange], by_id: Mapping[str, str]
) -> Mapping[str, str]:
    """A purge on any server also bars the replies that had begun, and were not yet written."""
    for purge in connection.execute(purges.select().where(purges.c.before > min(by_id))):
        barred = {
            each.id
            for each in said.values()
            if each.tenant == purge.tenant and each.digest.startswith(purge.digest_start)
        }
        by_id = {id: of for id, of in by_id.items() if of not in barred or id >= purge.before}
    return by_id


def _add_replies(connection: Connection, by_id: Mapping[str, str]) -> None:
    """As one JSON value: binding row after row would cost each cache hit more than serving it."""
    text = literal(json.dumps(by_id), Text)
    is_sqlite = connection.dialect.name == "sqlite"
    each = func.json_each(text) if is_sqlite else func.json_each_text(cast(text, JSON))
    pairs = each.table_valued("key", "value")
    is_gap = exchanges.c.verdict.in_(GAP_VERDICTS)
    gap, reason = case((is_gap, exchanges.c.digest)), case((is_gap, exchanges.c.verdict))
    rows = select(exchanges.c.tenant, pairs.c.key, exchanges.c.id, gap, reason)
    connection.execute(
        insert_missing(connection, replies).from_select(
            ["tenant", "id", "exchange", "gap", "reason"],
            rows.where(exchanges.c.id == pairs.c.value),
        )
    )
