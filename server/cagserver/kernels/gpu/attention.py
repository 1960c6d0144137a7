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
_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-1e30)
"""Finite, so that a row which sees no key of a piece gets no weight from it, and no NaN."""
_PIECES_AT_ONCE = 16
_LEAST_COPIED_KEYS = 64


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
        size, _PIECES_AT_ONCE, num_warps=1,
    )  # fmt: skip


def _run(
    gpu: Gpu, queries: Tensor, reading: Pass, scale: float, *, shared: bool
) -> tuple[Tensor, Tensor]:
    """Each piece's results, [pieces, rows, query heads, size], and their log-sum-exp."""
    (kv, runs), (rows, query_heads, size) = reading, queries.shape
    heads, page = kv.keys.shape[1], kv.page_size
    grid = grid_for(gpu, runs, (heads, query_heads // heads, size), shared=shared)
    out = queries.new_empty(grid.pieces, rows, query_heads, size)
    log_sums = queries.new_empty(out.shape[:3], dtype=torch.float32)
    # These cards have a copy engine, which fetches a tile that lies within one page.
    copied = shared and gpu.is_large and page % _LEAST_COPIED_KEYS == 0
    keys, sources = grid.tile.keys, list[Any](kv[:2])
    if copied:
        keys = keys if page % keys == 0 else _LEAST_COPIED_KEYS
        sources = [TensorDescriptor.from_tensor(part, [1, 1, keys, size]) for part in sources]
    scales = kv.scales or (None, None)
    fp8 = "" if not kv.scales else "native" if gpu.capability >= (8, 9) else "bits"
    _attend[grid.tiles, grid.pieces, heads](
        queries, *sources, *scales, runs.table, runs.entries, out, log_sums,
        scale, rows, grid.tokens, *queries.stride()[:2], *kv.keys.stride()[:3],
        kv.scales[0].stride(0) if kv.scales else 0,
        query_heads // heads, size, page, grid.tile.rows, keys, copied, fp8,
        num_warps=grid.tile.warps, num_stages=grid.tile.stages,
    )  # fmt: skip
    return out, log_sums


@triton.jit(
    do_not_specialize=["rows", "tokens"], do_not_specialize_on_alignment=["table", "entries"]
)
def _attend(
    queries, keys, values, key_scales, value_scales, table, entries, outs, log_sums,
    scale, rows, tokens, row_stride, query_stride, page_stride, head_stride, key_stride,
    scale_stride, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COPIED: tl.constexpr, FP8: tl.constexpr,
):  # fmt: skip
    """Each run is computed for the whole tile, and stored for its own rows alone."""
    piece, pieces, head = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    at = tl.program_id(0) * tokens
    last = tl.minimum(at + tokens, rows)
    entry = at + tl.arange(0, ROWS) // GROUP
    row = _field(entries, tl.minimum(entry, last - 1), _ROW)
    row_end = _field(entries, tl.minimum(entry, last - 1), _END)
    query_head, column = head * GROUP + tl.arange(0, ROWS) % GROUP, tl.arange(0, SIZE)[None, :]
    tile = tl.load(queries + (row * row_stride + query_head * query_stride)[:, None] + column)
    scale, value_scale = scale * _LOG2_E, 1.0
    if FP8 != "":
        scale *= tl.load(key_scales + head * scale_stride)
        value_scale = tl.load(value_scales + head * scale_stride)
    while at < last:
        stop = tl.minimum(tl.maximum(_field(entries, at, _STOP), at + 1), last)
        pages = table + _field(entries, at, _OFFSET)
        first, end = _field(entries, at, _FIRST), _field(entries, stop - 1, _END)
        steps = tl.cdiv(tl.maximum(end - first, 0), KEYS)
        end = tl.minimum(first + steps * (piece + 1) // pieces * KEYS, end)
        first += steps * piece // pieces * KEYS
        # Up to here, every row of the run sees every key.
        seen_by_all = tl.minimum(_field(entries, at, _END), end)
        unmasked = first + tl.maximum(seen_by_all - first, 0) // KEYS * KEYS

        # Each row's largest score in base 2, its sum of weights, and its weighted sum of values.
        top, total = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
        out = tl.zeros([ROWS, SIZE], tl.float32)
        for place in range(first, unmasked, KEYS):
            key, value = _load(
                keys, values, pages, place, end, page_stride, head_stride, key_stride,
                SIZE, PAGE, KEYS, COPIED,
            )  # fmt: skip
            scores = tl.dot(tile, _widen(key, tile.dtype, FP8).T)
            value = _widen(value, tile.dtype, FP8)
            top, total, out = _absorb(scores, value, scale, top, total, out)
        for place in tl.range(unmasked, end, KEYS, num_stages=1):
            key, value = _load(
                keys, values, pages, place, end, page_stride, head_stride, key_stride,
                SIZE, PAGE, KEYS, COPIED,
            )  # fmt: skip
            scores = tl.dot(tile, _widen(key, tile.dtype, FP8).T)
            seen = place + tl.arange(0, KEYS)[None, :] < row_end[:, None]
            scores, value = tl.where(seen, scores, -float("inf")), _widen(value, tile.dtype, FP8)
            top, total, out = _absorb(scores, value, scale, top, total, out)

        ours, empty = (entry >= at) & (entry < stop), total == 0
        cell = (piece * rows + row) * tl.num_programs(2) * GROUP + query_head
        total = tl.where(empty, 1.0, total)
        tl.store(log_sums + cell, top + tl.log2(total), ours)
        out *= (value_scale / total)[:, None]
        tl.store(outs + cell[:, None] * SIZE + column, out, (ours & ~empty)[:, None])
        at = stop


@triton.jit
def _field(entries, at, FIELD: tl.constexpr):
    return tl.load(entries + at * _FIELDS + FIELD).to(tl.int32)


@triton.jit
def _load(
    keys, values, pages, place, end, page_stride, head_stride, key_stride,
    SIZE: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr, COPIED: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(2)
    if COPIED:
        page = tl.load(pages + place // PAGE).to(tl.int32)
        key = keys.load([page, head, place % PAGE, 0]).reshape(KEYS, SIZE)
        value = values.load([page, head, place % PAGE, 0]).reshape(KEYS, SIZE)
    else:
        # Past the end it repeats the last key, as any other place might hold a NaN.
        places = tl.minimum(place + tl.arange(0, KEYS), end - 1)
        start = tl.load(pages + places // PAGE).to(tl.int64) * page_stride
        start += head.to(tl.int64) * head_stride + (places % PAGE).to(tl.int64) * key_stride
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
    column = tl.arange(0, SIZE)
    for first in range(0, pieces + more_pieces, PIECES):
        piece = first + tl.arange(0, PIECES)
        early, inside = piece < pieces, piece < pieces + more_pieces
        at = tl.where(early, piece, piece - pieces) * tl.num_programs(0) + tl.program_id(0)
        log_sum = tl.load(tl.where(early, log_sums + at, more_log_sums + at), inside, _LOWEST)
        start = tl.where(early, outs + at * SIZE, more_outs + at * SIZE)
        part = tl.load(start[:, None] + column[None, :], (log_sum != _LOWEST)[:, None], 0.0)
        new_top = tl.maximum(top, tl.max(log_sum))
        weights, kept = tl.exp2(log_sum - new_top), tl.exp2(top - new_top)
        top, total = new_top, total * kept + tl.sum(weights)
        out = out * kept + tl.sum(part * weights[:, None], 0)
    tl.store(merged + tl.program_id(0) * SIZE + column, out / total)
