"""A store that may cost hits but never answers: a breaker, and a checksum on every record."""

import logging
import sys
import zlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from cagserver.cache.stores.protocol import Kind, Ranked, Record, Store, StoreError
from cagserver.errors import Unavailable

T = TypeVar("T")
log = logging.getLogger(__name__)

_FORMAT = b"\x01"


class GuardedStore:
    """While the store is down no request waits on it. Only `upkeep` tries it again."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._down = False
        self.name = store.name
        self.fault: str | None = None
        self.errors = 0

    async def get(self, tenant: str, kind: Kind, key: str) -> bytes | None:
        sealed = await self._try(lambda: self._store.get(tenant, kind, key), None)
        return _unseal(tenant, key, sealed) if sealed else None

    async def put(self, records: Sequence[Record]) -> None:
        async def write() -> None:
            await self._store.put(
                [replace(r, value=_header(r.tenant, r.key, r.value) + r.value) for r in records]
            )
            self._recovered()

        await self._try(write, None)

    async def touch(self, tenant: str, kind: Kind, keys: Sequence[str]) -> None:
        await self._try(lambda: self._store.touch(tenant, kind, keys), None)

    async def ranked(
        self, tenant: str, kind: Kind, limit: int, above: float | None = None
    ) -> list[Ranked]:
        rows: list[Ranked] = await self._try(
            lambda: self._store.ranked(tenant, kind, limit, above), []
        )
        return _unsealed(tenant, rows)

    async def to_purge(self, tenant: str, kind: Kind) -> list[Ranked]:
        """Every record of a kind."""
        with self._purging():
            return _unsealed(tenant, await self._store.ranked(tenant, kind, sys.maxsize, None))

    async def erase(self, tenant: str, fragment: str, *, purge: bool) -> int:
        with self._purging():
            return await self._store.erase(tenant, fragment, purge=purge)

    async def lease(self, tenant: str, key: str, holder: str, seconds: float) -> bool:
        return await self._try(lambda: self._store.lease(tenant, key, holder, seconds), True)

    async def upkeep(self) -> None:
        try:
            await self._store.upkeep()
        except StoreError as error:
            self._failed(error)
        else:
            if self._down:
                self._down = False
                self._recovered()

    async def close(self) -> None:
        await self._store.close()

    async def _try(self, call: Callable[[], Awaitable[T]], otherwise: T) -> T:
        if self._down:
            return otherwise
        try:
            return await call()
        except StoreError as error:
            self._failed(error)
            return otherwise

    @contextmanager
    def _purging(self) -> Iterator[None]:
        """The one kind of call whose failure the caller must hear of."""
        try:
            yield
        except StoreError as error:
            self._failed(error)
            raise Unavailable(f"The answer store is failing ({error}).") from None

    def _failed(self, error: StoreError) -> None:
        if self.fault is None:
            log.warning("The answer cache is failing, so answers are generated afresh. %s", error)
        self.fault = str(error)
        self.errors += 1
        self._down |= error.down

    def _recovered(self) -> None:
        if self.fault is not None and not self._down:
            log.info("The answer cache works again.")
            self.fault = None


def _header(tenant: str, key: str, value: bytes) -> bytes:
    return _FORMAT + zlib.crc32(value, zlib.crc32(f"{tenant}:{key}".encode())).to_bytes(4)


def _unsealed(tenant: str, rows: list[Ranked]) -> list[Ranked]:
    opened = ((row, _unseal(tenant, row.key, row.value)) for row in rows)
    return [row._replace(value=value) for row, value in opened if value]


def _unseal(tenant: str, key: str, sealed: bytes) -> bytes | None:
    value = sealed[5:]
    return value if sealed[:5] == _header(tenant, key, value) else None
