"""What every kind of request for an answer shares, and how it becomes a `Question`."""

import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, Field
from starlette.datastructures import Headers

from cagserver.api.http.bodies import Body
from cagserver.cache.key import digest
from cagserver.engines.protocol import Sampling
from cagserver.errors import BadRequest, Forbidden
from cagserver.prompt import Message
from cagserver.prompt.question import DEFAULTED, CacheControl, Question, split_at_question
from cagserver.prompt.tools import Toolset
from cagserver.settings import Mode

MOST_MESSAGES = 2048
TokenLimit = Annotated[int, Field(ge=1, le=2**31)]
Stop = Annotated[str, Field(max_length=1000)]
Stops = Annotated[list[Stop], Field(max_length=16)]

_NO_BEARING = {"store", "metadata", "service_tier", "prompt_cache_retention"}
_WHO_ASKS = {"user", "safety_identifier", "prompt_cache_key"}


class Open(Body):
    model_config = ConfigDict(extra="allow")


class Overrides(Body):
    """Our own extension, for comparing the ways of answering."""

    mode: Mode | None = None
    focus_tokens: int | None = Field(default=None, ge=0, le=100_000)


class Asking(Open):
    model: str = Field("", description="Any value is accepted.")
    stream: bool = False
    temperature: float = Field(0, ge=0, le=2, description="0.6 if the model thinks.")
    top_p: float = Field(1, ge=0, le=1)
    cag: Overrides = Overrides()
    own_names: ClassVar[dict[str, str]] = {}
    """The service names an option as chat does. Those that this format names otherwise."""

    @abstractmethod
    def conversation(self) -> list[Message]: ...

    @abstractmethod
    def sampling(self) -> Sampling: ...

    @abstractmethod
    def toolset(self) -> Toolset | None: ...

    def ignored(self) -> list[str]:
        """Fields that we do not act on, and that might have changed the answer."""
        return sorted((self.model_extra or {}).keys() - _NO_BEARING - _WHO_ASKS)[:32]

    def question(self, headers: Headers, keyed_headers: Sequence[str]) -> Question:
        messages = self.conversation()
        if not any(message.text.strip() for message in messages):
            raise BadRequest("The messages hold no text. Send a question.", param="messages")
        before, asked, after = split_at_question(messages)
        context = {k: v for k, v in (self.model_extra or {}).items() if k not in _NO_BEARING}
        named = {name.lower(): got for name in keyed_headers if (got := headers.getlist(name))}
        return Question(
            asked.content,
            before,
            after,
            self.sampling(),
            self.cag.mode,
            self.cag.focus_tokens,
            _context_digest(context, named),
            tuple(name for name in DEFAULTED if name in self.model_fields_set),
            asked.speaker,
            tools=self.toolset(),
        )

    def in_own_words(self, refusal: Forbidden) -> Forbidden:
        if refusal.param not in self.own_names:
            return refusal
        name = self.own_names[refusal.param]
        return Forbidden(str(refusal).replace(refusal.param, name), param=name)

    def base_sampling(self, max_tokens: int | None, **more: Any) -> Sampling:
        # A top_p of 0 means the likeliest token only, and vLLM wants it above 0.
        return Sampling(
            max_tokens or 0, float(self.temperature), max(1e-6, float(self.top_p)), **more
        )


def _context_digest(*parts: object) -> str:
    return digest(json.dumps(parts, sort_keys=True)) if any(parts) else ""


def unsupported(what: str, param: str) -> BadRequest:
    return BadRequest(
        f"{what} is not supported: this server answers in text, from its documents. "
        f"Send the request without it ({param}).",
        param=param,
        code="unsupported_parameter",
    )


def cache_control(headers: Headers) -> CacheControl:
    if not (given := ",".join(headers.getlist("cache-control")).lower()):
        return CacheControl()
    directives = {part.partition("=")[0].strip() for part in given.split(",")}
    ages = re.findall(r'max-age\s*=\s*"?(\d+)"?\s*(?:,|$)', given)
    # An age that cannot be read is taken at its strictest.
    max_age = min(map(float, ages), default=0.0) if "max-age" in directives else None
    return CacheControl("no-store" in directives, "no-cache" in directives, max_age)
