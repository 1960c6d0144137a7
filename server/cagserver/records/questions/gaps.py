"""The questions that were declined, unsupported or rated down, and are still open."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, and_, func, select

from cagserver.records.questions.erasing import AT_ONCE
from cagserver.records.questions.writing import GAP_VERDICTS, RATED_DOWN, take_turn
from cagserver.records.tables import among, exchanges, gap_vectors, insert_or_replace, replies


@dataclass(frozen=True)
class OpenQuestion:
    digest: str
    count: int
    declined: int
    unsupported: int
    rated_down: int
    latest: str
    """The id of its last reply that fell short. The other fields are of that reply."""
    question: str
    answer: str | None
    corpus: str
    is_public: bool


def most_asked(connection: Connection, tenant: str, since: str, limit: int) -> list[OpenQuestion]:
    """Of equal ones, the latest first. The counting reads only the index of open gaps."""
    count, latest = func.count().label("replies"), func.max(replies.c.id).label("latest")
    reasons = [
        func.count().filter(replies.c.reason == each).label(each)
        for each in (*GAP_VERDICTS, RATED_DOWN)
    ]
    is_recent = replies.c.id.concat("") >= since  # a bare id would draw SQLite to the wrong index
    top = (
        select(replies.c.gap, count, *reasons, latest)
        .where(replies.c.tenant == tenant, replies.c.gap.is_not(None), is_recent)
        .group_by(replies.c.gap)
        .order_by(count.desc(), latest.desc())
        .limit(limit)
        .subquery()
    )
    found = (
        select(top, *exchanges.c["question", "answer", "corpus", "is_public"])
        .join_from(top, replies, and_(replies.c.tenant == tenant, replies.c.id == top.c.latest))
        .join(exchanges, exchanges.c.id == replies.c.exchange)
        .order_by(top.c.replies.desc(), top.c.latest.desc())
    )
    return [OpenQuestion(*row) for row in connection.execute(found)]


def rejected_passages(connection: Connection, tenant: str, digest: str) -> set[str]:
    """Those that a question's answers cited when they were rated down."""
    ids = select(replies.c.id).filter_by(tenant=tenant, gap=digest, reason=RATED_DOWN)
    down = select(replies.c.exchange).filter_by(tenant=tenant).where(replies.c.id.in_(ids))
    cited = connection.scalars(select(exchanges.c.passages).where(exchanges.c.id.in_(down)))
    return {passage for passages in cited for passage in passages.split()}


def close(connection: Connection, tenant: str, digests: Sequence[str], before: str) -> bool:
    """Does a part, and says whether to call it again. The replies stay in the log."""
    ours = replies.c.tenant == tenant
    some = select(replies.c.id).where(ours, replies.c.gap.in_(digests), replies.c.id < before)
    some = some.order_by(replies.c.gap)  # or SQLite would read all replies, not the index of gaps
    closed = replies.update().where(ours, replies.c.id.in_(some.limit(AT_ONCE)))
    return connection.execute(closed.values(gap=None, reason=None)).rowcount == AT_ONCE


def stored_vectors(
    connection: Connection, tenant: str, model: str, digests: Collection[str]
) -> dict[str, bytes]:
    """By which gaps are grouped. Each is erased with the last record of its question."""
    ours = select(gap_vectors.c.digest, gap_vectors.c.vector).filter_by(tenant=tenant, model=model)
    rows = connection.execute(ours.where(among(connection, gap_vectors.c.digest, digests)))
    return {digest: bytes(vector) for digest, vector in rows}


def store_vectors(
    connection: Connection, tenant: str, model: str, vectors: Mapping[str, bytes]
) -> None:
    """Leaves out the questions that have been purged meanwhile."""
    take_turn(connection)
    asked = select(exchanges.c.digest).filter_by(tenant=tenant).distinct()
    rows = [
        {"tenant": tenant, "digest": digest, "model": model, "vector": vectors[digest]}
        for digest in connection.scalars(asked.where(exchanges.c.digest.in_(vectors)))
    ]
    if rows:
        connection.execute(insert_or_replace(connection, gap_vectors), rows)
