"""Finds the prefixes that a batch shares, from its block table alone.

It runs on the table's device and reads nothing back, so it never waits for the step before.
"""

import torch
from torch import Tensor

from cagserver.kernels.plan import FIELDS, Runs

_LEAST_SAVED_KEYS = 128
"""For each member. Less does not repay a second pass."""
_ROWS_PER_READING = 8
"""The own pass has low tiles, so it reads a request's keys again for about this many rows."""


class Grouping:
    """Every plan is written to the same memory, where a captured graph finds it."""

    def __init__(self, page_size: int, most_rows: int, most_pages: int, device: torch.device):
        self.most_rows = most_rows
        self._page_size = page_size
        self._entries = torch.zeros(2, most_rows, FIELDS, dtype=torch.int64, device=device)
        self._counting = torch.arange(max(most_rows, most_pages) + 1, device=device)
        chance = torch.Generator().manual_seed(0)
        self._weights = torch.randint(1 << 62, (most_pages,), generator=chance).to(device)

    def plan(
        self, table: Tensor, starts: Tensor, lengths: Tensor, rows: int, widest: int, longest: int
    ) -> tuple[Runs, Runs]:
        """The own pass and the shared pass.

        Request `r` has the rows from `starts[r]` to `starts[r + 1]`, which are the last of its
        `lengths[r]` tokens, on the pages `table[r]`. What else the table holds may be stale. Rows
        past the last start are padding. No request has over `widest` rows or `longest` tokens.
        """
        requests, pitch = len(lengths), table.stride(0)
        own, shared = self._entries[:, :rows]
        starts = starts.long()
        widths = starts.diff()
        computed = lengths - widths
        pages = min(max(1, longest // self._page_size), table.shape[1])
        leaders, depths = self._choose(table[:requests, :pages], computed, widths)

        row = self._counting[:rows]
        following = torch.searchsorted(starts, row, right=True)
        real, request = following <= requests, following.clamp(max=requests) - 1
        cut = (depths * self._page_size)[request] * real
        end = (computed - starts[:-1] + 1)[request].add_(row) * real
        stop = torch.where(real, starts[request + 1], rows)
        torch.stack([row, request * pitch, cut, end, stop], 1, out=own)

        offset = (leaders * pitch)[request] * (cut > 0)
        groups, order = (cut * (requests * pitch) + offset).sort(stable=True)
        stop = torch.searchsorted(groups, groups, right=True)
        torch.stack([order, offset[order], torch.zeros_like(row), cut[order], stop], 1, out=shared)

        flat = table.as_strided([(requests - 1) * pitch + table.shape[1]], [1])
        return Runs(flat, own, widest, longest), Runs(flat, shared, rows, longest)

    def _choose(self, table: Tensor, computed: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
        """For each request, one that begins with the same pages, and how many of those to share.

        Each picks, by itself, the depth at which it saves the most reading: a prefix of `d` pages
        with `m` members costs each of them `d / m`. So a request that parts from the others early
        leaves their group whole. One with many rows counts itself several times, and may be a
        group alone.
        """
        requests, pages = table.shape
        depth, request = self._counting[1 : pages + 1, None], self._counting[:requests]
        # A hash of the pages up to each depth, [pages, requests], or a number that no other has.
        # A card sums in parallel only along the last dimension.
        paths = ((table + 1) * self._weights[:pages]).cumsum(1).T
        whole = depth <= computed // self._page_size
        paths = torch.where(whole, paths, request).contiguous()
        alike, order = paths.sort(stable=True)
        first = torch.searchsorted(alike, paths)
        members = torch.searchsorted(alike, paths, right=True) - first
        readings = members + widths // _ROWS_PER_READING * whole
        saved, best = (depth - depth / readings).max(0)
        worthwhile = saved * self._page_size >= _LEAST_SAVED_KEYS
        return order[best, first[best, request]], (best + 1) * worthwhile
