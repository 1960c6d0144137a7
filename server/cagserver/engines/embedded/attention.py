"""Shared-prefix attention from plain matrix products, for any device.

The queries of all sequences on one prefix are stacked, so its keys and values are read once.
What follows the prefix is attended to in tiles: a few sequences side by side under a mask.

The two are merged inside the prefix's softmax. The log-sum-exp of a row's tile scores is put in
the block's spare last column, whose probability is then exactly the weight of the tile's result.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from cagserver.engines.embedded.kv import KvShape, SlotPool, round_up
from cagserver.engines.embedded.step import Span

_WASTED_PAIRS = 12_000
"""Masked pairs of a token and a key that cost about as much as the calls for one more tile."""
_KEY_MULTIPLE = 32
"""Kernels are built for each new shape, so key counts are rounded up."""
_CAUSAL_ROWS = 128
_CPU_SCORES = 3 << 20
"""The scores held at once on a CPU, where they should stay in its cache."""
_DEVICE_SCORES = 1 << 28


@dataclass(frozen=True)
class _Queries:
    """The last `count` tokens of a span, which are rows `first` and on."""

    span: Span
    first: int
    count: int


@dataclass(frozen=True)
class _Tile:
    rows: slice
    """Of stacked queries, in which each token has one row for each query head of a group."""
    keys: int
    mask: Tensor
    """[rows, at most `keys`], added to the scores of the last keys."""
    gather: Tensor | None
    """Indices into a flattened layer of the pool. None if the keys are the block's first."""


@dataclass(frozen=True)
class _Group:
    """Neighbouring spans that follow the same prefix."""

    rows: slice
    block: Tensor | None
    block_length: int
    tiles: list[_Tile]


