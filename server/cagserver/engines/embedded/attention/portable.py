"""Shared-prefix attention from plain matrix products, for any device.

The queries of all sequences on one prefix are stacked, so its keys and values are read once.
Each row's tile is attended to first, and merged in by the prefix's own softmax: the log-sum-exp of
the tile's scores is put in the block's spare last column, whose probability is then exactly the
weight of the tile's result.

Where the prefix has a packed copy, that is used instead, and the two results are merged by their
sums of weights.

Every buffer and view is made once for the step. A layer only runs the operations.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cagserver.engines.embedded.attention.packed import PackedMerge, PackedPrefix, PackedPrefixes
from cagserver.engines.embedded.attention.tiles import Group, Tile, arrange
from cagserver.engines.embedded.kv import KvShape, SlotPool, keys_and_values
from cagserver.engines.embedded.step import Span, StepAttention

_CPU_SCORES = 3 << 20
"""The scores held at once on a CPU, where they should stay in its cache."""
_DEVICE_SCORES = 1 << 27
_FUSED_PAIRS = 8192
"""Up to this many pairs of a row and a key, a CPU's one fused call beats separate products."""


class PortableAttention:
    def __init__(self, shape: KvShape, pool: SlotPool) -> None:
        self.shape = shape
        self.pool = pool
        self.packed = PackedPrefixes(shape, pool.size)
        self.scratch = shape.zeros(_CPU_SCORES if shape.device.type == "cpu" else _DEVICE_SCORES)

    def plan(self, spans: Sequence[Span]) -> StepAttention:
        """Spans on the same prefix should be neighbours, or it is read more than once."""
        return _PlannedStep(self, spans)


class _PlannedStep:
    def __init__(self, memory: PortableAttention, spans: Sequence[Span]) -> None:
        self._memory = memory
        self._spans = spans
        self._passes: dict[tuple[bool, torch.dtype], _Pass] = {}
        self._block_writes: list[tuple[Tensor, slice, slice]] = []
        heads = memory.shape.heads
        rows: list[int] = []
        slots: list[int] = []
        first = 0
        for span in spans:
            end = first + len(span.tokens)
            if span.slots is not None:
                rows += range(first, end)
                slots += span.slots[first - end :]
            elif span.block is not None:
                for lane, part in zip((0, heads), keys_and_values(span.block), strict=True):
                    columns = part[:, :, span.block_length : span.end].transpose(1, 2)
                    self._block_writes.append(
                        (columns, slice(first, end), slice(lane, lane + heads))
                    )
            first = end
        indices = partial(torch.tensor, dtype=torch.int64, device=memory.shape.device)
        self._slots = indices(slots)
        self._slot_rows = indices(rows) if self._block_writes else None

    def store(self, layer: int, kv: Tensor) -> None:
        for columns, rows, heads in self._block_writes:
            columns[layer] = kv[rows, heads]
        if self._slot_rows is not None:
            kv = kv[self._slot_rows]
        self._memory.pool.layers[layer].index_copy_(0, self._slots, kv)

    def attend(self, layer: int, queries: Tensor, scale: float, *, wanted: bool = False) -> Tensor:
        shape = self._memory.shape
        dtype = torch.float32 if layer in shape.sharp_layers else shape.dtype
        if (planned := self._passes.get((wanted, dtype))) is None:
            counts = [span.wanted if wanted else len(span.tokens) for span in self._spans]
            planned = self._passes[wanted, dtype] = _Pass(self._memory, self._spans, counts, dtype)
        return _as(planned(layer, _as(queries, dtype), scale), shape.dtype)


@dataclass(frozen=True, slots=True)
class _Product:
    """Views for some rows of one head, or for all rows of all heads with those as a batch."""

    rows: slice
    queries: Tensor
    keys: Sequence[Tensor]
    """By layer, transposed."""
    values: Sequence[Tensor]
    scores: Tensor
    out: Tensor
    log_sums: Tensor


