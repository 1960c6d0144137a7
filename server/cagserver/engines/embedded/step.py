"""What one forward pass computes, and the interfaces that compute it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from torch import Tensor

from cagserver.engines.embedded.kv import KvShape, SlotPool
from cagserver.kernels.rowwise import Rowwise


@dataclass(eq=False, slots=True)
class Span:
    """Consecutive tokens of one sequence: a chunk of a prompt, or one token and its drafts."""

    owner: str
    tokens: list[int]
    block: Tensor | None
    """The prefix's KV, if there is a prefix."""
    block_length: int
    """The tokens of `block` that come before this span."""
    slots: list[int] | None
    """The slot of every token after the prefix, these last. None if they extend the block."""
    wanted: int
    """How many of the last tokens need logits."""

    @property
    def drafts(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.wanted + 1 :]

    @property
    def end(self) -> int:
        """The position after the last token."""
        return self.block_length + len(self.tokens if self.slots is None else self.slots)

    @property
    def prefix_identity(self) -> tuple[str, int, int, bool]:
        """Equal for spans that can attend to their prefix together."""
        return self.owner, id(self.block), self.block_length, self.slots is None


class StepAttention(Protocol):
    """Attention for one step. Its rows are the tokens of the step's spans, in order."""

    def store(self, layer: int, kv: Tensor) -> None:
        """Keep `kv`: [rows, 2 * heads, head_size]."""

    def attend(self, layer: int, queries: Tensor, scale: float, *, wanted: bool = False) -> Tensor:
        """[rows, query heads, head_size] -> [rows, query heads * head_size], after `store`.

        With `wanted`, the rows are only those that need logits.
        """


@dataclass(frozen=True)
class ForwardBatch:
    tokens: Tensor
    positions: Tensor
    wanted: Tensor
    """The rows that need logits."""
    attention: StepAttention
    rowwise: Rowwise = field(default_factory=Rowwise)


class Network(Protocol):
    shape: KvShape
    vocabulary: int
    capturable: bool
    """Whether the operations that it runs depend on nothing but the step's sizes."""

    def __call__(self, step: ForwardBatch) -> Tensor:
        """Store every row's KV, and return logits: [wanted rows, vocabulary]."""


@runtime_checkable
class WholeNetwork(Protocol):
    """A network that has attention of its own."""

    shape: KvShape
    vocabulary: int

    def run(self, pool: SlotPool, spans: Sequence[Span]) -> Tensor:
        """As a `Network`'s call."""
