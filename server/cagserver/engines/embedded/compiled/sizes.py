"""The constants that a kernel is compiled for: the model's, and the tiles that suit the processor.

Products work on 32-bit words, each of which is one float32 or two neighbouring bfloat16.
"""

from dataclasses import dataclass
from typing import Any

import torch

from cagserver.engines.embedded.kv import KvShape, round_up
from cagserver.kernels.cpu.language import BFLOAT, FLOAT, LINE_WORDS
from cagserver.kernels.cpu.processor import Processor

CHUNK = 256
"""The keys that attention holds at once."""


@dataclass(frozen=True)
class Sizes:
    processor: Processor
    shape: KvShape
    width: int
    inner: int
    vocabulary: int
    epsilon: float
    scale: float
    head_norms: bool

    @property
    def stored(self) -> Any:
        """The type of weights, KV and the left side of a product."""
        return BFLOAT if self.shape.dtype == torch.bfloat16 else FLOAT

    @property
    def per_word(self) -> int:
        return 4 // self.shape.dtype.itemsize

    @property
    def lanes(self) -> int:
        return self.processor.lanes

    @property
    def panel(self) -> int:
        """The columns of a tile: two registers."""
        return 2 * self.lanes

    @property
    def height(self) -> int:
        """The most rows of a tile, whose sums leave a quarter of the registers for operands."""
        return 3 * self.processor.registers // 8

    @property
    def query_heads(self) -> int:
        return self.shape.heads * self.shape.group

    @property
    def qkv_width(self) -> int:
        return (self.query_heads + 2 * self.shape.heads) * self.shape.head_size

    @property
    def pitch(self) -> int:
        """From one row of a layer's input to the next. Odd in cache lines, so rows do not clash."""
        line = LINE_WORDS * self.per_word
        widest = max(self.width, self.inner, self.query_heads * self.shape.head_size)
        return round_up(widest, 2 * line) + line

    @property
    def part_width(self) -> int:
        """A row's attention over some keys: weighed values, sums of weights, the top score."""
        return self.padded(self.shape.head_size) + self.panel

    def padded(self, columns: int) -> int:
        return round_up(columns, self.panel)
