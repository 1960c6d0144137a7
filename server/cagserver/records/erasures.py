"""Erasures that were promised and are not yet confirmed.

The tables are imported within each transaction, so that SQLAlchemy loads late and off the loop.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from cagserver.records.database import Records

if TYPE_CHECKING:
    from sqlalchemy import Connection

_IDS_AT_ONCE = 500
"""A statement takes only so many values."""


@dataclass(frozen=True)
class Erasure:
    id: str
    tenant: str
    place: str
    detail: str


class PendingErasures:
    """One server's. Others on the same database have their own state folders to erase from."""

    def __init__(self, records: Records, server: str) -> None:
        self._records = records
        self._server = server

    async def add(self, erasures: Sequence[Erasure]) -> None:
        """An id that is already pending stays as it is."""
        rows = [asdict(erasure) | {"server": self._server} for erasure in erasures]

        def insert(connection: "Connection") -> None:
            from cagserver.records.tables import insert_missing, pending_erasures

            connection.execute(insert_missing(connection, pending_erasures), rows)

        if rows:
            await self._records.transact(insert)

    async def all(self) -> list[Erasure]:
        """Oldest first."""

        def select(connection: "Connection") -> list[Erasure]:
            from cagserver.records.tables import pending_erasures as table

            ours = table.select().where(table.c.server == self._server).order_by(table.c.position)
            return [Erasure(r.id, r.tenant, r.place, r.detail) for r in connection.execute(ours)]

        return await self._records.transact(select)

    async def remove(self, ids: Sequence[str]) -> None:
        batches = [ids[start : start + _IDS_AT_ONCE] for start in range(0, len(ids), _IDS_AT_ONCE)]

        def delete(connection: "Connection") -> None:
            from cagserver.records.tables import pending_erasures as table

            ours = table.delete().where(table.c.server == self._server)
            for batch in batches:
                connection.execute(ours.where(table.c.id.in_(batch)))

        if batches:
            await self._records.transact(delete)
