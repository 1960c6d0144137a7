"""Attention in Triton: one kernel for both passes, and the merge of their pieces.

A program takes one KV head, a tile of entries, and one piece of the keys of each run in that tile.
Sizes that vary from step to step are not specialised on, so that no step waits for the compiler
after the start-up check.
"""

# Triton reads a kernel's annotations itself, and is not installed where types are checked.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from cagserver.kernels import plan
from cagserver.kernels.gpu.tiles import Gpu, grid_for
from cagserver.kernels.plan import Pass

_ROW, _OFFSET, _FIRST, _END, _STOP, _FIELDS = map(
    tl.constexpr, (plan.ROW, plan.OFFSET, plan.FIRST, plan.END, plan.STOP, plan.FIELDS)
)
_ENDLESS_PAGE = tl.constexpr(plan.ENDLESS_PAGE)
_HALVED_ABOVE = tl.constexpr(128)
_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-1e30)
"""Finite, so that a row which sees no key of a piece gets no weight from it, and no NaN."""
_PIECES_AT_ONCE = 16


def why_not(gpu: Gpu, dtype: torch.dtype, head_size: int) -> str | None:
    if gpu.capability < (8, 0):
        return "the card is older than Ampere"
    if dtype not in (torch.bfloat16, torch.float16):
        return "the kernels take only bfloat16 and float16"
    if head_size not in (16, 32, 64, 128, 256):
        return f"the kernels take no heads of size {head_size}"
    return None


def attend(
    gpu: Gpu, queries: Tensor, own: Pass, shared: Pass | None, scale: float, out: Tensor
) -> None:
    rows, heads, size = queries.shape
    first = _run(gpu, queries, own, scale, shared=False)
    second = _run(gpu, queries, shared, scale, shared=True) if shared else first
    _merge[(rows * heads,)](
        out, *first, first[0].shape[0], *second, second[0].shape[0] if shared else 0,
        size, _PIECES_AT_ONCE, num_warps=1, enable_fp_fusion=True,
    )  # fmt: skip


