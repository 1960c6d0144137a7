"""The exact cache: whole answers, under their question and its scope."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from pydantic import TypeAdapter

from cagserver.cache.key import Key
from cagserver.cache.stores.protocol import Record, Store
from cagserver.prompt.events import Answer

LEASE_SECONDS = 5.0
"""How long the other servers wait for one that died while it was generating."""
_LARGEST_ENTRY = 256 << 10


@dataclass(frozen=True, slots=True)
class Entry:
    question: str
    answer: Answer
    created: float

    def age(self) -> float:
        return max(0.0, time.time() - self.created)


_ENTRY = TypeAdapter(Entry)


class ExactCache:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def get(self, key: Key) -> Entry | None:
        stored = await self._store.get(key.tenant, "answer", key.entry)
        return _ENTRY.validate_json(stored) if stored else None

    async def put(self, key: Key, entry: Entry, ttl: float, began: float) -> None:
        value = _ENTRY.dump_json(entry)
        if len(value) <= _LARGEST_ENTRY:
            expires = entry.created + ttl
            await self._store.put([Record(key.tenant, "answer", key.entry, value, expires, began)])

    @contextlib.asynccontextmanager
    async def claim(self, key: Key) -> AsyncIterator[bool]:
        """Try for the right to generate this answer, among all servers on the store."""
        holder = secrets.token_hex(8)

        async def lease(seconds: float) -> bool:
            return await self._store.lease(key.tenant, key.entry, holder, seconds)

        async def renew() -> None:
            while True:
                await asyncio.sleep(LEASE_SECONDS / 4)
                await lease(LEASE_SECONDS)

        try:
            is_ours = await lease(LEASE_SECONDS)
        except asyncio.CancelledError:  # the store may have granted it all the same
            await lease(0)
            raise
        if not is_ours:
            yield False
            return
        renewal = asyncio.create_task(renew())
        try:
            yield True
        finally:
            renewal.cancel()
            await lease(0)
