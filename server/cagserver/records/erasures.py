"""Erasures that were promised and are not yet confirmed."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from cagserver.records.database import Records
from cagserver.records.tables import among, insert_missing
from cagserver.records.tables import pending_erasures as table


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
        if rows := [asdict(erasure) | {"server": self._server} for erasure in erasures]:
            await self._records.transact(
                lambda c: c.execute(insert_missing(c, table), rows).close()
            )

    async def all(self) -> list[Erasure]:
        """Oldest first."""
        ours = table.select().filter_by(server=self._server).order_by(table.c.position)
        rows = await self._records.transact(lambda c: c.execute(ours).all())
        return [Erasure(row.id, row.tenant, row.place, row.detail) for row in rows]

    async def remove(self, ids: Sequence[str]) -> None:
        ours = table.delete().filter_by(server=self._server)
        await self._records.transact(
            lambda c: c.execute(ours.where(among(c, table.c.id, ids))).close()
        )
