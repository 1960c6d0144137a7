"""The cache layers over one store, and what has to reach them all."""

import asyncio
import contextlib
from collections import deque

from cagserver.cache.exact import Entry, ExactCache
from cagserver.cache.lookup import Lookup
from cagserver.cache.popularity import Popularity
from cagserver.cache.repeats import Repeats
from cagserver.cache.semantic import Matcher
from cagserver.cache.semantic.cache import SemanticCache
from cagserver.cache.semantic.shadow import ShadowReport
from cagserver.cache.single_flight import Flights
from cagserver.cache.stores.guarded import GuardedStore
from cagserver.cache.stores.protocol import Store
from cagserver.tasks.background import BackgroundTasks
from cagserver.tasks.traffic import Traffic

_SEMANTIC_DEADLINE = 2.0
"""Past this, generating the answer is the quicker way."""
_SHADOW_BACKLOG = 1000


class Caches:
    def __init__(self, store: Store, matcher: Matcher, most: int, traffic: Traffic) -> None:
        self.store = GuardedStore(store)
        self.exact = ExactCache(self.store)
        self.semantic = SemanticCache(self.store, self.exact, matcher, most)
        self.shadow = ShadowReport(self.store)
        self.popularity = Popularity(self.store)
        self.flights = Flights()
        self.repeats = Repeats()
        self._traffic = traffic
        self._unshadowed: deque[tuple[Lookup, bool]] = deque(maxlen=_SHADOW_BACKLOG)
        self._tasks = BackgroundTasks()

    async def open(self) -> None:
        await self.store.upkeep()
        self._tasks.repeat(self._upkeep, 1)
        self._tasks.repeat(self._work_in_the_shadow, 0.1)

    async def similar(self, lookup: Lookup) -> Entry | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SEMANTIC_DEADLINE):
                if match := await self.semantic.find(lookup):
                    other, entry = match
                    await self.semantic.note_served(lookup, other, entry)
                    return entry
        return None

    async def keep(self, lookup: Lookup, entry: Entry, *, could_have_hit: bool) -> None:
        if not lookup.still_served():
            return
        await self.exact.put(lookup.key, entry, lookup.options.cache_ttl, lookup.began)
        if lookup.options.semantic == "on":
            self._tasks.start(self.semantic.learn(lookup, entry))
        elif lookup.options.semantic == "shadow":
            self._unshadowed.append((lookup, could_have_hit))

    async def purge(self, tenant: str, fragment: str) -> int:
        """Erase the question with this digest, or with none all. Returns how many answers went."""
        self.flights.close_to_newcomers(tenant)
        await self.popularity.flush()
        others = await self.semantic.served_for(tenant, fragment) if fragment else set()
        try:
            return sum([await self.store.erase(tenant, f, purge=True) for f in (*others, fragment)])
        finally:
            self.flights.close_to_newcomers(tenant)
            self.semantic.forget(tenant)

    async def erase_corpus(self, tenant: str, version: str) -> int:
        """Its answers are never served again, but they quote its documents."""
        return await self.store.erase(tenant, f"{version}:", purge=False)

    async def close(self) -> None:
        await self._tasks.close()
        await self.popularity.flush()
        self.semantic.close()
        await self.store.close()

    async def _upkeep(self) -> None:
        await self.store.upkeep()
        await self.popularity.flush()
        self.semantic.upkeep()

    async def _work_in_the_shadow(self) -> None:
        while self._unshadowed:
            await self._traffic.lull()
            lookup, could_have_hit = self._unshadowed.popleft()
            if not lookup.still_served() or not (entry := await self.exact.get(lookup.key)):
                continue
            if could_have_hit and (match := await self.semantic.find(lookup)):
                ttl = lookup.options.cache_ttl
                await self.shadow.add(lookup.key, entry, match, ttl, lookup.began)
            else:
                await self.semantic.learn(lookup, entry)
