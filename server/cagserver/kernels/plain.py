"""The plain twin of the attention kernels, in float32. It also serves where none of them runs."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from cagserver.kernels.plan import END, FIRST, OFFSET, ROW, STOP, PagedKv, Pass, Runs

_TILE_ROWS = 128
_TILE_KEYS = 8192
_LOWEST = -1e30
"""Finite, so that a row which sees no key of a tile gets no weight from it, and no NaN."""


class _Tiles(NamedTuple):
    """Tiles of about one size, each a few rows of one run and some of its keys."""

    rows: Tensor
    """[tiles, rows]"""
    where: tuple[Tensor | slice, slice, Tensor | slice]
    """Picks their keys from `PagedKv`."""
    hidden: Tensor | None
    """[tiles, 1, rows, 1, keys]"""


_tiles_of: WeakKeyDictionary[Runs, list[_Tiles]] = WeakKeyDictionary()
"""All layers of a step have the same."""


def attend(queries: Tensor, own: Pass, shared: Pass | None, scale: float, out: Tensor) -> None:
    # [rows, KV heads, query heads of each, size]
    scaled = queries.float().mul(scale).unflatten(1, (own.kv.keys.shape[1], -1))
    merged, log_sums = torch.zeros_like(scaled), torch.full_like(scaled[..., :1], _LOWEST)
    for kv, runs in filter(None, (own, shared)):
        if runs not in _tiles_of:
            _tiles_of[runs] = list(_cut_up(runs, kv))
        for tiles in _tiles_of[runs]:
            part, log_sum = _attend_to(scaled[tiles.rows], kv, tiles)
            earlier = log_sums[tiles.rows]
            merged[tiles.rows] = merged[tiles.rows].lerp_(part, (log_sum - earlier).sigmoid_())
            log_sums[tiles.rows] = earlier.logaddexp(log_sum)
    out.copy_(merged.flatten(1, 2))


def _attend_to(queries: Tensor, kv: PagedKv, tiles: _Tiles) -> tuple[Tensor, Tensor]:
    """Results and their log-sum-exp, in the queries' layout: [tiles, rows, heads, group, ...]."""
    keys, values = kv.keys[tiles.where], kv.values[tiles.where]
    if isinstance(tiles.where[0], Tensor):
        keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    if kv.scales:
        keys = keys.view(torch.float8_e4m3fn).float() * kv.scales[0][:, None, None]
        values = values.view(torch.float8_e4m3fn).float() * kv.scales[1][:, None, None]
    by_head = queries.transpose(1, 2)
    scores = (by_head.flatten(2, 3) @ keys.float().mT).view(*by_head.shape[:-1], -1)
    if tiles.hidden is not None:
        scores.masked_fill_(tiles.hidden, _LOWEST)
    weights = scores.softmax(-1)
    log_sums = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log_()
    out = (weights.flatten(2, 3) @ values.float()).view(by_head.shape)
    return out.transpose(1, 2), log_sums.transpose(1, 2)


def _cut_up(runs: Runs, kv: PagedKv) -> Iterator[_Tiles]:
    """Short runs are batched, since an operation takes longer to start than they to compute."""
    entries, device = runs.entries.tolist(), runs.entries.device
    alike: defaultdict[tuple[int, ...], list[tuple[int, int, int]]] = defaultdict(list)
    at = 0
    while at < len(entries):
        stop = min(entries[at][STOP], at + _TILE_ROWS)
        end = entries[stop - 1][END]
        for number, first in enumerate(range(entries[at][FIRST], end, _TILE_KEYS)):
            count = min(_TILE_KEYS, end - first)
            alike[stop - at, number, count.bit_length()].append((at, first, first + count))
        at = stop
    for (height, _, bits), tiles in alike.items():
        together = max(1, _TILE_KEYS >> bits) if len(kv.keys) > 1 else 1
        for batch in torch.tensor(tiles, device=device).split(together):
            starts, firsts, ends = batch.T[..., None]
            chosen = runs.entries[starts + torch.arange(height, device=device)]
            places = firsts + torch.arange(int((ends - firsts).max()), device=device)
            hidden = places[:, None] >= chosen[..., END].minimum(ends)[..., None]
            # Padding repeats a tile's last key, as any other place might hold a NaN.
            places = places.minimum(ends - 1)
            pages = runs.table[chosen[:, :1, OFFSET] + places // kv.page_size].long()
            every = slice(None)
            yield _Tiles(
                chosen[..., ROW],
                (pages, every, places % kv.page_size)
                if len(kv.keys) > 1
                else (every, every, slice(int(firsts), int(ends))),
                hidden[:, None, :, None] if hidden.any() else None,
            )
