"""Shared-prefix attention from fused kernels.

Each sequence attends to its own tokens. The queries of all sequences on a prefix are then stacked,
so that it is read once, in pieces that fill the card. The parts are merged by their log-sum-exp.

Nothing here reads a number back from the device, so a step can be captured in a graph.
"""

import torch
from torch import Tensor

from cagserver.engines.embedded.attention.kernels import Kernels
from cagserver.engines.embedded.attention.layout import Segment
from cagserver.engines.embedded.kv import KvShape, SlotPool, keys_and_values
from cagserver.kernels.parts import Attended, Sequences


class SegmentAttention:
    def __init__(
        self,
        kernels: Kernels,
        shape: KvShape,
        pool: SlotPool,
        segment: Segment,
        block: Tensor | None,
        numbers: Tensor,
    ) -> None:
        self.kernels, self.shape, self.segment = kernels, shape, segment
        self._pool = pool
        self._written, *read = numbers.split(segment.lengths)
        slots, firsts, ends, row_bounds, key_bounds = read
        self._sequences = Sequences(slots, firsts, ends, row_bounds, key_bounds, segment.most_rows)
        if block is not None:
            self._keys, self._values = (part.transpose(1, 2) for part in keys_and_values(block))

    def store(self, layer: int, kv: Tensor) -> None:
        if self.segment.extends_block:
            new = slice(self.segment.prefix_length, self.segment.prefix_length + len(kv))
            self._keys[layer, new], self._values[layer, new] = kv.chunk(2, 1)
        else:
            self.kernels.store(self._pool.layers[layer], self._written, kv)

    def attend(self, layer: int, queries: Tensor, scale: float) -> Tensor:
        if self.segment.extends_block:
            keys, values = self._keys[layer], self._values[layer]
        else:
            keys, values = self._pool.layers[layer].chunk(2, 1)
        own, shared = self.kernels.own(queries, keys, values, scale, self._sequences), None
        if length := self.segment.prefix_length:
            prefix = self._keys[layer, :length], self._values[layer, :length]
            shared = self.over_prefix(queries, *prefix, scale)
        return self.kernels.merge(own, shared)

    def over_prefix(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Attended:
        return self.kernels.shared(queries, keys, values, scale)


class SplitAttention:
    """A whole step's attention."""

    def __init__(self, segments: list[SegmentAttention], wanted: Tensor) -> None:
        self._segments = segments
        self._rows = [attention.segment.rows for attention in segments]
        self._wanted = wanted

    def store(self, layer: int, kv: Tensor) -> None:
        for attention, rows in zip(self._segments, kv.split(self._rows), strict=True):
            attention.store(layer, rows)

    def attend(self, layer: int, queries: Tensor, scale: float, *, wanted: bool = False) -> Tensor:
        if wanted:
            every = queries.new_zeros(sum(self._rows), *queries.shape[1:])
            return self.attend(layer, every.index_copy_(0, self._wanted, queries), scale)[
                self._wanted
            ]
        pairs = zip(self._segments, queries.split(self._rows), strict=True)
        outs = [attention.attend(layer, rows, scale) for attention, rows in pairs]
        return outs[0] if len(outs) == 1 else torch.cat(outs)
