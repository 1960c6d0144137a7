"""What a client asks, whichever route it came by."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cagserver.engines.protocol import Sampling
from cagserver.prompt import Message
from cagserver.settings import Mode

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
    before: tuple[Message, ...] = ()
    after: tuple[Message, ...] = ()
    """Messages that follow the last user message, such as a late system message."""
    sampling: Sampling = _GREEDY
    """A `max_tokens` of 0 leaves the limit to the tenant's settings."""
    mode: Mode | None = None
    focus_tokens: int | None = None
    context: str = ""
    """A digest of `user`, the headers that the operator named and the fields we do not act on."""
    chosen: tuple[str, ...] = ()
    """Those of `DEFAULTED` that are decided, as when the client sent them."""

    def with_defaults(self, model_thinks: bool) -> "Question":
        """Requests that come to the same sampling are equal afterwards, and share their answers."""
        sampling = self.sampling
        is_open = "temperature" not in self.chosen and not sampling.temperature
        if is_open and model_thinks and not self.wants_json:
            top_p = sampling.top_p if "top_p" in self.chosen else _THINKING_TOP_P
            sampling = replace(sampling, temperature=_THINKING_TEMPERATURE, top_p=top_p)
        return replace(self, sampling=sampling, chosen=DEFAULTED)

    @property
    def wants_json(self) -> bool:
        return self.sampling.json_schema is not None

    def messages(self, text: str | None = None) -> list[Message]:
        return [*self.before, Message("user", self.text if text is None else text), *self.after]

    @property
    def earlier(self) -> list[str]:
        return [message.text for message in self.before if message.role != "system"]
