"""Turns the model's output into the reply: declined, or checked and cited."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace

from cagserver.answer.compose import Prompt
from cagserver.answer.generation import Output, stopped_early
from cagserver.answer.grounding.assessing import assess_answer
from cagserver.answer.grounding.checker import Checker, Exchange, has_unknown_name
from cagserver.answer.grounding.judge import Found, Judge
from cagserver.answer.grounding.phrases import phrases_for
from cagserver.answer.grounding.plan import Plan
from cagserver.answer.grounding.strict import StrictFilter
from cagserver.answer.grounding.tools import asks_for_details
from cagserver.answer.grounding.verdict import Assessment, cite
from cagserver.corpus.runtime import Runtime
from cagserver.engines.protocol import Finish, Logprobs
from cagserver.errors import CagError, Unavailable
from cagserver.models.verifier import Verifier
from cagserver.prompt import ToolCall
from cagserver.prompt.events import Delta
from cagserver.state import State

_JSON = re.compile(r'\s*(?:```json\s*)?(?:\[\s*)?\{\s*"')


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
        if plan.intent == "rewrite" and not (self.judge.can_check and plan.level == "strict"):
            # No passage is about "shorter", and only strict's judge is shown the earlier question.
            asked = replace(exchange.question, text=exchange.asked_before)
            exchange = replace(exchange, question=asked)
        async with aclosing(output):
            scores = await anext(output, None) if prompt.probe else None
            found = await self._found(scores, exchange) if isinstance(scores, dict) else "yes"
            # A doubtful question is answered only as far as the documents back the answer.
            is_strict = found == "doubtful" or (plan.level == "strict" and plan.intent != "task")
            strict = StrictFilter(self.checker, exchange) if is_strict else None
            if found != "no" and not (strict and plan.intent == "small_talk"):
                async with aclosing(_relay(output, written, strict)) as deltas:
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
            assessment = await assess_answer(self.checker, exchange, plan, text, finish)
            endings = {"unsupported": phrases.warning, "declined": decline_text}
            if (ending := endings.get(assessment.verdict)) and not _JSON.match(text):
                yield Delta("\n```" * (text.count("```") % 2) + f"\n\n{ending}")
        if plan.level != "off" and self.judge.thresholds is None:
            assessment = replace(assessment, is_final=False)
        own = written.reasoning + written.text + "".join(map(str, written.calls))
        yield Outcome(finish, assessment, own if own or written.finish else text)

    async def _found(self, scores: Logprobs, exchange: Exchange) -> Found:
        found = self.judge.finds_answer(scores)
        if exchange.question.tools:
            return "yes" if found == "yes" else "no"
        if found == "yes" and await exchange.run(has_unknown_name, exchange):
            return "doubtful"
        return found

    async def _is_small_talk(self, exchange: Exchange) -> bool:
        """Of a kind that the word lists miss."""
        if re.search("[?？]", exchange.question.text) or exchange.asked != exchange.question.text:
            return False
        with suppress(CagError):
            return await self.judge.is_small_talk(exchange.edition.prefix.owner, exchange.asked)
        return False


async def _relay(
    output: Output, written: _Written, strict: StrictFilter | None
) -> AsyncGenerator[Delta, None]:
    """Ends early if the question is to be declined."""
    async for event in output:
        assert not isinstance(event, dict)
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


async def _read_to_the_end(output: Output) -> _Written:
    rest = _Written()
    async for event in output:
        if not isinstance(event, dict):
            rest.add(event)
    return rest
