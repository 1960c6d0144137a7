"""The one matrix product that linear layers and attention share, and the exponential.

A product's right side is stored in panels, each [depth in words, panel columns], so that it is read
straight through. While one is multiplied the next is fetched, which hides the wait for memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass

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
    """`right` has a panel in each row. Between them, all bands fetch its size from `ahead`."""
    code, lanes = left.start.code, sizes.lanes
    pace = (band.count + 4 * sizes.panel - 1) // band.count
    ahead = ahead.to(BYTE) + band.index * panels * depth * pace
    for height in range(1, sizes.height + 1):
        with code.when(band.height.equals(height)):
            for panel in code.range(0, panels):
                zeros = code.constant(0.0, lanes=lanes)
                sums = [(Variable(zeros), Variable(zeros)) for _ in range(height)]
                for at in code.range(0, depth):
                    fetched = ahead + (panel * depth + at) * pace
                    fetched.prefetch()
                    if sizes.panel > LINE_WORDS:
                        (fetched + pace // 2).prefetch()
                    words = right.row(panel) + at * sizes.panel
                    halves = words.load(0, lanes), words.load(lanes, lanes)
                    for row, pair in enumerate(sums):
                        word = left.row(row).to(WORD)[at].repeat(lanes)
                        for total, half in zip(pair, halves, strict=True):
                            total.value = _add_product(sizes, total.value, half, word)
                for row, pair in enumerate(sums):
                    for half_index, total in enumerate(pair):
                        out.row(row)[panel * sizes.panel + half_index * lanes] = total.value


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
