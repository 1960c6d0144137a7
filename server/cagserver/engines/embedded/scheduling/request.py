"""One generation, from its prompt to its `Finish`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal

from cagserver.engines.embedded.decoding.drafts import Guess
from cagserver.engines.embedded.decoding.sampling import Sampler
from cagserver.engines.embedded.decoding.text import TextStream
from cagserver.engines.embedded.scheduling.prefixes import CachedPrefix, PrefixState
from cagserver.engines.embedded.step import Span
from cagserver.engines.protocol import Finish, Logprobs, Prefix
from cagserver.errors import CagError

Event = Logprobs | str | Finish | CagError


@dataclass(eq=False)
class Request:
    prefix: Prefix
    suffix: list[int]
    max_tokens: int
    sampler: Sampler
    text: TextStream
    end_tokens: Collection[int]
    control_tokens: Collection[int]
    emit: Callable[[Event], None]
    is_scored: bool = False
    """It ends with the `Logprobs` after its prompt, and writes nothing."""
    probe: "Request | None" = None
    """One that is scored, and starts in the step that completes this one's prompt."""

    resident: CachedPrefix | None = None
    resident_length: int = 0
    tokens: list[int] = field(default_factory=list)
    """All that follows the resident's tokens: the rest of the prompt, then the answer."""
    slots: list[int] = field(default_factory=list)
    computed: int = 0
    """How many of `tokens` have their KV in `slots`."""
    answer: list[int] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    cached_tokens: int | None = None
    is_kept: bool = True
    """Whether its KV may stay for the conversation's next turn."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def most_slots(self) -> int:
        """What it holds if its answer reaches `max_tokens`. The last token is never run."""
        return len(self.tokens) - len(self.answer) + self.max_tokens - 1

    @property
    def can_start(self) -> bool:
        return self.resident is None or self.resident.state is PrefixState.READY

    @property
    def scope(self) -> tuple[str, CachedPrefix | None, int]:
        return self.prefix.owner, self.resident, self.resident_length

    def bind(self, resident: CachedPrefix | None, length: int) -> None:
        self.resident, self.resident_length = resident, length
        self.tokens = [*self.prefix.token_ids[length:], *self.suffix]

    def span(self, count: int, drafts: list[int]) -> Span:
        """The next `count` pending tokens, and drafts to verify after them."""
        end = self.computed + count
        return Span(
            owner=self.prefix.owner,
            tokens=self.tokens[self.computed : end] + drafts,
            block=self.resident.block if self.resident else None,
            block_length=self.resident_length,
            slots=self.slots[: end + len(drafts)],
            wanted=1 + len(drafts) if count == self.pending else 0,
        )

    def accept(self, tokens: list[int]) -> bool:
        """Add tokens to the answer and send their text. Returns whether it has ended."""
        text = ""
        reason: Literal["stop", "length"] | None = None
        for token in tokens:
            self.tokens.append(token)
            self.answer.append(token)
            if token not in self.end_tokens:
                if self.sampler.grammar:
                    self.sampler.grammar.advance(token)
                text += self.text.push(token)
            if token in self.end_tokens or self.text.stopped_at:
                reason = "stop"
            elif len(self.answer) == self.max_tokens:
                reason = "length"
            if reason:
                text += self.text.flush()
                break
        self.computed = len(self.tokens) - 1
        if text:
            self.emit(text)
        if reason:
            prompt_tokens = len(self.prefix.token_ids) + len(self.suffix)
            usage = prompt_tokens, self.cached_tokens or 0, len(self.answer)
            self.emit(Finish(reason, *usage, stop_string=self.text.stopped_at))
        return reason is not None