def _run(
    gpu: Gpu, queries: Tensor, reading: Pass, scale: float, *, shared: bool
) -> tuple[Tensor, Tensor]:
    """Each piece's results, [pieces, rows, query heads, size], and their log-sum-exp."""
    (kv, runs), (rows, query_heads, size) = reading, queries.shape
    heads, page = kv.keys.shape[1], kv.page_size
    grid = grid_for(gpu, runs, kv, query_heads // heads, shared=shared)
    out = queries.new_empty(grid.pieces, rows, query_heads, size)
    log_sums = queries.new_empty(out.shape[:3], dtype=torch.float32)
    tile = grid.tile
    sources: list[Any] = [_tiled(part, tile.keys) if grid.copied else part for part in kv[:2]]
    scales = kv.scales or (None, None)
    fp8 = "" if not kv.scales else "native" if gpu.capability >= (8, 9) else "bits"
    _attend[grid.tiles, grid.pieces, heads](
        queries, *sources, *scales, runs.table, runs.entries, out, log_sums,
        scale, rows, grid.tokens, *queries.stride()[:2], *_strides(kv.keys),
        kv.scales[0].stride(0) if kv.scales else 0,
        query_heads // heads, size, page, tile.rows, tile.keys, grid.copied, fp8,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True,
    )  # fmt: skip
    return out, log_sums


def _strides(part: Tensor) -> list[int]:
    """Of pages, heads and keys. torch gives a dimension of one any stride, aligned or not."""
    pairs = zip(part.shape[:3], part.stride(), strict=False)
    return [stride if count > 1 else part.shape[3] for count, stride in pairs]


def _tiled(part: Tensor, keys: int) -> TensorDescriptor:
    return TensorDescriptor(part, part.shape, [*_strides(part), 1], [1, 1, keys, part.shape[3]])


@triton.jit(
    do_not_specialize=["rows", "tokens", "scale_stride"],
    do_not_specialize_on_alignment=["key_scales", "value_scales", "table", "entries"],
)
def _attend(
    queries, keys, values, key_scales, value_scales, table, entries, outs, log_sums,
    scale, rows, tokens, row_stride, query_stride,
    page_stride: tl.int64, head_stride: tl.int64, key_stride: tl.int64, scale_stride,
    GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COPIED: tl.constexpr, FP8: tl.constexpr,
):  # fmt: skip
    """The cache's strides are always wide, or a large cache would compile another kernel."""
    head, at = tl.program_id(2), tl.program_id(0) * tokens
    last = tl.minimum(at + tokens, rows)
    scale, value_scale = scale * _LOG2_E, 1.0
    if FP8 != "":
        scale *= tl.load(key_scales + head * scale_stride)
        value_scale = tl.load(value_scales + head * scale_stride)
    if not COPIED:
        keys, values = keys + head * head_stride, values + head * head_stride
    while tl.condition(at < last, disable_licm=True):
        stop = tl.minimum(tl.maximum(_field(entries, at, _STOP), at + 1), last)
        # The tallest tile is bound by its products, so several tenants must not each pay for all.
        if ROWS > _HALVED_ABOVE and (stop - at) * GROUP <= ROWS // 2:
            _attend_to_run(
                queries, keys, values, table, entries, outs, log_sums, scale, value_scale,
                rows, at, stop, row_stride, query_stride, page_stride, key_stride,
                GROUP, SIZE, PAGE, ROWS // 2, KEYS, COPIED, FP8,
            )  # fmt: skip
        else:
            _attend_to_run(
                queries, keys, values, table, entries, outs, log_sums, scale, value_scale,
                rows, at, stop, row_stride, query_stride, page_stride, key_stride,
                GROUP, SIZE, PAGE, ROWS, KEYS, COPIED, FP8,
            )  # fmt: skip
        at = stop


@triton.jit
def _attend_to_run(
    queries, keys, values, table, entries, outs, log_sums, scale, value_scale,
    rows, at, stop, row_stride, query_stride, page_stride, key_stride,
    GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COPIED: tl.constexpr, FP8: tl.constexpr,
):  # fmt: skip
    """This program's piece of the keys, for the entries from `at` to `stop`."""
    piece, pieces = tl.program_id(1), tl.num_programs(1)
    pages = table + _field(entries, at, _OFFSET)
    first, end = _field(entries, at, _FIRST), _field(entries, stop - 1, _END)
    steps = tl.cdiv(tl.maximum(end - first, 0), KEYS)
    end = tl.minimum(first + steps * (piece + 1) // pieces * KEYS, end)
    first += steps * piece // pieces * KEYS
    # Up to here, every row of the run sees every key.
    seen_by_all = tl.minimum(_field(entries, at, _END), end)
    unmasked = first + tl.maximum(seen_by_all - first, 0) // KEYS * KEYS

    stacked, column = tl.arange(0, ROWS), tl.arange(0, SIZE)[None, :]
    row = _of_each_row(entries, at, stop, _ROW, GROUP, ROWS)
    query_head = tl.program_id(2) * GROUP + stacked % GROUP
    starts = queries + row * row_stride + query_head * query_stride
    height = (stop - at) * GROUP
    tile = tl.load(starts[:, None] + column, stacked[:, None] < height * (first < end), 0.0)

    # Each row's largest score in base 2, its sum of weights, and its weighted sum of values.
    top, total = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, SIZE], tl.float32)
    page = _pages(pages, first, end, PAGE, KEYS, COPIED)
    for place in range(first, unmasked, KEYS):
        key, value = _load(
            keys, values, page, place, end, page_stride, key_stride, SIZE, PAGE, KEYS, COPIED
        )
        # Read a turn ahead. Within the turn, Triton would spend half the pipeline's stages on it.
        page = _pages(pages, place + KEYS, end, PAGE, KEYS, COPIED)
        scores = tl.dot(tile, _widen(key, tile.dtype, FP8).T)
        top, total, out = _absorb(scores, _widen(value, tile.dtype, FP8), scale, top, total, out)
    # Whole pages that the copy engine fetches are whole tiles.
    if not COPIED or PAGE == _ENDLESS_PAGE:
        for place in tl.range(unmasked, end, KEYS, num_stages=1):
            key, value = _load(
                keys, values, _pages(pages, place, end, PAGE, KEYS, COPIED), place, end,
                page_stride, key_stride, SIZE, PAGE, KEYS, COPIED,
            )  # fmt: skip
            scores = tl.dot(tile, _widen(key, tile.dtype, FP8).T)
            row_end = end if COPIED else _of_each_row(entries, at, stop, _END, GROUP, ROWS)[:, None]
            seen = place + tl.arange(0, KEYS)[None, :] < row_end
            scores, value = tl.where(seen, scores, -float("inf")), _widen(value, tile.dtype, FP8)
            top, total, out = _absorb(scores, value, scale, top, total, out)

    # Read again, as the loops have no register to spare.
    row = _of_each_row(entries, at, stop, _ROW, GROUP, ROWS)
    ours, empty = stacked < height, total == 0
    cell = (piece * rows + row) * tl.num_programs(2) * GROUP + query_head
    total = tl.where(empty, 1.0, total)
    tl.store(log_sums + cell, top + tl.log2(total), ours)
    out *= (value_scale / total)[:, None]
    tl.store(outs + cell[:, None] * SIZE + column, out, (ours & ~empty)[:, None])


