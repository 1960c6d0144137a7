"""The constants that a whole step is compiled for, beyond those of its attention."""

from dataclasses import dataclass

from cagserver.engines.embedded.kv import round_up
from cagserver.kernels.cpu.language import LINE_WORDS
from cagserver.kernels.cpu.sizes import Sizes


@dataclass(frozen=True)
class ModelSizes(Sizes):
    layers: int
    width: int
    inner: int
    vocabulary: int
    epsilon: float
    head_norms: bool

    @property
    def qkv_width(self) -> int:
        return (self.query_heads + 2 * self.heads) * self.head_size

    @property
    def pitch(self) -> int:
        """From one row of a layer's input to the next. Odd in cache lines, so rows do not clash."""
        line = LINE_WORDS * self.per_word
        widest = max(self.width, self.inner, self.query_heads * self.head_size)
        return round_up(widest, 2 * line) + line
