"""As general servers work: in a decode step, each sequence reads the prefix by itself."""

import logging
from functools import partial

import torch
from torch import Tensor

from cagserver.engines.embedded.kernels import Attended, Dense
from cagserver.engines.embedded.limits import seconds
from cagserver.engines.embedded.runner import FastRunner
from cagserver.engines.embedded.split import SegmentAttention
from cagserver.errors import first_line

_log = logging.getLogger(__name__)
_fastest: dict[tuple[torch.Size, torch.Size], Dense] = {}


class _SeparateAttention(SegmentAttention):
    def over_prefix(
        self, stacked: Tensor, keys: Tensor, values: Tensor, scale: float
    ) -> list[Attended]:
        if not self.decodes:
            return super().over_prefix(stacked, keys, values, scale)
        # Each sequence is given heads of its own, which all point at the one copy of the prefix.
        # A KV head's query heads still share their reading of it, as in any decoding kernel.
        rows, group, heads = self.segment.rows, self.shape.group, self.shape.heads
        separate = stacked.view(rows, group, heads, -1).permute(1, 2, 0, 3).flatten(1, 2)
        arguments = separate.contiguous()[None], keys[None], values[None], scale
        # Sizes are first seen outside a capture, where they can be timed.
        if (sizes := (stacked.shape, keys.shape)) not in _fastest:
            kernels = filter(None, (self.kernels.dense, self.kernels.wide))
            _fastest[sizes] = min(kernels, key=partial(_seconds_taken, arguments))
        out, log_sums = _fastest[sizes](*arguments)
        out = out[0].unflatten(1, (heads, rows)).permute(2, 0, 1, 3).flatten(0, 1)
        return [(out[None], log_sums.reshape(1, heads, rows * group))]


class BaselineRunner(FastRunner):
    segment_attention = _SeparateAttention


def _seconds_taken(arguments: tuple[Tensor, Tensor, Tensor, float], kernel: Dense) -> float:
    try:
        return min(seconds(lambda: kernel(*arguments), arguments[0].device, 5))
    except RuntimeError as error:
        _log.warning("The baseline does without one kernel: %s", first_line(error))
        return torch.inf
