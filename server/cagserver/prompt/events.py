"""An answer is a stream of events: one `Start`, any number of `Delta`s, one `End`.

Hits and misses, plain and streamed replies are all this stream, rendered at the edge. A request
that waits for another server gets a second `Start`, which says how it was served in the end.
"""

from dataclasses import dataclass
from typing import Literal

from cagserver.engines.protocol import Finish
from cagserver.prompt.conversation import ToolCall
from cagserver.settings import Mode

CacheResult = Literal["miss", "exact", "semantic", "coalesced", "bypass"]
Verdict = Literal["supported", "unsupported", "declined", "chat", "unchecked"]
FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Source:
    path: str
    text: str
    heading: str = ""
    page: int | None = None
    start: int = 0
    title: str | None = None
    url: str | None = None


@dataclass(frozen=True, slots=True)
class Citation:
    """The characters of an answer from `start` to `end` rest on words of one of its sources."""

    start: int
    end: int
    source: int
    quote: str


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    reasoning: str
    finish: Finish
    mode: Mode
    corpus: str
    sources: tuple[Source, ...]
    seconds: float
    """How long it took to generate, and so what a hit saves."""
    provisional: bool = False
    """Retrieved before the corpus had its vectors."""
    verdict: Verdict = "unchecked"
    citations: tuple[Citation, ...] = ()
    calls: tuple[ToolCall, ...] = ()
    """They follow the text, which may be empty."""

    @property
    def finish_reason(self) -> FinishReason:
        return "tool_calls" if self.calls and self.finish.reason == "stop" else self.finish.reason


@dataclass(frozen=True, slots=True)
class Start:
    cache: CacheResult
    mode: Mode
    corpus: str
    age: float | None = None
    """Set on a stored answer, whose other events follow without a wait."""


@dataclass(frozen=True, slots=True)
class Delta:
    """Holds one of the three. They come in the order reasoning, text, calls."""

    text: str = ""
    reasoning: str = ""
    call: ToolCall | None = None
    """Whole: it has a new id, names a tool on offer, and its arguments are a JSON object."""


@dataclass(frozen=True, slots=True)
class End:
    answer: Answer


Event = Start | Delta | End
