"""The way of a request through the caches, from top to bottom in `Answering.answer`.

What they do not answer goes on to `fresh.py`.
"""

import asyncio
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing

from cagserver.activity import Activity
from cagserver.answer.fresh import FreshAnswers
from cagserver.answer.grounding.reply import Grounding
from cagserver.answer.request import Request, admit, use_of_caches
from cagserver.answer.watchdog import Watchdog
from cagserver.auth.tenants import Tenant
from cagserver.cache.caches import Caches
from cagserver.cache.exact import Entry
from cagserver.cache.key import Key
from cagserver.cache.policy import Use, refreshes_early
from cagserver.corpus.loaders import Loaders
from cagserver.corpus.runtime import Runtime
from cagserver.prompt.events import CacheResult, Delta, End, Event, Start
from cagserver.prompt.question import CacheControl, Question
from cagserver.tasks.background import BackgroundTasks
from cagserver.tasks.traffic import Traffic

Events = AsyncGenerator[Event, None]

_POLL_SECONDS = 0.05
_MOST_REFRESHES = 100


class Answering:
    def __init__(
        self,
        runtime: Runtime,
        loaders: Loaders,
        caches: Caches,
        activity: Activity,
        traffic: Traffic,
        watchdog: Watchdog,
        grounding: Grounding,
    ) -> None:
        self._runtime = runtime
        self._loaders = loaders
        self._caches = caches
        self._activity = activity
        self._traffic = traffic
        self._fresh = FreshAnswers(runtime, caches, activity, traffic, watchdog, grounding)
        self._refreshing: set[Key] = set()
        self._one_in_the_background = asyncio.Lock()
        self._tasks = BackgroundTasks()

    async def answer(
        self,
        tenant: Tenant,
        question: Question,
        control: CacheControl,
        planned: float | None = None,
        is_public: bool = False,
    ) -> Events:
        """`planned` marks background work, and says when it was decided on, by `time.monotonic`."""
        runtime, caches = self._runtime, self._caches
        request = await admit(runtime, self._loaders, tenant, question, control, planned, is_public)
        lookup, key = request.lookup, request.lookup.key
        reads = request.use is Use.READ_AND_STORE
        # With tools, the reply may turn out to be a call, which nobody else may hear.
        is_shared = request.use is not Use.BYPASS and not request.question.tools
        if is_shared and request.live:
            # As it was asked, since a later start may run a model with other defaults.
            caches.popularity.note(key, request.as_asked, lookup.options.cache_ttl)

        with runtime.residency.holding(request.edition.prefix):
            entry = await caches.exact.get(key) if reads else None
            if entry and lookup.usable(entry):
                self._refresh_if_due(request, entry)
                for event in _stored("exact", entry):
                    yield event
                return

            if not is_shared:
                await self._count_miss(request, rejected=entry is not None)
                events = caches.flights.alone(self._fresh.answer(request))
            elif reads and (joined := caches.flights.join(key)):
                events = joined
            else:
                events = caches.flights.lead(key, self._miss(request, rejected=entry is not None))

            async with aclosing(events):
                async for event in events:
                    yield event

    async def _miss(self, request: Request, rejected: bool) -> Events:
        """Runs once, however many identical requests are listening."""
        caches, lookup = self._caches, request.lookup
        reads = request.use is Use.READ_AND_STORE

        with self._runtime.residency.holding(request.edition.prefix):
            serves_similar = reads and request.live and lookup.options.semantic == "on"
            if serves_similar and (similar := await caches.similar(lookup)):
                for event in _stored("semantic", similar):
                    yield event
                return

            await self._count_miss(request, rejected)
            events = self._on_one_server(request) if reads else self._fresh.answer(request)
            async with aclosing(events):
                async for event in events:
                    yield event

    async def _on_one_server(self, request: Request) -> Events:
        """Wait for a server that holds the claim, and take over if it dies or stores nothing."""
        exact, lookup = self._caches.exact, request.lookup
        announced = False
        while True:
            async with exact.claim(lookup.key) as ours:
                entry = await exact.get(lookup.key)
                if entry and lookup.usable(entry):
                    for event in _stored("coalesced", entry):
                        yield event
                    return
                if ours:
                    async with aclosing(self._fresh.answer(request)) as events:
                        async for event in events:
                            yield event
                    return
            if not announced:
                announced = True
                prompt, _ = await self._fresh.compose(request)
                yield Start("coalesced", prompt.mode, lookup.key.corpus)
            await asyncio.sleep(_POLL_SECONDS)

    async def answer_ahead(
        self, tenant: Tenant, question: Question, control: CacheControl, planned: float
    ) -> CacheResult:
        """Put an answer in the cache, one at a time and behind live traffic.

        It is not stored if the tenant has been purged since `planned`.
        """
        if await use_of_caches(tenant, question, control) is Use.BYPASS:
            return "bypass"
        async with self._one_in_the_background:
            await self._traffic.lull()
            events = [e async for e in self.answer(tenant, question, control, planned)]
        return [event.cache for event in events if isinstance(event, Start)][-1]

    async def close(self) -> None:
        await self._tasks.close()
        await self._fresh.close()

    async def _count_miss(self, request: Request, rejected: bool) -> None:
        key = request.lookup.key
        if not request.live or request.use is Use.BYPASS:
            return
        self._activity.missed(key, request.question)
        if request.use is Use.STORE_ONLY:
            self._activity.add(key.tenant, "forced_misses")
        elif rejected or await self._caches.popularity.was_asked_of_another_corpus(key):
            self._activity.add(key.tenant, "stale_rejections")

    def _refresh_if_due(self, request: Request, entry: Entry) -> None:
        key, ttl = request.lookup.key, request.lookup.options.cache_ttl
        if not request.live or not refreshes_early(entry.age(), ttl, random.random()):
            return
        if key not in self._refreshing and len(self._refreshing) < _MOST_REFRESHES:
            self._refreshing.add(key)
            self._tasks.start(self._refresh(request, entry))

    async def _refresh(self, request: Request, entry: Entry) -> None:
        key, planned = request.lookup.key, request.lookup.began
        # An entry younger than this is another server's refresh, which serves as well.
        control = CacheControl(max_age=entry.age() / 2)
        try:
            served = await self.answer_ahead(request.tenant, request.question, control, planned)
            if served == "miss":
                self._activity.add(key.tenant, "early_refreshes")
        finally:
            self._refreshing.discard(key)


def _stored(cache: CacheResult, entry: Entry) -> list[Event]:
    answer = entry.answer
    start = Start(cache, answer.mode, answer.corpus, entry.age())
    reasoning = [Delta(reasoning=answer.reasoning)] if answer.reasoning else []
    return [start, *reasoning, Delta(answer.text), End(answer)]
