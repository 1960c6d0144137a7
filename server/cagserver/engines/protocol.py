"""What every engine offers, and the values that cross that line."""

import hashlib
from array import array
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Protocol

from cagserver.errors import CagError

Progress = Callable[[int, int], None]
"""Called with the work done and the work in all, possibly from another thread."""
Logprobs = dict[int, float]
"""The likeliest next tokens, each with the logarithm of its probability."""
TOP_LOGPROBS = 20
"""The most that vLLM gives by default."""


@dataclass(frozen=True, eq=False)
class Prefix:
    """The leading tokens that many requests share. They may be none."""

    owner: str
    """An unguessable name. Two owners never share KV or drafts, even for the same tokens."""
    token_ids: tuple[int, ...] = ()

    @cached_property
    def key(self) -> str:
        ids = array("I", self.token_ids).tobytes()
        return hashlib.sha256(self.owner.encode() + b"\0" + ids).hexdigest()


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    json_schema: str | None = None
    """A JSON Schema, as text, that the output must follow."""
    spells_special_tokens: bool = False
    """Otherwise they are left out of the text. The token that ends the output always is."""


@dataclass(frozen=True, slots=True)
class Finish:
    reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int
    """Prompt tokens whose KV was really reused."""
    completion_tokens: int
    stop_string: str | None = field(default=None, compare=False)
    """The one that ended the answer."""


@dataclass(frozen=True)
class Warmth:
    """What a warm-up measured."""

    reused_tokens: int
    """Tokens of the prefix that needed no prefill."""
    cold_reason: str | None = None
    """Why the prefix is not warm after all. None when it is."""


@dataclass(frozen=True)
class PrefixHealth:
    """How warm a prefix was when last measured."""

    warm_share: float
    cold_reason: str | None = None
    cold_starts: dict[str, int] = field(default_factory=dict)
    """How often it had to be prefilled, by cause. The causes are few and fixed."""


@dataclass(frozen=True)
class Attention:
    """What really runs, whatever the settings ask for."""

    kind: Literal["shared", "stock"]
    """`shared` reads a prefix once a step, and `stock` once for each request."""
    detail: str = ""
    """For the operator: why it is stock, or which layers are."""
    is_fallback: bool = False
    """Shared attention was wanted here, and failed."""


class OutOfRoom(CagError):
    """A prefix does not fit in KV memory beside the resident ones."""


class Engine(Protocol):
    name: str
    identity: str
    """Changes with whatever, beside the model's files, changes this engine's output."""
    window: int
    """The most tokens in one sequence, prompt and answer together."""
    capacity: int
    """The tokens of KV memory in all, for resident prefixes and running requests."""

    @property
    def attention(self) -> Attention: ...

    @property
    def fault(self) -> str | None:
        """Why the engine is down. None when it is up."""

    def health(self, prefix: Prefix) -> PrefixHealth: ...

    async def warm(
        self, prefix: Prefix, progress: Progress | None = None, *, fresh: bool = False
    ) -> Warmth:
        """Make a prefix resident, while running requests go on.

        KV that the same owner holds for the same leading tokens is reused, unless `fresh`.
        """

    def release(self, prefix: Prefix) -> None:
        """Forget a prefix, once the requests that run on it have ended."""

    def expect_owners(self, count: int) -> None:
        """How many may ask, so that a flood of the first leaves room for one that is yet unseen."""

    async def erase(self, owner: str) -> None:
        """Erase all that is kept of an owner and that no resident prefix needs.

        That is its conversations' KV, its drafts and its KV on disk. A released prefix is not
        resident. Running requests go on, and other owners lose nothing, resident yet or not.
        Returns once it is done. After a `CagError`, something may be left: call it again.
        """

    def generate(
        self, prefix: Prefix, suffix: list[int], sampling: Sampling, probe: list[int] | None = None
    ) -> AsyncGenerator[Logprobs | str | Finish, None]:
        """Yield pieces of text, then one `Finish`. Closing the generator stops the work.

        The caller keeps prompt and `max_tokens` within `window`. A prefix that is not resident
        is answered rightly all the same, only cold. Failures are `CagError`s.

        `probe` is another suffix, which begins as this one does. It is scored in the same batch,
        on the same KV as far as they agree, and its `Logprobs` come before any text.
        """

    async def score(self, prefix: Prefix, suffix: list[int]) -> Logprobs: ...

    async def close(self) -> None: ...
