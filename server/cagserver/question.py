"""What a client asks, whichever route it came by."""

from dataclasses import dataclass
from typing import NamedTuple

from cagserver.engines.protocol import Sampling
from cagserver.prompt import Message
from cagserver.settings import Mode

_GREEDY = Sampling(max_tokens=0)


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

    def messages(self, text: str | None = None) -> list[Message]:
        return [*self.before, Message("user", self.text if text is None else text), *self.after]

    @property
    def earlier(self) -> list[str]:
        return [message.text for message in self.before if message.role != "system"]
