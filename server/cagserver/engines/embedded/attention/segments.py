"""A step's attention, a segment at a time, as each prefix lies in memory of its own.

Nothing here reads a number back from the device, so a step can be captured in a graph.
"""

import torch
from torch import Tensor

from cagserver.engines.embedded.attention.layout import Segment
from cagserver.engines.embedded.kv import SlotPool
from cagserver.kernels.plan import FIELDS, Attend, PagedKv, Pass, Runs


class SegmentAttention:
    """To the kernels, a block is a lone page, and the pool has pages of one token."""

    def __init__(
        self, pool: SlotPool, segment: Segment, block: Tensor | None, numbers: Tensor
    ) -> None:
        self.segment, self.block, self._pool = segment, block, pool
        self._written, table, entries = numbers.split(segment.lengths)
        own, shared = entries.view(2, -1, FIELDS)
        self._own = Runs(table, own, segment.most_rows, segment.most_keys)
        self._shared = Runs(table, shared, segment.rows, segment.prefix_length)

    @classmethod
    def each(
        cls, pool: SlotPool, segments: list[Segment], blocks: list[Tensor | None], numbers: Tensor
    ) -> list["SegmentAttention"]:
        """`numbers` are those of a whole `Layout`."""
        lengths = [2 * sum(each.rows for each in segments), *(sum(s.lengths) for s in segments)]
        own = numbers[: sum(lengths)].split(lengths)[1:]
        return [cls(pool, *parts) for parts in zip(segments, blocks, own, strict=True)]

    def store(self, layer: int, kv: Tensor) -> None:
        if self.segment.extends_block:
            assert self.block is not None
            first = self.segment.prefix_length
            self.block[layer, :, first : first + len(kv)] = kv.transpose(0, 1)
        else:
            self._pool.layers[layer].index_copy_(0, self._written, kv)

    def passes(self, layer: int) -> tuple[Pass, Pass | None]:
        pages, shared = self._pool.layers[layer][:, :, None], None
        if self.block is not None:
            if self.segment.extends_block:
                pages = self.block[layer, None]
            if length := self.segment.prefix_length:
                shared = Pass(_paged(self.block[layer, None, :, :length]), self._shared)
        return Pass(_paged(pages), self._own), shared


class SegmentedAttention:
    def __init__(self, attend: Attend, segments: list[SegmentAttention], wanted: Tensor) -> None:
        self._attend, self._segments, self._wanted = attend, segments, wanted
        self._rows = [attention.segment.rows for attention in segments]

    def store(self, layer: int, kv: Tensor) -> None:
        for attention, rows in zip(self._segments, kv.split(self._rows), strict=True):
            attention.store(layer, rows)

    def attend(self, layer: int, queries: Tensor, scale: float, *, wanted: bool = False) -> Tensor:
        if wanted:
            every = queries.new_zeros(sum(self._rows), *queries.shape[1:])
            every.index_copy_(0, self._wanted, queries)
            return self.attend(layer, every, scale)[self._wanted]
        out = torch.empty_like(queries, memory_format=torch.contiguous_format)
        parts = zip(self._segments, queries.split(self._rows), out.split(self._rows), strict=True)
        for attention, rows, results in parts:
            self._attend(rows, *attention.passes(layer), scale, results)
        return out.flatten(1)


def _paged(pages: Tensor) -> PagedKv:
    keys, values = pages.chunk(2, 1)
    return PagedKv(keys, values)
