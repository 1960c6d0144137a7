"""Uploaded documents. They are kept nowhere else, and every server on the database serves them.

The tables are imported within each transaction, so that SQLAlchemy loads late and off the loop.
"""

import hashlib
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cagserver.records.database import Records

if TYPE_CHECKING:
    from sqlalchemy import ColumnElement, Connection

Revision = tuple[int, int]
"""Differs after any change to a tenant's uploads."""


@dataclass(frozen=True)
class StoredUpload:
    digest: str
    size: int
    revision: int


class Uploads:
    def __init__(
        self, records: Records, hidden: "Callable[[Connection], Mapping[str, float]]"
    ) -> None:
        """`hidden` has, by tenant, the time up to which its name's uploads are another's."""
        self._records, self._hidden = records, hidden

    async def put(self, tenant: str, name: str, content: bytes) -> None:
        stored_at = time.time()

        def upsert(connection: "Connection") -> None:
            from cagserver.records.tables import insert_or_replace, uploads

            about = {"digest": hashlib.sha256(content).hexdigest(), "size": len(content)}
            about |= {"stored_at": stored_at, "revision": secrets.randbits(31)}
            row = {"tenant": tenant, "name": name, "content": content} | about
            connection.execute(insert_or_replace(connection, uploads), row)

        await self._records.transact(upsert)

    async def get(self, tenant: str, name: str) -> bytes | None:
        def select(connection: "Connection") -> bytes | None:
            from cagserver.records.tables import uploads

            named = uploads.select().filter_by(tenant=tenant, name=name)
            row = connection.execute(named.where(*self._visible(connection))).first()
            return bytes(row.content) if row else None

        return await self._records.transact(select)

    async def delete(self, tenant: str, name: str) -> bool:
        """False if there was none."""

        def delete(connection: "Connection") -> bool:
            from cagserver.records.tables import uploads

            named = uploads.delete().filter_by(tenant=tenant, name=name)
            return connection.execute(named.where(*self._visible(connection))).rowcount > 0

        return await self._records.transact(delete)

    async def listing(self, tenant: str) -> dict[str, StoredUpload]:
        def select(connection: "Connection") -> dict[str, StoredUpload]:
            from cagserver.records.tables import uploads

            ours = uploads.select().filter_by(tenant=tenant).where(*self._visible(connection))
            ours = ours.with_only_columns(*uploads.c["name", "digest", "size", "revision"])
            return {name: StoredUpload(*about) for name, *about in connection.execute(ours)}

        return await self._records.transact(select)

    async def revisions(self) -> dict[str, Revision]:
        """Of each tenant that has uploads."""

        def select(connection: "Connection") -> dict[str, Revision]:
            from sqlalchemy import func, select

            from cagserver.records.tables import uploads

            sums = select(uploads.c.tenant, func.count(), func.sum(uploads.c.revision))
            rows = connection.execute(
                sums.where(*self._visible(connection)).group_by(uploads.c.tenant)
            )
            return {tenant: (count, int(total)) for tenant, count, total in rows}

        return await self._records.transact(select)

    def _visible(self, connection: "Connection") -> list["ColumnElement[bool]"]:
        from cagserver.records.tables import uploads

        return [
            (uploads.c.tenant != tenant) | (uploads.c.stored_at > until)
            for tenant, until in self._hidden(connection).items()
        ]
