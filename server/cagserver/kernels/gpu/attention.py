"""Attention over a shared prefix and over sequences' own slots, and the merge of their pieces.

A program takes one KV head, one piece of the keys and a tile of stacked rows: a token has one of
those for each query head of the KV head. Sizes that vary from step to step are not specialised on,
so that no step waits for the compiler after the start-up check.
"""

# Triton reads a kernel's annotations itself, and is not installed where types are checked.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from cagserver.kernels.parts import Attended, Sequences

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-1e30)
"""Finite, so that a row which sees no key of a piece gets no weight from it, and no NaN."""
_PIECES_AT_ONCE = 16
_STORED_AT_ONCE = 1024
_START_COST = 2
"""What it takes a program to begin and end, in tiles of keys."""


class _Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    per_processor: int
    """How many such programs run side by side."""


# The fastest of those tried on Hopper, with heads of size 128.
_WHOLE_TILES = (
    _Tile(16, 128, 4, 3, 1),
    _Tile(64, 64, 4, 5, 1),
    _Tile(128, 128, 8, 3, 1),
    _Tile(256, 64, 8, 3, 1),
)
_REPEATED_TILE = _Tile(128, 64, 4, 2, 2)
_ANSWER_TILE, _PROMPT_TILE = _Tile(16, 64, 4, 2, 4), _Tile(64, 64, 4, 3, 2)
_SHORT_ROWS = 128


def store(pool: Tensor, slots: Tensor, kv: Tensor) -> None:
    width = kv.shape[1] * kv.shape[2] // 2
    grid = len(kv), triton.cdiv(width, _STORED_AT_ONCE)
    _store[grid](pool, slots, kv, *kv.stride()[:2], width, kv.shape[2], _STORED_AT_ONCE)


