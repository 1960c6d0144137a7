"""What a client asks, whichever route it came by."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cagserver.engines.protocol import Sampling
from cagserver.prompt import Message
from cagserver.prompt.tools import Toolset
from cagserver.settings import GroundingChoice, Mode

_GREEDY = Sampling(max_tokens=0)
# Greedy decoding sends reasoning round in circles. Qwen and DeepSeek recommend these instead.
_THINKING_TEMPERATURE, _THINKING_TOP_P = 0.6, 0.95
DEFAULTED = ("temperature", "top_p")
"""The sampling settings whose defaults depend on the model."""


class CacheControl(NamedTuple):
    no_store: bool = False
    no_cache: bool = False
    max_age: float | None = None


@dataclass(frozen=True)
class Question:
    """All of a request that can shape its answer. All of it joins the cache key."""

    text: str
    """The last thing that the user wrote. Empty if the messages hold no question."""
    before: tuple[Message, ...] = ()
    after: tuple[Message, ...] = ()
    """Messages that follow the question, such as tool calls and their results."""
    sampling: Sampling = _GREEDY
    """A `max_tokens` of 0 leaves the limit to the tenant's settings."""
    mode: Mode | None = None
    focus_tokens: int | None = None
    context: str = ""
    """A digest of `user`, the headers that the operator named and the fields we do not act on."""
    chosen: tuple[str, ...] = ()
    """Those of `DEFAULTED` that are decided, as when the client sent them."""
    speaker: str = ""
    """The name that came with `text`."""
    grounding: GroundingChoice | None = None
    """In place of the tenant's. No client can set it."""
    tools: Toolset | None = None

    def with_defaults(self, model_thinks: bool) -> "Question":
        """Requests that come to the same sampling are equal afterwards, and share their answers."""
        sampling = self.sampling
        is_open = "temperature" not in self.chosen and not sampling.temperature
        if is_open and model_thinks and not self.is_constrained:
            top_p = sampling.top_p if "top_p" in self.chosen else _THINKING_TOP_P
            sampling = replace(sampling, temperature=_THINKING_TEMPERATURE, top_p=top_p)
        # Every cache hit passes here, and `replace` is slower.
        fields: dict[str, Any] = vars(self) | {"sampling": sampling, "chosen": DEFAULTED}
        return Question(**fields)

    @property
    def wants_json(self) -> bool:
        return self.sampling.json_schema is not None

    @property
    def forces_a_call(self) -> bool:
        return self.tools is not None and self.tools.is_forced

    @property
    def is_constrained(self) -> bool:
        """A grammar binds the reply from its first token, so no reasoning can come before it."""
        return self.wants_json or self.forces_a_call

    @property
    def is_prefilled(self) -> bool:
        return bool(self.after) and self.after[-1].is_prefill

    @property
    def has_used_tools(self) -> bool:
        return any(each.role == "tool" or each.calls for each in (*self.before, *self.after))

    @property
    def has_new_results(self) -> bool:
        """A tool has answered since the user last wrote."""
        return any(each.role == "tool" for each in self.after)

    def messages(self, text: str | None = None) -> list[Message]:
        """The whole conversation, with `text` in place of the question if it is given."""
        text = self.text if text is None else text
        is_absent = not text and (self.before or self.after)
        asking = [] if is_absent else [Message("user", text, self.speaker)]
        return [*self.before, *asking, *self.after]

    @property
    def earlier(self) -> list[str]:
        return [each.content for each in self.before if each.content and each.role != "system"]


def split_at_question(
    messages: Sequence[Message],
) -> tuple[tuple[Message, ...], Message, tuple[Message, ...]]:
    """The last thing that the user wrote, between what came before it and what came after."""
    for place in reversed(range(len(messages))):
        if messages[place].role == "user" and messages[place].content.strip():
            return tuple(messages[:place]), messages[place], tuple(messages[place + 1 :])
    # Some programs send their whole prompt as a system message.
    if messages[-1].role == "system" and messages[-1].content:
        return tuple(messages[:-1]), messages[-1], ()
    return tuple(messages), Message("user", ""), ()
