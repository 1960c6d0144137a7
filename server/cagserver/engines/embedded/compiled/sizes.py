"""The constants that a whole step is compiled for, beyond those of its attention."""

import math
from dataclasses import dataclass
from typing import Self

import torch

from cagserver.engines.embedded.kv import round_up
from cagserver.engines.embedded.network.architecture import Architecture
from cagserver.kernels.cpu.int8 import LEAST_BLOCK, MOST_BLOCK, Blocks
from cagserver.kernels.cpu.language import LINE_WORDS
from cagserver.kernels.cpu.processor import Processor
from cagserver.kernels.cpu.sizes import Sizes


@dataclass(frozen=True)
class ModelSizes(Sizes):
    model: Architecture
    blocks: Blocks | None
    """None unless the weights have 8 bits."""

    @classmethod
    def of(
        cls, model: Architecture, dtype: torch.dtype, processor: Processor, *, int8: bool = False
    ) -> Self | None:
        """None if the kernel does not suit the model."""
        block = math.gcd(MOST_BLOCK, model.width, model.inner, model.attended_width)
        if model.has_experts or block < (LEAST_BLOCK if int8 else 2):
            return None
        attention = model.heads, model.group, model.head_size, model.scale
        return cls(processor, dtype, *attention, model, Blocks(processor, block) if int8 else None)

    @property
    def widest_input(self) -> int:
        return max(self.model.width, self.model.inner, self.model.attended_width)

    @property
    def pitch(self) -> int:
        """From one row of a layer's input to the next."""
        return _in_odd_lines(self.widest_input // self.per_word) * self.per_word

    @property
    def quantised_pitch(self) -> int:
        """The same in words, once it is rounded to integers."""
        return _in_odd_lines(self.blocks.row_words(self.widest_input)) if self.blocks else 0


def _in_odd_lines(words: int) -> int:
    """So that rows do not clash in the cache."""
    return round_up(words, 2 * LINE_WORDS) + LINE_WORDS
