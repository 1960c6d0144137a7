"""One run of the engine, read as reasoning and answer."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from cagserver.answer.compose import Prompt
from cagserver.answer.reasoning import ReasoningSplitter
from cagserver.engines.protocol import Engine, Finish, Logprobs
from cagserver.prompt import ChatTemplate
from cagserver.prompt.events import Delta

Output = AsyncGenerator[Logprobs | Delta | Finish, None]


async def generate(
    engine: Engine, template: ChatTemplate, prompt: Prompt, is_quoted: Callable[[str], bool]
) -> Output:
    form, sampling = template.output, prompt.sampling
    # A schema binds the output from its first token, so there is nothing in it but the answer.
    splitter = ReasoningSplitter(form, is_quoted) if sampling.json_schema is None else None
    stops = _StopStrings(())
    if splitter is None:
        # vLLM's grammar counts a special token as the text that it spells.
        sampling = replace(sampling, spells_special_tokens=True)
    elif form.thinks or form.special_tokens:
        # The engine would also stop in the reasoning, or in a marker.
        stops = _StopStrings(sampling.stop)
        sampling = replace(sampling, stop=(), spells_special_tokens=bool(form.special_tokens))

    written: list[str] = []
    pieces = engine.generate(prompt.prefix, prompt.suffix, sampling, prompt.probe)
    async with aclosing(pieces):
        async for piece in pieces:
            if isinstance(piece, dict):
                yield piece
                continue
            if isinstance(piece, Finish):
                deltas = splitter.flush() if splitter else []
            else:
                written.append(piece)
                deltas = splitter.feed(piece) if splitter else [Delta(piece)]
            for delta in deltas:
                if delta.reasoning:
                    yield delta
                elif text := stops.release(delta.text):
                    yield Delta(text)
            if isinstance(piece, Finish):
                if stops.held:
                    yield Delta(stops.held)
                yield (
                    replace(piece, reason="stop", stop_string=stops.found) if stops.found else piece
                )
            elif stops.found:
                finish = stopped_early(engine, template, prompt, "".join(written))
                yield replace(finish, stop_string=stops.found)
                return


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