def shared(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, *, processors: int
) -> Attended:
    rows, query_heads, size = queries.shape
    length, heads, _ = keys.shape
    stacked = rows * query_heads // heads
    tile = next((tile for tile in _WHOLE_TILES if stacked <= tile.rows), _REPEATED_TILE)
    tiles = triton.cdiv(stacked, tile.rows)
    pieces = _pieces(tile, tiles * heads, length, processors)
    out, log_sums = _results(queries, pieces)
    by_head = (
        TensorDescriptor.from_tensor(part.transpose(0, 1), [1, tile.keys, size])
        for part in (keys, values)
    )
    _shared[tiles, pieces, heads](
        queries, *by_head, out, log_sums, scale, rows, length, *queries.stride()[:2],
        query_heads // heads, size, tile.rows, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out, log_sums


def own(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    sequences: Sequences,
    *,
    processors: int,
) -> Attended:
    rows, query_heads, size = queries.shape
    heads = keys.shape[1]
    tile = _ANSWER_TILE if sequences.most_rows <= _SHORT_ROWS else _PROMPT_TILE
    tiles = triton.cdiv(rows * query_heads // heads, tile.rows)
    # Short sequences' keys are shared out among the tiles. Each tile of a long one reads its keys.
    length = len(sequences.slots) // min(tiles, triton.cdiv(rows, sequences.most_rows))
    pieces = _pieces(tile, tiles * heads, length, processors)
    out, log_sums = _results(queries, pieces)
    _own[tiles, pieces, heads](
        queries, keys, values, out, log_sums, sequences.slots, sequences.firsts, sequences.ends,
        scale, rows, *queries.stride()[:2], *keys.stride()[:2],
        query_heads // heads, size, tile.rows, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out, log_sums


def merge(first: Attended, second: Attended | None) -> Tensor:
    pieces, rows, heads, size = first[0].shape
    merged = first[0].new_empty(rows, heads * size)
    _merge[(rows * heads,)](
        merged, *first, pieces, *(second or first), len(second[0]) if second else 0,
        size, _PIECES_AT_ONCE, num_warps=1,
    )  # fmt: skip
    return merged


@lru_cache(16)
def _pieces(tile: _Tile, programs: int, keys: int, processors: int) -> int:
    """Into how many the keys are best cut, given that programs run in waves."""
    steps, wave = -(-keys // tile.keys), processors * tile.per_processor

    def cost(pieces: int) -> int:
        return -(-programs * pieces // wave) * (-(-steps // pieces) + _START_COST)

    return min(range(1, max(4, wave // programs) + 1), key=cost)


def _results(queries: Tensor, pieces: int) -> Attended:
    if queries.element_size() != 2:
        raise ValueError("its attention takes only bfloat16 and float16")
    out = queries.new_empty(pieces, *queries.shape)
    return out, queries.new_empty(out.shape[:3], dtype=torch.float32)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _store(
    pool, slots, kv, row_stride, head_stride,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """An overflow in a value is moved to its key, where a mask keeps it from other sequences."""
    row, column = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = column < WIDTH
    source = kv + row * row_stride + column // SIZE * head_stride + column % SIZE
    key, value = tl.load(source, inside), tl.load(source + WIDTH // SIZE * head_stride, inside)
    finite = tl.abs(value.to(tl.float32)) < float("inf")
    target = pool + tl.load(slots + row) * 2 * WIDTH + column
    tl.store(target, tl.where(finite, key, float("nan")), inside)
    tl.store(target + WIDTH, tl.where(finite, value, 0.0), inside)


@triton.jit(do_not_specialize=["rows", "length"])
def _shared(
    queries, keys, values, outs, log_sums, scale, rows, length, row_stride, query_stride,
    GROUP: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    row, query_head = _stacked_rows(GROUP, ROWS)
    tile = _load_queries(queries + row * row_stride + query_head * query_stride, row < rows, SIZE)
    top, total, out = _nothing_seen(ROWS, SIZE)
    piece, pieces, head = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    steps = tl.cdiv(length, KEYS)
    first, end = steps * piece // pieces * KEYS, steps * (piece + 1) // pieces * KEYS
    whole = length // KEYS * KEYS
    for at in range(first, tl.minimum(end, whole), KEYS):
        key = keys.load([head, at, 0]).reshape(KEYS, SIZE)
        scores = tl.dot(tile, key.T)
        value = values.load([head, at, 0]).reshape(KEYS, SIZE)
        top, total, out = _absorb(scores, value, scale, top, total, out)
    if end > whole:
        scores = tl.dot(tile, keys.load([head, whole, 0]).reshape(KEYS, SIZE).T)
        scores = tl.where(whole + tl.arange(0, KEYS)[None, :] < length, scores, -float("inf"))
        value = values.load([head, whole, 0]).reshape(KEYS, SIZE)
        top, total, out = _absorb(scores, value, scale, top, total, out)
    _store_piece(outs, log_sums, top, total, out, row, query_head, rows, GROUP, SIZE)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["slots", "firsts", "ends"])
def _own(
    queries, keys, values, outs, log_sums, slots, firsts, ends,
    scale, rows, row_stride, query_stride, slot_stride, head_stride,
    GROUP: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A tile may hold several sequences. It reads the keys of them all, and each sees its own."""
    row, query_head = _stacked_rows(GROUP, ROWS)
    tile = _load_queries(queries + row * row_stride + query_head * query_stride, row < rows, SIZE)
    top, total, out = _nothing_seen(ROWS, SIZE)
    row_first = tl.load(firsts + tl.minimum(row, rows - 1)).to(tl.int32)
    row_end = tl.load(ends + tl.minimum(row, rows - 1)).to(tl.int32)
    tile_first, tile_end = tl.min(row_first), tl.max(row_end)
    share = tl.cdiv(tile_end - tile_first, tl.num_programs(1) * KEYS) * KEYS
    first = tile_first + tl.program_id(1) * share
    column = tl.program_id(2).to(tl.int64) * head_stride + tl.arange(0, SIZE)[None, :]
    for at in range(first, tl.minimum(first + share, tile_end), KEYS):
        place = at + tl.arange(0, KEYS)
        # Past the end it repeats the last key, as any other slot might hold a NaN.
        cell = tl.load(slots + tl.minimum(place, tile_end - 1))[:, None] * slot_stride + column
        scores = tl.dot(tile, tl.load(keys + cell).T)
        seen = (place[None, :] >= row_first[:, None]) & (place[None, :] < row_end[:, None])
        scores = tl.where(seen, scores, -float("inf"))
        top, total, out = _absorb(scores, tl.load(values + cell), scale, top, total, out)
    _store_piece(outs, log_sums, top, total, out, row, query_head, rows, GROUP, SIZE)


@triton.jit
def _stacked_rows(GROUP: tl.constexpr, ROWS: tl.constexpr):
    stacked = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    return stacked // GROUP, tl.program_id(2) * GROUP + stacked % GROUP


@triton.jit
def _load_queries(starts, inside, SIZE: tl.constexpr):
    return tl.load(starts[:, None] + tl.arange(0, SIZE)[None, :], inside[:, None], 0.0)


@triton.jit
def _nothing_seen(ROWS: tl.constexpr, SIZE: tl.constexpr):
    """Each row's largest score in base 2, its sum of weights, and its weighted sum of values."""
    top = tl.full([ROWS], _LOWEST, tl.float32)
    return top, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, SIZE], tl.float32)


@triton.jit
def _absorb(scores, value, scale, top, total, out):
    scale *= _LOG2_E
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights, kept = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
    total = total * kept + tl.sum(weights, 1)
    return new_top, total, tl.dot(weights.to(value.dtype), value, out * kept[:, None])


@triton.jit
def _store_piece(
    outs, log_sums, top, total, out, row, query_head, rows, GROUP: tl.constexpr, SIZE: tl.constexpr
):
    at = (tl.program_id(1) * rows + row) * tl.num_programs(2) * GROUP + query_head
    total = tl.where(total == 0, 1.0, total)
    tl.store(log_sums + at, (top + tl.log2(total)) / _LOG2_E, row < rows)
    cell = at[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(outs + cell, out / total[:, None], (row < rows)[:, None])


@triton.jit(do_not_specialize=["pieces", "more_pieces"])
def _merge(
    merged, outs, log_sums, pieces, more_outs, more_log_sums, more_pieces,
    SIZE: tl.constexpr, PIECES: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one row."""
    top, total, out = tl.full([], _LOWEST, tl.float32), 0.0, tl.zeros([SIZE], tl.float32)
    column = tl.arange(0, SIZE)
    for first in range(0, pieces + more_pieces, PIECES):
        piece = first + tl.arange(0, PIECES)
        early, inside = piece < pieces, piece < pieces + more_pieces
        at = tl.where(early, piece, piece - pieces) * tl.num_programs(0) + tl.program_id(0)
        log_sum = tl.load(tl.where(early, log_sums + at, more_log_sums + at), inside, _LOWEST)
        start = tl.where(early, outs + at * SIZE, more_outs + at * SIZE)
        part = tl.load(start[:, None] + column[None, :], inside[:, None], 0.0)
        new_top = tl.maximum(top, tl.max(log_sum))
        weights, kept = tl.exp(log_sum - new_top), tl.exp(top - new_top)
        top, total = new_top, total * kept + tl.sum(weights)
        out = out * kept + tl.sum(part * weights[:, None], 0)
    tl.store(merged + tl.program_id(0) * SIZE + column, out / total)
