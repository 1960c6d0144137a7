"""The way of a request. `Answering.answer` shows it from top to bottom."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from typing import NamedTuple
from weakref import WeakKeyDictionary

from cagserver.activity import Activity
from cagserver.answer.calls import blaming_tools, with_usable_tools
from cagserver.answer.compose import Prompt, Room, compose
from cagserver.answer.generation import generate
from cagserver.answer.grounding.checker import Exchange
from cagserver.answer.grounding.evidence import bears_on
from cagserver.answer.grounding.plan import Plan
from cagserver.answer.grounding.reply import Grounding, Outcome
from cagserver.answer.schemas.checker import SchemaChecker
from cagserver.answer.schemas.precompiler import Precompiler
from cagserver.answer.watchdog import Watchdog
from cagserver.auth.tenants import Tenant
from cagserver.cache.caches import Caches, Lookup
from cagserver.cache.exact import Entry
from cagserver.cache.key import Key, serving_digest
from cagserver.cache.patterns import may_cache
from cagserver.cache.policy import (
    Use,
    breaks_off_its_json,
    decide_use,
    is_fresh,
    is_private,
    is_worth_storing,
    refreshes_early,
)
from cagserver.corpus.edition import Edition
from cagserver.corpus.loader import Loader
from cagserver.corpus.loaders import Loaders
from cagserver.corpus.runtime import Runtime
from cagserver.errors import BadRequest
from cagserver.prompt.events import Answer, CacheResult, Delta, End, Event, Start
from cagserver.prompt.question import CacheControl, Question
from cagserver.tasks.background import BackgroundTasks
from cagserver.tasks.traffic import Traffic

Events = AsyncGenerator[Event, None]

_POLL_SECONDS = 0.05
_MOST_REFRESHES = 100


class _Request(NamedTuple):
    tenant: Tenant
    loader: Loader
    edition: Edition
    question: Question
    use: Use
    lookup: Lookup
    live: bool
    """A client is waiting for it."""
    is_public: bool

    def quotes(self, text: str) -> bool:
        """Whether the model may have read `text` in the messages or the documents."""
        return any(text in message.text for message in self.question.messages()) or any(
            text in document.text for document in self.edition.corpus.documents
        )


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
        self._watchdog = watchdog
        self._grounding = grounding
        self._refreshing: set[Key] = set()
        self._one_in_the_background = asyncio.Lock()
        self._schema_checkers: WeakKeyDictionary[Tenant, SchemaChecker] = WeakKeyDictionary()
        self._precompilers: WeakKeyDictionary[Tenant, Precompiler] = WeakKeyDictionary()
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
        caches, question = self._caches, with_usable_tools(question, self._runtime)
        use = await _use_of_caches(tenant, question, control, is_public)
        request = self._admit(tenant, question, control, use, planned, is_public)
        lookup, key = request.lookup, request.lookup.key
        reads = request.use is Use.READ_AND_STORE

        with self._runtime.residency.holding(request.edition.prefix):
            entry = await caches.exact.get(key) if reads else None
            if entry and lookup.usable(entry):
                self._refresh_if_due(request, entry)
                for event in _stored("exact", entry):
                    yield event
                return

            if question.tools and request.use is not Use.BYPASS:
                # The reply may turn out to be a call, which nobody else may hear.
                await self._count_miss(request, rejected=entry is not None)
                events = caches.flights.alone(self._generate(request))
            elif reads and (joined := caches.flights.join(key)):
                events = joined
            elif request.use is Use.BYPASS:
                events = caches.flights.alone(self._generate(request, "bypass"))
            else:
                events = caches.flights.lead(key, self._miss(request, rejected=entry is not None))

            async with aclosing(events):
                async for event in events:
                    yield event

    async def _miss(self, request: _Request, rejected: bool) -> Events:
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
            events = self._generate_on_one_server(request) if reads else self._generate(request)
            async with aclosing(events):
                async for event in events:
                    yield event

    async def _generate_on_one_server(self, request: _Request) -> Events:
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
                    async with aclosing(self._generate(request)) as events:
                        async for event in events:
                            yield event
                    return
            if not announced:
                announced = True
                prompt, _ = await self._compose(request)
                yield Start("coalesced", prompt.mode, lookup.key.corpus)
            await asyncio.sleep(_POLL_SECONDS)

    async def _generate(self, request: _Request, cache: CacheResult = "miss") -> Events:
        runtime, tenant, edition = self._runtime, request.tenant, request.edition
        gate, decline_text = tenant.gate_for(request.is_public), request.lookup.options.decline_text
        deltas: list[Delta] = []
        traffic = self._traffic.live() if request.live else nullcontext()
        with traffic, blaming_tools(request.question):
            prompt, plan = await self._compose(request)
            yield Start(cache, prompt.mode, edition.corpus.version)
            await self._prepare_schema(tenant, prompt)
            output = generate(runtime.engine, runtime.template, prompt, request.quotes)
            output = tenant.pacer.pace(output, request.is_public)
            turn = tenant.pacer.turn if request.is_public else nullcontext
            exchange = Exchange(edition, request.question, prompt.passages, gate.threads, turn)
            reply = self._grounding.reply(output, prompt, plan, exchange, decline_text)
            async with gate.turn(), aclosing(reply):
                began = time.monotonic()
                with self._watchdog.watching(request.loader):
                    async for event in reply:
                        if isinstance(event, Outcome):
                            outcome = event
                        else:
                            deltas.append(event)
                            yield event
        answer = _assemble(edition, prompt, deltas, outcome, time.monotonic() - began)
        await self._conclude(request, answer, outcome)
        yield End(answer)

    async def _conclude(self, request: _Request, answer: Answer, outcome: Outcome) -> None:
        name, question = request.tenant.name, request.question
        self._activity.add(name, "generations")
        self._activity.add(name, "generated_tokens", answer.finish.completion_tokens)
        may_store = request.use is not Use.BYPASS and outcome.assessment.is_final
        if not self._watchdog.trusts(request.loader, outcome.written):
            self._activity.add(name, "untrusted_answers")
        elif may_store and is_worth_storing(question, answer):
            entry = Entry(question.text, answer, time.time())
            reads = request.use is Use.READ_AND_STORE
            could_have_hit = request.live and reads and not question.tools
            await self._caches.keep(request.lookup, entry, could_have_hit=could_have_hit)
        if breaks_off_its_json(question, answer) and not answer.finish.stop_string:
            raise BadRequest(
                "The engine could not follow the JSON Schema to its end. Simplify it.",
                param="response_format",
            )

    async def answer_ahead(
        self, tenant: Tenant, question: Question, control: CacheControl, planned: float
    ) -> CacheResult:
        """Put an answer in the cache, one at a time and behind live traffic.

        It is not stored if the tenant has been purged since `planned`.
        """
        if await _use_of_caches(tenant, question, control) is Use.BYPASS:
            return "bypass"
        async with self._one_in_the_background:
            await self._traffic.lull()
            events = [e async for e in self.answer(tenant, question, control, planned)]
        return [event.cache for event in events if isinstance(event, Start)][-1]

    async def close(self) -> None:
        await self._tasks.close()
        self._grounding.checker.close()
        for checker in list(self._schema_checkers.values()):
            await checker.close()
        for precompiler in list(self._precompilers.values()):
            await precompiler.close()

    def _admit(
        self,
        tenant: Tenant,
        question: Question,
        control: CacheControl,
        use: Use,
        planned: float | None,
        is_public: bool,
    ) -> _Request:
        loader = self._loaders.of(tenant)
        edition, live = loader.serving(), planned is None
        # Policy follows the settings at once, even if the reload that brought them has failed.
        options, version = tenant.settings, edition.corpus.version
        stack = (*self._runtime.identity, options.grounding, options.decline_text)
        serving = serving_digest(stack, edition.options, edition.placement.mode)
        # Popular questions are kept as they were asked, since a later start may run another model.
        asked, question = question, question.with_defaults(self._runtime.template.output.thinks)
        key = Key.of(tenant.name, version, serving, question)
        if live and use is not Use.BYPASS and not question.tools:
            self._caches.popularity.note(key, asked, options.cache_ttl)
        final = not edition.awaits_vectors
        lookup = Lookup(
            key,
            question.text,
            options,
            began=planned or time.monotonic(),
            usable=lambda e: is_fresh(e.answer, e.age(), options.cache_ttl, control.max_age, final),
            bears_on_question=lambda entry: bears_on(entry.answer, question, edition.index),
            glossary=lambda: loader.serving().tokenized.glossary,
            still_served=lambda: bool(loader.edition and loader.edition.corpus.version == version),
        )
        return _Request(tenant, loader, edition, question, use, lookup, live, is_public)

    async def _compose(self, request: _Request) -> tuple[Prompt, Plan]:
        edition, question, runtime = request.edition, request.question, self._runtime
        plan, judge = Plan.of(question, request.lookup.options), self._grounding.judge
        if plan.level != "off":
            await judge.try_out()
        template, room = runtime.template, Room.of(edition, runtime.residency)
        threads = request.tenant.gate_for(request.is_public).threads
        work = threads.submit(compose, edition, question, template, room, plan, judge.probe)
        return await asyncio.wrap_future(work), plan

    async def _prepare_schema(self, tenant: Tenant, prompt: Prompt) -> None:
        if (schema := prompt.sampling.json_schema) is None:
            return
        engine, queue = self._runtime.engine, tenant.gate.queued
        checker = self._schema_checkers.setdefault(tenant, SchemaChecker(engine.name))
        await checker.check(schema, queue)
        if engine.name == "vllm":
            precompiler = self._precompilers.setdefault(tenant, Precompiler(engine))
            await precompiler.prepare(schema, prompt, queue)

    async def _count_miss(self, request: _Request, rejected: bool) -> None:
        key = request.lookup.key
        if not request.live:
            return
        self._activity.missed(key, request.question)
        if request.use is Use.STORE_ONLY:
            self._activity.add(key.tenant, "forced_misses")
        elif rejected or await self._caches.popularity.was_asked_of_another_corpus(key):
            self._activity.add(key.tenant, "stale_rejections")

    def _refresh_if_due(self, request: _Request, entry: Entry) -> None:
        key, ttl = request.lookup.key, request.lookup.options.cache_ttl
        if not request.live or not refreshes_early(entry.age(), ttl, random.random()):
            return
        if key not in self._refreshing and len(self._refreshing) < _MOST_REFRESHES:
            self._refreshing.add(key)
            self._tasks.start(self._refresh(request, entry))

    async def _refresh(self, request: _Request, entry: Entry) -> None:
        key, planned = request.lookup.key, request.lookup.began
        # An entry younger than this is another server's refresh, which serves as well.
        control = CacheControl(max_age=entry.age() / 2)
        try:
            served = await self.answer_ahead(request.tenant, request.question, control, planned)
            if served == "miss":
                self._activity.add(key.tenant, "early_refreshes")
        finally:
            self._refreshing.discard(key)


async def _use_of_caches(
    tenant: Tenant, question: Question, control: CacheControl, is_public: bool = False
) -> Use:
    if is_private(question):
        return Use.BYPASS
    options = tenant.settings
    passes_patterns = await may_cache(options, question, tenant.gate_for(is_public).threads)
    return decide_use(control, options.cache_ttl, passes_patterns)


def _stored(cache: CacheResult, entry: Entry) -> list[Event]:
    answer = entry.answer
    start = Start(cache, answer.mode, answer.corpus, entry.age())
    reasoning = [Delta(reasoning=answer.reasoning)] if answer.reasoning else []
    return [start, *reasoning, Delta(answer.text), End(answer)]


def _assemble(
    edition: Edition, prompt: Prompt, deltas: list[Delta], outcome: Outcome, seconds: float
) -> Answer:
    assessment = outcome.assessment
    return Answer(
        "".join(delta.text for delta in deltas),
        "".join(delta.reasoning for delta in deltas),
        outcome.finish,
        prompt.mode,
        edition.corpus.version,
        tuple(map(edition.source_of, assessment.passages)),
        seconds,
        provisional=prompt.mode == "retrieval" and edition.awaits_vectors,
        verdict=assessment.verdict,
        citations=assessment.citations,
        calls=tuple(delta.call for delta in deltas if delta.call),
    )
