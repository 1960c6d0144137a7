"""The constants that a kernel is compiled for: the model's, and the tiles that suit the processor.

Products work on 32-bit words, each of which is one float32 or two neighbouring bfloat16.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from cagserver.kernels.cpu.language import BFLOAT, FLOAT
from cagserver.kernels.cpu.processor import Processor

CHUNK = 256
"""The keys that attention holds at once."""
TILE_ROWS = 128
"""The most entries in a task, so that their parts stay in the cache."""
_STACKED_ROWS = 512
"""The same for all their query heads together, which bounds a thread's stack."""


@dataclass(frozen=True)
class Sizes:
    processor: Processor
    dtype: torch.dtype
    heads: int
    group: int
    """Query heads for each KV head."""
    head_size: int
    scale: float
    widens: bool = field(default=False, kw_only=True)
    """KV is bfloat16, and is made float32 as it is read, for a processor that computes no other."""

    @property
    def stored(self) -> Any:
        """The type of weights and of the left side of a product."""
        return BFLOAT if self.dtype == torch.bfloat16 else FLOAT

    @property
    def kv(self) -> Any:
        return BFLOAT if self.widens else self.stored

    @property
    def per_word(self) -> int:
        return 4 // self.dtype.itemsize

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
        return self.heads * self.group

    @property
    def task_entries(self) -> int:
        return max(1, min(TILE_ROWS, _STACKED_ROWS // self.group))

    @property
    def part_width(self) -> int:
        """A row's attention over some keys: weighed values, sums of weights, the top score."""
        return self.padded(self.head_size) + self.panel

    def padded(self, columns: int) -> int:
        return -(-columns // self.panel) * self.panel
