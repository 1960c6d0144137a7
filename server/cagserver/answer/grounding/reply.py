"""Turns the model's output into the reply: declined, or checked and cited."""

import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace

from cagserver.answer.compose import Prompt
from cagserver.answer.generation import Output, stopped_early
from cagserver.answer.grounding.checker import Checker, Exchange, Finding, find_repeats
from cagserver.answer.grounding.claims import Claim, claims_in
from cagserver.answer.grounding.judge import Judge
from cagserver.answer.grounding.phrases import phrases_for, without_warning
from cagserver.answer.grounding.plan import Plan
from cagserver.answer.grounding.strict import StrictFilter
from cagserver.answer.grounding.terms import figures, is_negated, terms
from cagserver.answer.grounding.tools import asks_for_details, clauses_in, excused_by_results
from cagserver.answer.grounding.verdict import Assessment, assess, cite
from cagserver.corpus.runtime import Runtime
from cagserver.engines.protocol import Finish
from cagserver.errors import CagError, Unavailable
from cagserver.models.verifier import Verifier
from cagserver.prompt import ToolCall
from cagserver.prompt.events import Delta
from cagserver.retrieval.languages import language_of
from cagserver.retrieval.words import Stems, sentences
from cagserver.state import State

_LONGEST_READ = 20_000
_JSON = re.compile(r'\s*(?:```json\s*)?(?:\[\s*)?\{\s*"')
_SENTENCE_END = re.compile(r"""[.!?。！？|]['"”)*]*\s*\Z""")


@dataclass(frozen=True)
class Outcome:
    finish: Finish
    assessment: Assessment
    written: str
    """The model's own words, reasoning included, whatever was shown of them."""


@dataclass
class _Written:
    text: str = ""
    reasoning: str = ""
    finish: Finish | None = None
    """None if the model was stopped."""
    calls: list[ToolCall] = field(default_factory=list)

    def add(self, event: Delta | Finish) -> None:
        if isinstance(event, Finish):
            self.finish = event
        else:
            self.text += event.text
            self.reasoning += event.reasoning
            self.calls += [event.call] if event.call else []


