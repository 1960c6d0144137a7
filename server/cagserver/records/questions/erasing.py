"""Erases records. A function that returns a bool does a part, and says whether to call it again.

So no transaction outlasts its deadline, or keeps the database's other users waiting.
"""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, exists, func, select

from cagserver.records import tables
from cagserver.records.questions import signatures
from cagserver.records.questions.ids import AFTER_ALL
from cagserver.records.questions.writing import take_turn
from cagserver.records.tables import (
    exchanges,
    gap_vectors,
    insert_missing,
    purges,
    quotations,
    replies,
)

AT_ONCE = 2000
_DIGITS_NOTED = 4
"""Of a purged question's digest: too few to tell what it was, and enough to spare most others."""


def note_purge(
    connection: Connection, tenant: str, digest: str, before: str, is_removal: bool
) -> None:
    """So that neither another server's late write nor a restore brings the records back."""
    take_turn(connection)
    row = {"tenant": tenant, "digest_start": digest[:_DIGITS_NOTED], "before": before}
    connection.execute(insert_missing(connection, purges), row | {"is_removal": is_removal})


def purge(connection: Connection, tenant: str, digest_start: str, before: str) -> bool:
    """The replies before an id, to the questions whose digests start so."""
    take_turn(connection)
    chosen = select(replies.c.id).where(replies.c.id < before)
    if digest_start:
        digests = exchanges.c.digest >= digest_start, exchanges.c.digest < digest_start + AFTER_ALL
        asked = select(exchanges.c.id).where(exchanges.c.tenant == tenant, *digests)
        chosen = chosen.where(replies.c.exchange.in_(asked))
    else:
        chosen = chosen.where(replies.c.tenant == tenant)
    return _delete(connection, tenant, replies.c.id.in_(chosen.limit(AT_ONCE)))


def expire(connection: Connection, tenant: str, before: str) -> bool:
    """Old purges bar nothing any more. A removal also bars uploads, which never expire."""
    old = purges.delete().filter_by(tenant=tenant, is_removal=False)
    connection.execute(old.where(purges.c.before < before))
    return purge(connection, tenant, "", before)


def quoted(connection: Connection, tenant: str) -> dict[str, list[str] | None]:
    """What the tenant's recorded answers may quote. A passage has the sources of one answer that
    cites it, and a corpus has None."""
    # A look-up for each digest. GROUP BY would read a row for each answer.
    ours = select(func.min(quotations.c.quoted)).filter_by(tenant=tenant)
    digests = ours.cte(recursive=True)
    latest = digests.c[0]
    following = ours.where(quotations.c.quoted > latest).scalar_subquery()
    digests = digests.union_all(select(following).where(latest.is_not(None)))
    digest = digests.c[0]
    one = select(quotations.c.exchange).filter_by(tenant=tenant, quoted=digest).limit(1)
    rows = connection.execute(
        select(digest, *exchanges.c["verdict", "passages", "sources"]).join_from(
            digests, exchanges, exchanges.c.id == one.correlate(digests).scalar_subquery()
        )
    )
    return {
        found: sources.split("\n") if verdict == "supported" and passages else None
        for found, verdict, passages, sources in rows
    }


def erase_answers(connection: Connection, tenant: str, gone: Sequence[str]) -> bool:
    """Those that may quote any of `gone`. Their questions, verdicts and ratings stay."""
    take_turn(connection)
    quoting = select(quotations.c.exchange).filter_by(tenant=tenant)
    ids = connection.scalars(quoting.where(quotations.c.quoted.in_(gone)).limit(AT_ONCE)).all()
    if ids:
        blank = exchanges.update().values(answer=None, sources=None)
        left = blank.where(exchanges.c.id.in_(ids)).returning(*exchanges.c["id", "question"])
        signatures.store(connection, [(tenant, id, text) for id, text in connection.execute(left)])
        connection.execute(quotations.delete().where(quotations.c.exchange.in_(ids)))
    return len(ids) == AT_ONCE


def carry_over(connection: Connection, tenant: str, old: str, new: str) -> bool:
    """What may quote the corpus `old` now goes with `new`, which holds all of it."""
    take_turn(connection)
    # A restore brings back the old row beside the one that was carried over.
    carried = select(quotations.c.exchange).filter_by(tenant=tenant, quoted=new)
    twice = quotations.delete().filter_by(tenant=tenant, quoted=old)
    connection.execute(twice.where(quotations.c.exchange.in_(carried.correlate(None))))
    some = select(quotations.c.exchange).filter_by(tenant=tenant, quoted=old).limit(AT_ONCE)
    moved = quotations.update().where(quotations.c.exchange.in_(some)).values(quoted=new)
    return connection.execute(moved).rowcount == AT_ONCE


def _delete(connection: Connection, tenant: str, which: ColumnElement[bool]) -> bool:
    """Replies, and all that no other reply needs."""
    deleted = replies.delete().where(replies.c.tenant == tenant, which)
    used = connection.scalars(deleted.returning(replies.c.exchange)).all()
    if used:
        is_shared = exists().where(replies.c.exchange == exchanges.c.id)
        unused = exchanges.delete().where(exchanges.c.id.in_(set(used)), ~is_shared)
        gone = connection.execute(unused.returning(exchanges.c.id, exchanges.c.digest)).all()
        for table in (quotations, tables.signatures):
            connection.execute(table.delete().where(table.c.exchange.in_([row.id for row in gone])))
        vectors = gap_vectors.delete().filter_by(tenant=tenant)
        vectors = vectors.where(gap_vectors.c.digest.in_({row.digest for row in gone}))
        same = exchanges.c.tenant == tenant, exchanges.c.digest == gap_vectors.c.digest
        connection.execute(vectors.where(~exists().where(*same)))
    return len(used) == AT_ONCE
