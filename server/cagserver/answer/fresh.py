"""The way of a request that no cache has answered: prompt, engine, grounding, cache."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from weakref import WeakKeyDictionary

from cagserver.activity import Activity
from cagserver.answer.calls import blaming_tools
from cagserver.answer.compose import Prompt, Room, compose
from cagserver.answer.generation import generate
from cagserver.answer.grounding.checker import Exchange
from cagserver.answer.grounding.plan import Plan
from cagserver.answer.grounding.reply import Grounding, Outcome
from cagserver.answer.request import Request
from cagserver.answer.schemas.checker import SchemaChecker
from cagserver.answer.schemas.precompiler import Precompiler
from cagserver.answer.watchdog import Watchdog
from cagserver.auth.tenants import Tenant
from cagserver.cache.caches import Caches
from cagserver.cache.exact import Entry
from cagserver.cache.policy import Use, breaks_off_its_json, is_worth_storing
from cagserver.corpus.edition import Edition
from cagserver.corpus.runtime import Runtime
from cagserver.errors import BadRequest
from cagserver.prompt.events import Answer, CacheResult, Delta, End, Event, Start
from cagserver.tasks.traffic import Traffic


class FreshAnswers:
    def __init__(
        self,
        runtime: Runtime,
        caches: Caches,
        activity: Activity,
        traffic: Traffic,
        watchdog: Watchdog,
        grounding: Grounding,
    ) -> None:
        self._runtime = runtime
        self._caches = caches
        self._activity = activity
        self._traffic = traffic
        self._watchdog = watchdog
        self._grounding = grounding
        self._schema_checkers: WeakKeyDictionary[Tenant, SchemaChecker] = WeakKeyDictionary()
        self._precompilers: WeakKeyDictionary[Tenant, Precompiler] = WeakKeyDictionary()

    async def answer(self, request: Request) -> AsyncGenerator[Event, None]:
        runtime, tenant, edition = self._runtime, request.tenant, request.edition
        gate, decline_text = tenant.gate_for(request.is_public), request.lookup.options.decline_text
        deltas: list[Delta] = []
        traffic = self._traffic.live() if request.live else nullcontext()
        with traffic, blaming_tools(request.question):
            prompt, plan = await self.compose(request)
            cache: CacheResult = "bypass" if request.use is Use.BYPASS else "miss"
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
        await self._count_and_keep(request, answer, outcome)
        if breaks_off_its_json(request.question, answer) and not answer.finish.stop_string:
            raise BadRequest(
                "The engine could not follow the JSON Schema to its end. Simplify it.",
                param="response_format",
            )
        yield End(answer)

    async def compose(self, request: Request) -> tuple[Prompt, Plan]:
        edition, question, runtime = request.edition, request.question, self._runtime
        plan, judge = Plan.of(question, request.lookup.options), self._grounding.judge
        if plan.level != "off":
            await judge.try_out()
        template, room = runtime.template, Room.of(edition, runtime.residency)
        threads = request.tenant.gate_for(request.is_public).threads
        work = threads.submit(compose, edition, question, template, room, plan, judge.probe)
        prompt = await asyncio.wrap_future(work)
        return prompt, plan.by_retrieval() if prompt.mode == "retrieval" else plan

    async def close(self) -> None:
        self._grounding.checker.close()
        for checker in list(self._schema_checkers.values()):
            await checker.close()
        for precompiler in list(self._precompilers.values()):
            await precompiler.close()

    async def _prepare_schema(self, tenant: Tenant, prompt: Prompt) -> None:
        if (schema := prompt.sampling.json_schema) is None:
            return
        engine, queue = self._runtime.engine, tenant.gate.queued
        checker = self._schema_checkers.setdefault(tenant, SchemaChecker(engine.name))
        await checker.check(schema, queue)
        if engine.name == "vllm":
            precompiler = self._precompilers.setdefault(tenant, Precompiler(engine))
            await precompiler.prepare(schema, prompt, queue)

    async def _count_and_keep(self, request: Request, answer: Answer, outcome: Outcome) -> None:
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