class PortableAttention:
    def __init__(self, shape: KvShape, pool: SlotPool) -> None:
        self.shape = shape
        self.pool = pool
        self._most_scores = _CPU_SCORES if shape.device.type == "cpu" else _DEVICE_SCORES
        self._scratch = shape.zeros(self._most_scores)

    def plan(self, spans: Sequence[Span]) -> "_PlannedAttention":
        """Spans on the same prefix should be neighbours, or it is read more than once."""
        return _PlannedAttention(self, spans)

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[heads, rows, keys], valid until the next call."""
        shape = (queries.shape[0], queries.shape[1], keys.shape[1])
        count = shape[0] * shape[1] * shape[2]
        out = self._scratch[:count].view(shape) if count <= self._most_scores else None
        return torch.bmm(queries, keys.mT, out=out)

    def pieces(self, rows: int, keys: Tensor) -> Iterator[tuple[slice, slice]]:
        """Cut a product into heads and rows whose scores fit the scratch space."""
        heads, count, _ = keys.shape
        # A product over several heads would first copy keys that are not contiguous.
        if heads * rows * count <= self._most_scores and keys.is_contiguous():
            yield slice(None), slice(None)
            return
        parts = -(-rows * count // self._most_scores)
        height = -(-rows // parts)
        for head in range(heads):
            for row in range(0, rows, height):
                yield slice(head, head + 1), slice(row, row + height)


class _PlannedAttention:
    """All that depends on the sequences is worked out once, not in every layer."""

    def __init__(self, kernels: PortableAttention, spans: Sequence[Span]) -> None:
        self._kernels = kernels
        self._shape = kernels.shape
        self._spans = spans
        self._groups = self._plan([len(span.tokens) for span in spans])
        self._block_writes: list[tuple[Tensor, slice]] = []
        rows: list[int] = []
        slots: list[int] = []
        row = 0
        for span in spans:
            end = row + len(span.tokens)
            if span.slots is not None:
                rows += range(row, end)
                slots += span.slots[row - end :]
            elif span.block is not None:
                columns = span.block[:, :, span.block_length : span.end]
                self._block_writes.append((columns.transpose(1, 2), slice(row, end)))
            row = end
        self._pool_slots = self._indices(slots)
        self._pool_rows = self._indices(rows) if self._block_writes else None

    def store(self, layer: int, kv: Tensor) -> None:
        for columns, rows in self._block_writes:
            columns[layer] = kv[rows]
        if self._pool_rows is not None:
            kv = kv[self._pool_rows]
        self._kernels.pool.layers[layer].index_copy_(0, self._pool_slots, kv)

    def attend(self, layer: int, queries: Tensor, scale: float, *, wanted: bool = False) -> Tensor:
        heads, size = self._shape.heads, self._shape.head_size
        count = queries.shape[0]
        stacked = queries.new_empty(heads, count, self._shape.group, size)
        torch.mul(queries.unflatten(1, (heads, -1)).transpose(0, 1), scale, out=stacked)
        stacked = stacked.view(heads, -1, size)
        groups = self._plan([span.wanted for span in self._spans]) if wanted else self._groups
        out = _join([self._attend_group(layer, stacked, group) for group in groups], 1)
        return out.view(heads, count, -1).transpose(0, 1).reshape(count, -1)

    def _attend_group(self, layer: int, stacked: Tensor, group: _Group) -> Tensor:
        parts = [self._attend_tile(layer, stacked, group, tile) for tile in group.tiles]
        own = _join([out for out, _ in parts], 1)
        sums = [log_sum for _, log_sum in parts if log_sum is not None]
        if group.block is None or not sums:
            return own
        log_sums = _join(sums, 1)
        queries = stacked[:, group.rows]
        keys, values = group.block[layer].chunk(2)
        for heads, rows in self._kernels.pieces(queries.shape[1], keys):
            scores = self._kernels.scores(queries[heads, rows], keys[heads])
            scores[..., group.block_length :] = -torch.inf
            link = scores[..., -1:]
            link.copy_(log_sums[heads, rows])
            torch.softmax(scores, -1, out=scores)
            # The spare column's value is zero, so it adds nothing to the product.
            part = own[heads, rows]
            torch.addcmul(torch.bmm(scores, values[heads]), part, link, out=part)
        return own

    def _attend_tile(
        self, layer: int, stacked: Tensor, group: _Group, tile: _Tile
    ) -> tuple[Tensor, Tensor | None]:
        """The result, and the log-sum-exp of the scores if a prefix is still to be merged in."""
        size = self._shape.head_size
        if tile.gather is None:
            assert group.block is not None
            kv = group.block[layer, :, : tile.keys]
        else:
            flat = self._kernels.pool.layers[layer].view(-1, size)
            kv = flat.index_select(0, tile.gather).view(-1, tile.keys, size)
        keys, values = kv.chunk(2)
        queries = stacked[:, tile.rows]
        out = queries.new_empty(queries.shape)
        merges = tile.gather is not None and group.block is not None
        log_sums = queries.new_empty(*queries.shape[:2], 1) if merges else None
        for heads, rows in self._kernels.pieces(queries.shape[1], keys):
            scores = self._kernels.scores(queries[heads, rows], keys[heads])
            scores[..., -tile.mask.shape[1] :].add_(tile.mask[rows])
            top = scores.amax(-1, keepdim=True) if merges else None
            torch.softmax(scores, -1, out=scores)
            if log_sums is not None and top is not None:
                torch.sub(top, scores.amax(-1, keepdim=True).log_(), out=log_sums[heads, rows])
            torch.bmm(scores, values[heads], out=out[heads, rows])
        return out, log_sums

    def _plan(self, counts: list[int]) -> list[_Group]:
        firsts = np.cumsum([0, *counts]).tolist()
        members = [_Queries(*at) for at in zip(self._spans, firsts, counts, strict=False) if at[2]]
        groups = []
        for _, same_prefix in groupby(members, lambda member: member.span.prefix_identity):
            neighbours = list(same_prefix)
            span = neighbours[0].span
            if span.slots is None:
                tiles = list(self._block_tiles(neighbours[0]))
            else:
                tiles = [self._pool_tile(packed) for packed in _pack(neighbours)]
            rows = slice(tiles[0].rows.start, tiles[-1].rows.stop)
            groups.append(_Group(rows, span.block, span.block_length, tiles))
        return groups

    def _block_tiles(self, member: _Queries) -> Iterator[_Tile]:
        assert member.span.block is not None
        for done in range(0, member.count, _CAUSAL_ROWS):
            count = min(_CAUSAL_ROWS, member.count - done)
            start = member.span.end - member.count + done
            keys = min(round_up(start + count, _CAUSAL_ROWS), member.span.block.shape[2])
            visible = np.arange(keys - start) <= np.arange(count)[:, None]
            yield self._tile(member.first + done, keys, visible, None)

    def _pool_tile(self, members: list[_Queries]) -> _Tile:
        slots = [slot for member in members for slot in member.span.slots or ()]
        keys = round_up(len(slots), _KEY_MULTIPLE)
        starts: list[int] = []
        ends: list[int] = []
        end = 0
        for member in members:
            start, end = end, end + len(member.span.slots or ())
            starts += [start] * member.count
            ends += range(end - member.count, end)
        # A lone sequence sees all of its earlier tokens, so only the last columns need a mask.
        columns = np.arange(ends[0] if len(members) == 1 else 0, keys)
        visible = (columns >= np.array(starts)[:, None]) & (columns <= np.array(ends)[:, None])
        padded = np.pad(slots, (0, keys - len(slots)), mode="edge")
        lanes = 2 * self._shape.heads
        gather = torch.from_numpy((padded * lanes + np.arange(lanes)[:, None]).ravel())
        return self._tile(members[0].first, keys, visible, gather.to(self._shape.device))

    def _tile(self, first: int, keys: int, visible: np.ndarray, gather: Tensor | None) -> _Tile:
        group = self._shape.group
        mask = np.where(visible, np.float32(0), np.float32("-inf")).repeat(group, 0)
        rows = slice(first * group, first * group + len(mask))
        on_device = torch.from_numpy(mask).to(self._shape.device, self._shape.dtype)
        return _Tile(rows, keys, on_device, gather)

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._shape.device)


def _pack(members: list[_Queries]) -> Iterator[list[_Queries]]:
    """Put sequences in one tile for as long as that wastes less than another tile would cost."""
    packed: list[_Queries] = []
    rows = keys = wasted = 0
    for member in members:
        length = len(member.span.slots or ())
        wasted += rows * length + member.count * keys
        if wasted > _WASTED_PAIRS:
            yield packed
            packed, rows, keys, wasted = [], 0, 0, 0
        packed.append(member)
        rows += member.count
        keys += length
    yield packed


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
