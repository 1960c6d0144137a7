"""The one matrix product that linear layers and attention share, and the exponential.

A product's right side is stored in panels, each [depth in words, panel columns], so that it is read
straight through. While one is multiplied the next is fetched, which hides the wait for memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from cagserver.kernels.cpu.language import (
    BFLOAT,
    BYTE,
    FLOAT,
    LINE_WORDS,
    WORD,
    Code,
    Index,
    Pointer,
    Value,
    Variable,
)
from cagserver.kernels.cpu.sizes import Sizes

_ROUNDER = 1.5 * 2**23 + 127
"""Added to a float32, it leaves the nearest integer in the low bits, biased as an exponent."""


@dataclass(frozen=True)
class Band:
    """The rows of one tile: the `index`th of `count` such bands."""

    first: Value
    height: Value
    index: Value
    count: Value


def bands(code: Code, sizes: Sizes, rows: Value) -> Iterator[Band]:
    """Of even height, since a low tile keeps too few sums in flight."""
    count = ((rows + sizes.height - 1) // sizes.height).at_least(1)
    most = (rows + count - 1) // count
    for index in code.range(0, count):
        yield Band(index * most, (rows - index * most).at_most(most), index, count)


@dataclass(frozen=True)
class Matrix:
    start: Pointer
    pitch: int

    def row(self, index: Index) -> Pointer:
        return self.start + index * self.pitch

    def below(self, index: Index) -> "Matrix":
        return Matrix(self.row(index), self.pitch)


@dataclass(frozen=True)
class Fetch:
    """Memory to fetch a little of at each step of a product."""

    start: Pointer
    pace: Value
    is_wide: bool
    """A step reads two cache lines."""

    def after(self, steps: Index) -> "Fetch":
        return replace(self, start=self.start + steps * self.pace)

    def some(self) -> None:
        self.start.prefetch()
        if self.is_wide:
            (self.start + self.pace // 2).prefetch()


def fetching(band: Band, ahead: Pointer, steps: Index, step_bytes: int) -> Fetch:
    """Between them, all bands fetch as much from `ahead` as one of them reads."""
    pace = (band.count + step_bytes - 1) // band.count
    return Fetch(ahead.to(BYTE) + band.index * steps * pace, pace, step_bytes > 4 * LINE_WORDS)


def heights(sizes: Sizes, band: Band) -> Iterator[int]:
    """Code is written for each height, so that its sums stay in registers."""
    for height in range(1, sizes.height + 1):
        with band.height.code.when(band.height.equals(height)):
            yield height


def sum_products(
    starts: Sequence[Value],
    rows: Sequence[Pointer],
    panel: Pointer,
    steps: Index,
    add: Callable[[Value, Value, Value], Value],
    fetch: Fetch,
) -> list[tuple[Value, Value]]:
    """Each row's sums for both halves of a panel. A step takes one word of each row."""
    lanes = starts[0].lanes
    sums = [(Variable(start), Variable(start)) for start in starts]
    for at in panel.code.range(0, steps):
        fetch.after(at).some()
        halves = panel.load(at * 2 * lanes, lanes), panel.load(at * 2 * lanes + lanes, lanes)
        for row, pair in zip(rows, sums, strict=True):
            word = row.to(WORD)[at].repeat(lanes)
            for total, half in zip(pair, halves, strict=True):
                total.value = add(total.value, half, word)
    return [(first.value, second.value) for first, second in sums]


def multiply(
    sizes: Sizes,
    band: Band,
    left: Matrix,
    right: Matrix,
    out: Matrix,
    *,
    depth: Index,
    panels: Index = 1,
    ahead: Pointer,
) -> None:
    """`right` has a panel in each row. Meanwhile, its size is fetched from `ahead`."""
    code, add = left.start.code, partial(_add_product, sizes)
    fetch = fetching(band, ahead, panels * depth, 4 * sizes.panel)
    for height in heights(sizes, band):
        zeros = [code.constant(0.0, lanes=sizes.lanes)] * height
        rows = [left.row(row) for row in range(height)]
        for panel in code.range(0, panels):
            fetched = fetch.after(panel * depth)
            sums = sum_products(zeros, rows, right.row(panel), depth, add, fetched)
            for row, pair in enumerate(sums):
                for at, total in zip((0, sizes.lanes), pair, strict=True):
                    out.row(row)[panel * sizes.panel + at] = total


def _add_product(sizes: Sizes, total: Value, first: Value, second: Value) -> Value:
    if sizes.stored == FLOAT:
        return total + first.bits_as(FLOAT) * second.bits_as(FLOAT)
    pairs = first.bits_as(BFLOAT), second.bits_as(BFLOAT)
    return total.code.call("llvm.x86.avx512bf16.dpbf16ps.512", total.raw.type, total, *pairs)


def exp2(sizes: Sizes, power: Value) -> Value:
    """For powers up to 127, as exact as the dtype. It is 0 from -127 down."""
    terms = 4 if sizes.stored == BFLOAT else 7
    # The polynomial that is exact at Chebyshev's nodes between -0.5 and 0.5.
    nodes = ((torch.arange(terms, dtype=torch.float64) + 0.5) * torch.pi / terms).cos() / 2
    fit = torch.linalg.solve(torch.linalg.vander(nodes), nodes.exp2())
    # Exactly 1 at 0, or a sum that is scaled again and again by 2**0 would drift.
    *lower, highest = map(float, [1, *fit[1:]])
    power = power.at_least(-127)
    rounded = power + _ROUNDER
    fraction = power - (rounded - _ROUNDER)
    result = fraction * highest + lower.pop()
    for coefficient in reversed(lower):
        result = result * fraction + coefficient
    return result * (rounded.bits_as(WORD) << 23).bits_as(FLOAT)
