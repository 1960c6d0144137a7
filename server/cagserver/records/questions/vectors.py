"""The vectors by which gaps are grouped. Each is erased with the last record of its question."""

from collections.abc import Collection, Mapping

from sqlalchemy import Connection, select

from cagserver.records.questions.writing import take_turn
from cagserver.records.tables import among, exchanges, gap_vectors, insert_or_replace


def stored(
    connection: Connection, tenant: str, model: str, digests: Collection[str]
) -> dict[str, bytes]:
    ours = select(gap_vectors.c.digest, gap_vectors.c.vector).filter_by(tenant=tenant, model=model)
    rows = connection.execute(ours.where(among(connection, gap_vectors.c.digest, digests)))
    return {digest: bytes(vector) for digest, vector in rows}


def store(connection: Connection, tenant: str, model: str, vectors: Mapping[str, bytes]) -> None:
    """Leaves out the questions that have been purged meanwhile."""
    take_turn(connection)
    asked = select(exchanges.c.digest).filter_by(tenant=tenant).distinct()
    rows = [
        {"tenant": tenant, "digest": digest, "model": model, "vector": vectors[digest]}
        for digest in connection.scalars(asked.where(exchanges.c.digest.in_(vectors)))
    ]
    if rows:
        connection.execute(insert_or_replace(connection, gap_vectors), rows)
