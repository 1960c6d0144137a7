"""Uploaded documents. They are kept nowhere else, and every server on the database serves them."""

import hashlib
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, func, select

from cagserver.records.database import Records
from cagserver.records.tables import insert_or_replace, uploads

Revision = tuple[int, int]
"""Differs after any change to a tenant's uploads."""


@dataclass(frozen=True)
class StoredUpload:
    digest: str
    size: int
    revision: int


class Uploads:
    def __init__(
        self, records: Records, hidden: Callable[[Connection], Mapping[str, float]]
    ) -> None:
        """`hidden` has, by tenant, the time up to which its name's uploads are another's."""
        self._records, self._hidden = records, hidden

    async def put(self, tenant: str, name: str, content: bytes) -> None:
        stored_at = time.time()

        def work(connection: Connection) -> None:
            about = {"digest": hashlib.sha256(content).hexdigest(), "size": len(content)}
            about |= {"stored_at": stored_at, "revision": secrets.randbits(31)}
            row = {"tenant": tenant, "name": name, "content": content} | about
            connection.execute(insert_or_replace(connection, uploads), row)

        await self._records.transact(work)

    async def get(self, tenant: str, name: str) -> bytes | None:
        def work(connection: Connection) -> bytes | None:
            named = select(uploads.c.content).filter_by(tenant=tenant, name=name)
            content = connection.scalar(named.where(*self._visible(connection)))
            return None if content is None else bytes(content)

        return await self._records.transact(work)

    async def delete(self, tenant: str, name: str) -> bool:
        """False if there was none."""

        def work(connection: Connection) -> bool:
            named = uploads.delete().filter_by(tenant=tenant, name=name)
            return connection.execute(named.where(*self._visible(connection))).rowcount > 0

        return await self._records.transact(work)

    async def listing(self, tenant: str) -> dict[str, StoredUpload]:
        ours = select(*uploads.c["name", "digest", "size", "revision"]).filter_by(tenant=tenant)
        rows = await self._records.transact(
            lambda c: c.execute(ours.where(*self._visible(c))).all()
        )
        return {name: StoredUpload(*about) for name, *about in rows}

    async def revisions(self) -> dict[str, Revision]:
        """Of each tenant that has uploads."""
        sums = select(uploads.c.tenant, func.count(), func.sum(uploads.c.revision))
        sums = sums.group_by(uploads.c.tenant)
        rows = await self._records.transact(
            lambda c: c.execute(sums.where(*self._visible(c))).all()
        )
        return {tenant: (count, int(total)) for tenant, count, total in rows}

    def _visible(self, connection: Connection) -> list[ColumnElement[bool]]:
        return [
            (uploads.c.tenant != tenant) | (uploads.c.stored_at > until)
            for tenant, until in self._hidden(connection).items()
        ]
