"""As general servers work: in a decode step, each sequence reads the prefix by itself."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from cagserver.doctor.gpu.limits import seconds
from cagserver.engines.embedded.attention.split import SegmentAttention
from cagserver.engines.embedded.runner import FastRunner
from cagserver.errors import first_line
from cagserver.kernels.gpu.library import flash
from cagserver.kernels.parts import Attended, plain_shared

Dense = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]

_log = logging.getLogger(__name__)
_fastest: dict[tuple[torch.Size, torch.Size], Dense] = {}


def cudnn(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    by_head = [part.transpose(0, 1)[None] for part in (queries, keys, values)]
    out, log_sums, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
        *by_head, None, True, scale=scale
    )
    return out[0].transpose(0, 1), log_sums.reshape(out.shape[1:3]).T


class _SeparateAttention(SegmentAttention):
    def over_prefix(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Attended:
        if self.segment.most_rows > 1:
            return super().over_prefix(queries, keys, values, scale)
        # Each sequence is given heads of its own, which all point at the one copy of the prefix.
        # A KV head's query heads still share their reading of it, as in any decoding kernel.
        rows, group, heads = self.segment.rows, self.shape.group, self.shape.heads
        separate = queries.unflatten(1, (heads, group)).transpose(0, 2).flatten(1, 2)
        arguments = separate, keys, values, scale
        # Sizes are first seen outside a capture, where they can be timed.
        if (sizes := (queries.shape, keys.shape)) not in _fastest:
            kernels: list[Dense] = [flash, cudnn] if keys.is_cuda else [plain_shared]
            _fastest[sizes] = min(kernels, key=partial(_seconds_taken, arguments))
        out, log_sums = (
            part.reshape(group, heads, rows, -1).transpose(0, 2).contiguous()
            for part in _fastest[sizes](*arguments)
        )
        return out.view(1, *queries.shape), log_sums.view(1, rows, -1)


class BaselineRunner(FastRunner):
    segment_attention = _SeparateAttention


def _seconds_taken(arguments: tuple[Tensor, Tensor, Tensor, float], kernel: Dense) -> float:
    try:
        return min(seconds(lambda: kernel(*arguments), arguments[0].device, 5))
    except RuntimeError as error:
        _log.warning("The baseline does without one kernel: %s", first_line(error))
        return torch.inf