@triton.jit
def _field(entries, at, FIELD: tl.constexpr):
    return tl.load(entries + at * _FIELDS + FIELD).to(tl.int32)


@triton.jit
def _of_each_row(entries, at, stop, FIELD: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr):
    entry = tl.minimum(at + tl.arange(0, ROWS) // GROUP, stop - 1)
    return tl.load(entries + entry * _FIELDS + FIELD, volatile=True)


@triton.jit
def _last(end):
    return tl.maximum(end - 1, 0)


@triton.jit
def _places(place, end, KEYS: tl.constexpr):
    """Past the end it repeats the last key, as any other place might hold a NaN."""
    return tl.minimum(place + tl.arange(0, KEYS), _last(end)).to(tl.uint32)


@triton.jit
def _pages(pages, place, end, PAGE: tl.constexpr, KEYS: tl.constexpr, COPIED: tl.constexpr):
    """Where the tile of keys at `place` lies: one page, or one for each key."""
    if PAGE == _ENDLESS_PAGE:
        page = 0
    elif COPIED:
        page = tl.load(pages + tl.minimum(place, _last(end)) // PAGE).to(tl.int32)
    else:
        page = tl.load(pages + _places(place, end, KEYS) // PAGE).to(tl.int32)
    return page


@triton.jit
def _load(
    keys, values, page, place, end, page_stride, key_stride,
    SIZE: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr, COPIED: tl.constexpr,
):  # fmt: skip
    if COPIED:
        key = keys.load([page, tl.program_id(2), place % PAGE, 0]).reshape(KEYS, SIZE)
        value = values.load([page, tl.program_id(2), place % PAGE, 0]).reshape(KEYS, SIZE)
    else:
        start = page * page_stride + _places(place, end, KEYS) % PAGE * key_stride
        cells = start[:, None] + tl.arange(0, SIZE)[None, :]
        key, value = tl.load(keys + cells), tl.load(values + cells)
    return key, value


@triton.jit
def _widen(stored, dtype: tl.constexpr, FP8: tl.constexpr):
    if FP8 == "native":
        stored = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif FP8 == "bits":
        # Ampere has no such type. In a float16's places, its bits give the number over 256.
        bits = stored.to(tl.uint16)
        bits = (bits & 0x80) << 8 | (bits & 0x7F) << 7
        stored = bits.to(tl.float16, bitcast=True) * 256
    return stored.to(dtype)


@triton.jit
def _absorb(scores, value, scale, top, total, out):
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights, kept = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
    total = total * kept + tl.sum(weights, 1)
    return new_top, total, tl.dot(weights.to(value.dtype), value, out * kept[:, None])


@triton.jit(do_not_specialize=["pieces", "more_pieces"])
def _merge(
    merged, outs, log_sums, pieces, more_outs, more_log_sums, more_pieces,
    SIZE: tl.constexpr, PIECES: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one row. A piece in which it saw no key holds no result."""
    top, total, out = tl.full([], _LOWEST, tl.float32), 0.0, tl.zeros([SIZE], tl.float32)
    cell, column = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    for first in range(0, pieces + more_pieces, PIECES):
        piece = first + tl.arange(0, PIECES)
        early, inside = piece < pieces, piece < pieces + more_pieces
        at = tl.where(early, piece, piece - pieces).to(tl.int64) * tl.num_programs(0) + cell
        log_sum = tl.load(tl.where(early, log_sums + at, more_log_sums + at), inside, _LOWEST)
        start = tl.where(early, outs + at * SIZE, more_outs + at * SIZE)
        part = tl.load(start[:, None] + column[None, :], (log_sum != _LOWEST)[:, None], 0.0)
        new_top = tl.maximum(top, tl.max(log_sum))
        weights, kept = tl.exp2(log_sum - new_top), tl.exp2(top - new_top)
        top, total = new_top, total * kept + tl.sum(weights)
        out = out * kept + tl.sum(part * weights[:, None], 0)
    tl.store(merged + cell * SIZE + column, out / total)
