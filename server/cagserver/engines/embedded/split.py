"""Shared-prefix attention from fused kernels.

Each sequence attends to its own tokens. The queries of all sequences on a prefix are then stacked,
so that it is read once, in pieces that fill the card. The parts are merged by their log-sum-exp.

Nothing here reads a number back from the device, so a step can be captured in a graph.
"""

import torch
from torch import Tensor

from cagserver.engines.embedded.kernels import Attended, Kernels, Sequences
from cagserver.engines.embedded.kv import KvShape, SlotPool, keys_and_values
from cagserver.engines.embedded.layout import Segment

_WIDE_TILE_ROWS = 128
_PIECE_MULTIPLE = 8


class SegmentAttention:
    """Stacked, a token has a row for each query head of a KV head: [rows * group, heads, size]."""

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
        self._written, self._read, row_bounds, key_bounds = numbers.split(segment.lengths)
        if block is not None:
            self._keys, self._values = (part.transpose(1, 2) for part in keys_and_values(block))
        # One token needs no causal mask, so its heads can be stacked for its own keys too.
        self.decodes = segment.most_rows == 1
        height = shape.group if self.decodes else 1
        self._sequences = Sequences(
            (row_bounds * height).int(),
            key_bounds.int(),
            segment.most_rows * height,
            causal=not self.decodes,
        )

    def store(self, layer: int, kv: Tensor) -> None:
        if self.segment.extends_block:
            new = slice(self.segment.prefix_length, self.segment.prefix_length + len(kv))
            self._keys[layer, new], self._values[layer, new] = kv.chunk(2, 1)
        else:
            self._pool.layers[layer].index_copy_(0, self._written, kv)

    def attend(self, layer: int, queries: Tensor, scale: float) -> Tensor:
        segment, length = self.segment, self.segment.prefix_length
        if segment.extends_block:
            end = length + segment.rows
            own = self._keys[layer, :end], self._values[layer, :end]
        else:
            keys, values = self._pool.layers[layer].index_select(0, self._read).chunk(2, 1)
            own = keys, values
        rows = self._stack(queries) if self.decodes else queries.contiguous()
        out, log_sums = self.kernels.ragged(rows, *own, scale, self._sequences)
        if segment.extends_block or not length:
            return self._unstack(out) if self.decodes else out.flatten(1)
        if not self.decodes:
            rows, out = self._stack(queries), self._stack(out)
            log_sums = log_sums.unflatten(0, (self.shape.heads, -1)).mT.flatten(1)
        prefix = self._keys[layer, :length], self._values[layer, :length]
        parts = [(out[None], log_sums[None]), *self.over_prefix(rows, *prefix, scale)]
        return self._unstack(_merge(parts))

    def over_prefix(
        self, stacked: Tensor, keys: Tensor, values: Tensor, scale: float
    ) -> list[Attended]:
        """Results over pieces of the keys, which are their first dimension."""
        kernels = self.kernels
        many = len(stacked) >= _WIDE_TILE_ROWS and len(keys) >= kernels.wide_from_keys
        if not (kernels.wide and many and self.segment.padded):
            return [kernels.dense(stacked[None], keys[None], values[None], scale)]
        tiles = self.shape.heads * -(-len(stacked) // _WIDE_TILE_ROWS)
        pieces = max(1, min(kernels.processors // tiles, len(keys) // _PIECE_MULTIPLE))
        even = len(keys) - len(keys) % (pieces * _PIECE_MULTIPLE)
        cut = keys[:even].unflatten(0, (pieces, -1)), values[:even].unflatten(0, (pieces, -1))
        parts = [kernels.wide(stacked.expand(pieces, -1, -1, -1).contiguous(), *cut, scale)]
        if even < len(keys):
            parts.append(
                kernels.dense(stacked[None], keys[None, even:], values[None, even:], scale)
            )
        return parts

    def _stack(self, by_token: Tensor) -> Tensor:
        by_group: Tensor = by_token.unflatten(1, (self.shape.heads, -1)).transpose(1, 2)
        return by_group.contiguous().flatten(0, 1)

    def _unstack(self, stacked: Tensor) -> Tensor:
        by_head: Tensor = stacked.unflatten(0, (-1, self.shape.group)).transpose(1, 2)
        return by_head.to(self.shape.dtype, memory_format=torch.contiguous_format).flatten(1)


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


def _merge(parts: list[Attended]) -> Tensor:
    """[pieces, rows, heads, size] and [pieces, heads, rows] -> [rows, heads, size] in float32."""
    outs, log_sums = (torch.cat(same) for same in zip(*parts, strict=True))
    return (outs * log_sums.softmax(0).mT[..., None]).sum(0)
