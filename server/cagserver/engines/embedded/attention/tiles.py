"""Which keys each row of a step attends to: its prefix, and one tile of what follows the prefix.

A tile holds a few sequences side by side, and a mask keeps each to its own keys. Short sequences
so share one product, and none is padded to the length of another.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cagserver.engines.embedded.kv import round_up
from cagserver.engines.embedded.step import Span

_WASTED_PAIRS = 12_000
"""Masked pairs of a token and a key that cost about as much as the calls for one more tile."""
_KEY_MULTIPLE = 32
"""Kernels are built for each new shape, so key counts are rounded up."""
_CAUSAL_ROWS = 128


@dataclass(frozen=True)
class Tile:
    rows: range
    keys: int
    visible: NDArray[np.bool_]
    """[rows, at most `keys`], for the last keys. Those before them are visible to every row."""
    slots: NDArray[np.int64] | None
    """Where the keys are in the pool. None if they are the first of the group's block."""


@dataclass(frozen=True)
class Group:
    """Neighbouring spans of one owner that follow the same prefix."""

    block: Tensor | None
    prefix_length: int
    """The tokens of the block that the rows attend to beside their tiles."""
    tiles: list[Tile]

    @property
    def rows(self) -> range:
        return range(self.tiles[0].rows.start, self.tiles[-1].rows.stop)


@dataclass(frozen=True)
class _Queries:
    """The last `count` tokens of a span, which are rows `first` and on."""

    span: Span
    first: int
    count: int

    @property
    def slots(self) -> list[int]:
        return self.span.slots or []


def arrange(spans: Sequence[Span], counts: list[int]) -> Iterator[Group]:
    """The groups of a step whose rows are the last `counts` tokens of its spans."""
    members = map(_Queries, spans, accumulate(counts, initial=0), counts)
    asking = [member for member in members if member.count]
    for _, same_prefix in groupby(asking, lambda member: member.span.prefix_identity):
        neighbours = list(same_prefix)
        span = neighbours[0].span
        if span.slots is None:
            yield Group(span.block, 0, list(_block_tiles(neighbours[0])))
        else:
            yield Group(span.block, span.block_length, list(map(_pool_tile, _pack(neighbours))))


def _block_tiles(member: _Queries) -> Iterator[Tile]:
    assert member.span.block is not None
    for done in range(0, member.count, _CAUSAL_ROWS):
        first, count = member.first + done, min(_CAUSAL_ROWS, member.count - done)
        start = member.span.end - member.count + done
        keys = min(round_up(start + count, _CAUSAL_ROWS), member.span.block.shape[2])
        visible = np.arange(keys - start) <= np.arange(count)[:, None]
        yield Tile(range(first, first + count), keys, visible, None)


def _pool_tile(members: list[_Queries]) -> Tile:
    slots: list[int] = []
    firsts: list[int] = []
    lasts: list[int] = []
    for member in members:
        firsts += [len(slots)] * member.count
        slots += member.slots
        lasts += range(len(slots) - member.count, len(slots))
    # Padding repeats a slot of the tile's own, as any other might hold a NaN.
    slots += slots[-1:] * (-len(slots) % _KEY_MULTIPLE)
    columns = np.arange(lasts[0] if len(members) == 1 else 0, len(slots))
    visible = (columns >= np.array(firsts)[:, None]) & (columns <= np.array(lasts)[:, None])
    rows = range(members[0].first, members[0].first + len(lasts))
    return Tile(rows, len(slots), visible, np.array(slots))


def _pack(members: list[_Queries]) -> Iterator[list[_Queries]]:
    """Put sequences in one tile for as long as that wastes less than another tile would cost."""
    packed: list[_Queries] = []
    rows = keys = wasted = 0
    for member in members:
        wasted += rows * len(member.slots) + member.count * keys
        if wasted > _WASTED_PAIRS:
            yield packed
            packed, rows, keys, wasted = [], 0, 0, 0
        packed.append(member)
        rows += member.count
        keys += len(member.slots)
    yield packed