class _Buffers:
    """Stacked, a token has one row for each query head of a KV head: [heads, stacked rows, ...]."""

    def __init__(self, shape: KvShape, tokens: int, scratch: Tensor) -> None:
        self._shape, self.scratch = shape, scratch
        by_head = (shape.heads, tokens, shape.group, shape.head_size)
        queries, out = scratch.new_empty(by_head), scratch.new_empty(by_head)
        self.queries_by_token, self.out_by_token = queries.transpose(0, 1), out.transpose(0, 1)
        self.queries, self.out = queries.flatten(1, 2), out.flatten(1, 2)
        self.log_sums = scratch.new_empty(shape.heads, tokens * shape.group, 1)

    def of(self, tokens: range) -> tuple[Tensor, Tensor, Tensor]:
        stacked = slice(tokens.start * self._shape.group, tokens.stop * self._shape.group)
        return self.queries[:, stacked], self.out[:, stacked], self.log_sums[:, stacked]

    def products(self, tokens: range, keys: Tensor, values: Tensor) -> Iterator[_Product]:
        """Pieces whose scores fit the scratch space. `keys`: [layers or 1, heads, keys, size]."""
        scratch, group = self.scratch, self._shape.group
        layers, heads, width, _ = keys.shape
        stacked = slice(tokens.start * group, tokens.stop * group)
        count = len(tokens) * group
        # A product over several heads would first copy keys that are not contiguous.
        whole = heads * count * width <= len(scratch) and keys[0].is_contiguous()
        height = count if whole else -(-count // -(-count // (len(scratch) // width)))
        repeats = self._shape.layers // layers
        for head in [slice(None)] if whole else range(heads):
            by_layer = keys[:, head].mT.unbind() * repeats, values[:, head].unbind() * repeats
            for first in range(0, count, height):
                rows = slice(first, first + height)
                queries, out, log_sums = (
                    buffer[head, stacked][..., rows, :]
                    for buffer in (self.queries, self.out, self.log_sums)
                )
                scores = scratch[: log_sums.numel() * width].view(*queries.shape[:-1], width)
                yield _Product(rows, queries, *by_layer, scores, out, log_sums)


class _Pass:
    """Attention for some rows."""

    def __init__(
        self,
        memory: PortableAttention,
        spans: Sequence[Span],
        counts: list[int],
        dtype: torch.dtype,
    ) -> None:
        shape = self._shape = memory.shape
        self._pool = memory.pool
        self._count = sum(counts)
        self._buffers = _Buffers(shape, self._count, memory.scratch.view(dtype))
        groups = list(arrange(spans, counts))
        sizes = [tile.keys for group in groups for tile in group.tiles if tile.slots is not None]
        self._gathered = memory.scratch.new_empty(
            2 * shape.heads * max(sizes, default=0), shape.head_size
        )
        self._operations: list[Callable[[int], None]] = []
        for group in groups:
            for tile in group.tiles:
                self._add_tile(group, tile)
            if group.block is not None and group.prefix_length:
                packed = memory.packed.of(group.block) if dtype is shape.dtype else None
                self._operations.append(_PrefixMerge(self._buffers, group, packed))

    def __call__(self, layer: int, queries: Tensor, scale: float) -> Tensor:
        by_token = self._buffers.queries_by_token
        torch.mul(queries.view(by_token.shape), scale, out=by_token)
        for operation in self._operations:
            operation(layer)
        return self._buffers.out_by_token.reshape(self._count, -1)

    def _add_tile(self, group: Group, tile: Tile) -> None:
        shape = self._shape
        if tile.slots is None:
            assert group.block is not None
            keys, values = (part[:, :, : tile.keys] for part in keys_and_values(group.block))
        else:
            lanes = 2 * shape.heads
            indices = torch.from_numpy((tile.slots * lanes + np.arange(lanes)[:, None]).ravel())
            gathered = self._gathered[: len(indices)]
            gather = partial(_gather, self._pool, indices.to(shape.device), gathered)
            self._operations.append(gather)
            keys, values = gathered.view(2, 1, shape.heads, tile.keys, shape.head_size)
        added = np.where(tile.visible, np.float32(0), np.float32("-inf")).repeat(shape.group, 0)
        mask = torch.from_numpy(added).to(self._buffers.scratch)
        fusible = keys.is_cpu and tile.slots is not None and mask.dtype is keys.dtype
        if fusible and len(mask) * tile.keys <= _FUSED_PAIRS:
            mask = functional.pad(mask, (tile.keys - mask.shape[1], 0))
            queries, out, log_sums = (part[None] for part in self._buffers.of(tile.rows))
            parts = queries, keys, values, mask, out, log_sums[..., 0]
            self._operations.append(partial(_attend_at_once, *parts))
            return
        merges = group.prefix_length > 0
        for product in self._buffers.products(tile.rows, keys, values):
            masked = product.scores[..., -mask.shape[1] :]
            attend = partial(_attend_to_tile, product, masked, mask[product.rows], merges)
            self._operations.append(attend)


class _PrefixMerge:
    def __init__(self, buffers: _Buffers, group: Group, packed: PackedPrefix | None) -> None:
        self._buffers, self._group = buffers, group
        self._packed = packed and PackedMerge(packed, group.prefix_length, *buffers.of(group.rows))

    def __call__(self, layer: int) -> None:
        if not (self._packed and self._packed(layer)):
            for product, unused, link in self._plain:
                _merge_in_prefix(product, unused, link, layer)

    @cached_property
    def _plain(self) -> list[tuple[_Product, Tensor, Tensor]]:
        group = self._group
        assert group.block is not None
        return [
            (product, product.scores[..., group.prefix_length :], product.scores[..., -1:])
            for product in self._buffers.products(group.rows, *keys_and_values(group.block))
        ]


def _attend_at_once(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    out: Tensor,
    log_sums: Tensor,
    layer: int,
) -> None:
    result, sums = torch._scaled_dot_product_flash_attention_for_cpu(
        queries, keys, values, attn_mask=mask, scale=1.0
    )
    out.copy_(result)
    log_sums.copy_(sums)


def _gather(pool: SlotPool, indices: Tensor, out: Tensor, layer: int) -> None:
    torch.index_select(pool.layers[layer].flatten(0, 1), 0, indices, out=out)


def _attend_to_tile(
    product: _Product, masked: Tensor, mask: Tensor, merges: bool, layer: int
) -> None:
    scores = product.scores
    _multiply(product.queries, product.keys[layer], scores)
    masked.add_(mask)
    if merges:
        torch.amax(scores, -1, keepdim=True, out=product.log_sums)
    torch.softmax(scores, -1, out=scores)
    if merges:
        product.log_sums.sub_(scores.amax(-1, keepdim=True).log_())
    _multiply(scores, product.values[layer], product.out)


def _merge_in_prefix(product: _Product, unused: Tensor, link: Tensor, layer: int) -> None:
    scores = product.scores
    _multiply(product.queries, product.keys[layer], scores)
    unused.fill_(-torch.inf)
    link.copy_(product.log_sums)
    torch.softmax(scores, -1, out=scores)
    # The spare column's value is zero, so it adds nothing to this product.
    from_prefix = _multiply(scores, product.values[layer], None)
    torch.addcmul(from_prefix, product.out, link, out=product.out)


def _multiply(left: Tensor, right: Tensor, out: Tensor | None) -> Tensor:
    return (torch.bmm if left.ndim == 3 else torch.mm)(left, _as(right, left.dtype), out=out)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cheaper than `to` where there is nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
