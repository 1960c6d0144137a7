"""One run of the engine, read as reasoning, answer and tool calls."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from cagserver.answer.calls import CallReader
from cagserver.answer.compose import Prompt
from cagserver.answer.reasoning import ReasoningSplitter
from cagserver.engines.protocol import Engine, Finish, Logprobs
from cagserver.prompt import ChatTemplate
from cagserver.prompt.events import Delta

Output = AsyncGenerator[Logprobs | Delta | Finish, None]


def generate(
    engine: Engine, template: ChatTemplate, prompt: Prompt, is_quoted: Callable[[str], bool]
) -> Output:
    may_call = prompt.tools is not None and not prompt.tools.is_forced
    run = _calls_or_json if may_call and prompt.sampling.json_schema is not None else _run
    return run(engine, template, prompt, is_quoted)


async def _calls_or_json(
    engine: Engine, template: ChatTemplate, prompt: Prompt, is_quoted: Callable[[str], bool]
) -> Output:
    """The answer's schema would rule out a call. So the model first runs free, until it begins
    to answer."""
    free = replace(prompt, sampling=replace(prompt.sampling, json_schema=None, stop=()))
    calls: list[Delta] = []
    async with aclosing(_run(engine, template, free, is_quoted)) as output:
        async for event in output:
            if isinstance(event, Delta) and event.text:
                break
            if isinstance(event, Delta) and event.call:
                calls.append(event)
            elif isinstance(event, Finish) and calls:
                for call in calls:
                    yield call
                yield event
                return
    async with aclosing(_run(engine, template, replace(prompt, tools=None), is_quoted)) as output:
        async for event in output:
            yield event


async def _run(
    engine: Engine, template: ChatTemplate, prompt: Prompt, is_quoted: Callable[[str], bool]
) -> Output:
    reader = _OutputReader(template, prompt, is_quoted)
    written: list[str] = []
    pieces = engine.generate(prompt.prefix, prompt.suffix, reader.sampling, prompt.probe)
    async with aclosing(pieces):
        async for piece in pieces:
            if isinstance(piece, dict):
                yield piece
                continue
            if isinstance(piece, str):
                written.append(piece)
            for delta in reader.feed(piece) if isinstance(piece, str) else reader.flush(piece):
                yield delta
            stop = reader.stops.found
            if isinstance(piece, Finish):
                yield replace(piece, reason="stop", stop_string=stop) if stop else piece
            elif stop:
                finish = stopped_early(engine, template, prompt, "".join(written))
                yield replace(finish, stop_string=stop)
                return


class _OutputReader:
    """Takes out the reasoning, then the calls, and ends what is left at a stop string."""

    def __init__(
        self, template: ChatTemplate, prompt: Prompt, is_quoted: Callable[[str], bool]
    ) -> None:
        tools, syntax, sampling = prompt.tools, template.call_syntax, prompt.sampling
        form = template.output_with_calls if tools else template.output
        form = replace(form, opened=False) if prompt.is_prefilled else form
        self._calls = CallReader(syntax, tools, is_quoted) if tools and syntax else None
        # A schema binds the output from its first token, so there is no reasoning in it.
        is_free = sampling.json_schema is None
        self._splitter = ReasoningSplitter(form, is_quoted) if is_free else None
        self.stops = _StopStrings(())
        if not is_free:
            # vLLM's grammar counts a special token as the text that it spells.
            sampling = replace(sampling, spells_special_tokens=True)
        elif form.thinks or form.special_tokens or tools:
            # The engine would also stop in the reasoning, in a call, or in a marker.
            self.stops = _StopStrings(sampling.stop)
            sampling = replace(sampling, stop=(), spells_special_tokens=bool(form.special_tokens))
        self.sampling = sampling
        """For the engine."""

    def feed(self, piece: str) -> list[Delta]:
        deltas = self._splitter.feed(piece) if self._splitter else [Delta(piece)]
        return self._up_to_a_stop(self._without_calls(deltas))

    def flush(self, finish: Finish) -> list[Delta]:
        deltas = self._without_calls(self._splitter.flush() if self._splitter else [])
        text, calls = self._calls.flush(finish.reason == "length") if self._calls else ("", [])
        deltas = self._up_to_a_stop([*deltas, Delta(text)])
        deltas += [Delta(self.stops.held)] if self.stops.held else []
        return deltas if self.stops.found else deltas + [Delta(call=call) for call in calls]

    def _without_calls(self, deltas: list[Delta]) -> list[Delta]:
        if self._calls is None:
            return deltas
        return [each if each.reasoning else Delta(self._calls.feed(each.text)) for each in deltas]

    def _up_to_a_stop(self, deltas: list[Delta]) -> list[Delta]:
        shown = []
        for delta in deltas:
            if delta.reasoning:
                shown.append(delta)
            elif text := self.stops.release(delta.text):
                shown.append(Delta(text))
        return shown


def stopped_early(engine: Engine, template: ChatTemplate, prompt: Prompt, written: str) -> Finish:
    """An engine that is hung up on reports no usage, so we count it ourselves."""
    resident = len(prompt.prefix.token_ids)
    cached = int(resident * engine.health(prompt.prefix).warm_share) if resident else 0
    tokens = min(template.count_output(written), prompt.sampling.max_tokens)
    return Finish("stop", resident + len(prompt.suffix), cached, tokens)


class _StopStrings:
    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self.held = ""
        """May be the beginning of a stop string."""
        self.found: str | None = None

    def release(self, fresh: str) -> str:
        if self.found:
            return ""
        if not self._stops:
            return fresh
        text = self.held + fresh
        if places := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            (end, self.found), self.held = min(places), ""
            return text[:end]
        safe = 0
        while not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self.held = text[safe:]
        return text[:safe]