class Grounding:
    def __init__(self, runtime: Runtime, verifier: Verifier, state: State) -> None:
        self._runtime = runtime
        self.judge = Judge(runtime, state)
        self.checker = Checker(self.judge, verifier)

    async def prepare(self) -> None:
        """So that the first question waits for no trial and no download."""
        await self.judge.try_out()
        if not self.judge.can_check:
            with suppress(CagError):  # `checker.fault` reports it
                await self.checker.load_model()

    async def reply(
        self, output: Output, prompt: Prompt, plan: Plan, exchange: Exchange, decline_text: str
    ) -> AsyncGenerator[Delta | Outcome, None]:
        """`decline_text` is the operator's, and may be empty."""
        phrases, written = phrases_for(exchange.question.text), _Written()
        is_strict = plan.level == "strict" and plan.intent != "task"
        strict = StrictFilter(self.checker, exchange) if is_strict else None
        async with aclosing(output), aclosing(self._relay(output, written, strict)) as deltas:
            if not (strict and plan.intent == "small_talk"):
                async for delta in deltas:
                    yield delta
            if exchange.question.tools and written.finish is None:
                rest = await _read_to_the_end(output)
                # What the documents lack is just what a tool is for.
                if written.calls or rest.calls:
                    written.calls, written.finish = written.calls + rest.calls, rest.finish
                elif not strict and await exchange.run(asks_for_details, rest.text):
                    written = rest
                    yield Delta(rest.text)

        text, finish = written.text, written.finish
        if finish and written.calls:
            assessment = Assessment("unchecked")
            for call in written.calls:
                yield Delta(call=call)
        elif finish is None or (strict and not strict.findings):
            is_chat = plan.intent == "small_talk" or (
                not text and await self._is_small_talk(exchange)
            )
            text = phrases.small_talk if is_chat else decline_text or phrases.decline
            finish = stopped_early(self._runtime.engine, self._runtime.template, prompt, text)
            assessment = Assessment("chat" if is_chat else "declined")
            yield Delta(text)
        elif strict:
            assessment = cite("supported", strict.findings)
        else:
            assessment = await self._assess(exchange, plan, text, finish)
            endings = {"unsupported": phrases.warning, "declined": decline_text}
            if (ending := endings.get(assessment.verdict)) and not _JSON.match(text):
                yield Delta("\n```" * (text.count("```") % 2) + f"\n\n{ending}")
        if plan.level != "off" and self.judge.thresholds is None:
            assessment = replace(assessment, is_final=False)
        own = written.reasoning + written.text + "".join(map(str, written.calls))
        yield Outcome(finish, assessment, own if own or written.finish else text)

    async def _relay(
        self, output: Output, written: _Written, strict: StrictFilter | None
    ) -> AsyncGenerator[Delta, None]:
        """Ends early if the question is to be declined."""
        async for event in output:
            if isinstance(event, dict):
                if self.judge.declines(event):
                    return
                continue
            written.add(event)
            if strict:
                if text := await strict.release(written.text, is_whole=bool(written.finish)):
                    yield Delta(text)
                if strict.is_refused:
                    return
            elif isinstance(event, Delta) and not event.call:
                yield event
        if written.finish is None:
            raise Unavailable("The engine broke off in the middle of the answer. Ask again.")

    async def _is_small_talk(self, exchange: Exchange) -> bool:
        """Of a kind that the word lists miss."""
        if re.search("[?？]", exchange.question.text) or exchange.asked != exchange.question.text:
            return False
        with suppress(CagError):
            return await self.judge.is_small_talk(exchange.edition.prefix.owner, exchange.asked)
        return False

    async def _assess(
        self, exchange: Exchange, plan: Plan, text: str, finish: Finish
    ) -> Assessment:
        if exchange.question.wants_json or exchange.question.is_prefilled or not text.strip():
            return Assessment("unchecked")
        if plan.intent == "task":
            return Assessment("unchecked" if plan.level == "off" else "chat")
        may_ask = exchange.question.tools and plan.level != "off"
        if may_ask and await exchange.run(asks_for_details, text):
            return Assessment("chat")
        split = clauses_in if exchange.question.has_new_results else claims_in
        claims = await exchange.run(split, text)
        if plan.level == "off":
            facts = _facts(claims) if plan.intent == "question" else []
            return cite("unchecked", await exchange.run(find_repeats, exchange, facts))
        if plan.intent == "question":
            findings = await self._findings(exchange, plan, claims, text, finish)
            findings = await exchange.run(_excused, exchange, findings)
            # "I cannot find that order" is the tool's answer, and no gap in the documents.
            if exchange.question.has_new_results and claims != _facts(claims):
                return cite("unchecked", findings)
            return assess(claims, findings)
        last = next(
            (m.content for m in exchange.question.before[::-1] if m.role == "assistant"), ""
        )
        if plan.intent == "rewrite" and without_warning(last) != last:
            return Assessment("unsupported")
        new = await exchange.run(
            _new_claims, claims, last[:_LONGEST_READ], plan.intent == "rewrite"
        )
        findings = await self._findings(exchange, plan, new, text, finish)
        if any(finding.support == "unbacked" for finding in findings):
            return Assessment("unsupported")
        return Assessment("unchecked" if plan.intent == "overview" else "chat")

    async def _findings(
        self, exchange: Exchange, plan: Plan, claims: Sequence[Claim], text: str, finish: Finish
    ) -> list[Finding]:
        opens = not exchange.question.has_new_results
        findings = await self.checker.check(exchange, _facts(claims), opens=opens)
        if plan.reads_results:
            findings = await exchange.run(excused_by_results, exchange.question, findings)
        if findings and finish.reason == "length" and findings[-1].support == "unbacked":
            last = findings[-1].claim
            is_cut = not text[last.end :].strip() and not _SENTENCE_END.search(last.text)
            # Half a sentence cannot be judged, but a figure in it can be wrong.
            if is_cut and not figures(last.text) - figures(findings[-1].evidence.text):
                findings[-1] = replace(findings[-1], support="unknown")
        return findings


async def _read_to_the_end(output: Output) -> _Written:
    rest = _Written()
    async for event in output:
        if not isinstance(event, dict):
            rest.add(event)
    return rest


def _facts(claims: Sequence[Claim]) -> list[Claim]:
    return [claim for claim in claims if not claim.is_refusal]


def _new_claims(claims: Sequence[Claim], last_answer: str, is_rewrite: bool) -> list[Claim]:
    """No one passage backs small talk or a rewrite, but what it brings up by itself needs one."""
    stems, said, language = Stems(), figures(last_answer), language_of(last_answer)
    known = terms(last_answer, stems)

    def is_new(claim: Claim) -> bool:
        own = terms(claim.text, stems)
        strays = is_rewrite and own and not own & known and language_of(claim.text) == language
        return bool(strays or figures(claim.text) - said)

    return list(filter(is_new, claims))


def _excused(exchange: Exchange, findings: list[Finding]) -> list[Finding]:
    """What a client's system message says is not in the documents, and not made up either."""
    given = next((m.content for m in exchange.question.before if m.role == "system"), "")
    stems, given = Stems(), given[:_LONGEST_READ]
    lines = [(terms(given[a:b], stems), is_negated(given[a:b])) for a, b in sentences(given)]

    def is_given(claim: str) -> bool:
        added = terms(claim, stems) - terms(exchange.asked, stems)
        return bool(added) and any(added <= held and no == is_negated(claim) for held, no in lines)

    return [
        replace(each, support="unknown")
        if lines and each.support == "unbacked" and is_given(each.claim.text)
        else each
        for each in findings
    ]
