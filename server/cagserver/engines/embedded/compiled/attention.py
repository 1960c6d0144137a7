"""One task of attention for one KV head, and the merging of a row's parts.

Keys and values are taken a chunk at a time and laid out as panels, once for all the task's rows.
Scores never leave the cache: each row keeps its top score, and rescales its sums as that rises.
"""

import math
from dataclasses import dataclass

from cagserver.engines.embedded.compiled.plan import Home, Task
from cagserver.engines.embedded.compiled.products import Band, Matrix, bands, exp2, multiply
from cagserver.engines.embedded.compiled.sizes import CHUNK, Sizes
from cagserver.kernels.cpu.language import (
    FLOAT,
    HALF_WORD,
    INT,
    LINE_WORDS,
    WORD,
    Code,
    Index,
    Pointer,
    Value,
    Variable,
)

_LOOKAHEAD = 32
_LOWEST = -1e30
"""Finite, so that a row which sees none of a chunk's keys still subtracts a number."""


class Kv:
    """One layer's KV of some tokens. A lane is a key head, or after those a value head."""

    def __init__(self, sizes: Sizes, home: Home[Value], pool: Value, layer: Value) -> None:
        code, shape = layer.code, sizes.shape
        in_block, lanes = home.block > 0, 2 * shape.heads
        self._lane_pitch = in_block.choose(home.columns, 1) * shape.head_size
        self._token_pitch = in_block.choose(code.constant(1), lanes) * shape.head_size
        start = code.pointer(in_block.choose(home.block, pool), sizes.stored)
        self._start = start + in_block.choose(layer * lanes * self._lane_pitch, 0)
        self._places = code.pointer(home.places, INT)

    def of(self, token: Index, lane: Index) -> Pointer:
        return self._start + (self._lane_pitch * lane + self._places[token] * self._token_pitch)


@dataclass(frozen=True)
class Parts:
    """Float32 [parts of all rows, query heads, part width]."""

    sizes: Sizes
    start: Pointer
    bounds: Pointer

    def of(self, part: Value, query_head: Value) -> tuple[Pointer, Pointer, Pointer]:
        """Its weighed values, a vector that adds up to its weights, and its top score."""
        sizes = self.sizes
        weighed = self.start + (part * sizes.query_heads + query_head) * sizes.part_width
        sums = weighed + sizes.padded(sizes.shape.head_size)
        return weighed, sums, sums + sizes.lanes

    def merge(self, row: Value, query_head: Value) -> Value:
        code, sizes = row.code, self.sizes
        first, end = self.bounds[row], self.bounds[row + 1]
        top = Variable(code.constant(_LOWEST))
        for part in code.range(first, end):
            top.value = top.value.at_least(self.of(part, query_head)[2][0])
        out = Variable(code.constant(0.0, lanes=sizes.shape.head_size))
        total = Variable(code.constant(0.0, lanes=sizes.lanes))
        for part in code.range(first, end):
            weighed, sums, own_top = self.of(part, query_head)
            weight = exp2(sizes, own_top[0] - top.value)
            out.value += weighed.load(0, sizes.shape.head_size) * weight
            total.value += sums.load(0, sizes.lanes) * weight
        return out.value * (1 / total.value.sum())


class Attention:
    """Stacked, a token has a row for each query head of the KV head."""

    def __init__(self, sizes: Sizes, task: Task[Value], head: Value, kv: Kv, parts: Parts) -> None:
        self._sizes, self._task, self._head, self._kv, self._parts = sizes, task, head, kv, parts
        self._code = code = head.code
        self._depth = sizes.shape.head_size // sizes.per_word
        self._padded = sizes.padded(sizes.shape.head_size)
        self._keys = _scratch(code, WORD, CHUNK // sizes.panel, self._depth * sizes.panel)
        value_words = CHUNK // sizes.per_word * sizes.panel
        self._values = _scratch(code, WORD, self._padded // sizes.panel, value_words)
        self._scores = _scratch(code, FLOAT, sizes.height, CHUNK + sizes.panel)
        self._weights = _scratch(code, sizes.stored, sizes.height, CHUNK + sizes.panel)
        self._weighed = _scratch(code, FLOAT, sizes.height, self._padded)
        self._kept = code.scratch(FLOAT, sizes.height)

    def run(self, queries: Matrix) -> None:
        """`queries` are the task's stacked rows."""
        code, sizes, task = self._code, self._sizes, self._task
        stacked = task.rows * sizes.shape.group
        for row in code.range(0, stacked):
            weighed, _, top = self._part(row)
            weighed[0] = code.constant(0.0, lanes=self._padded + sizes.lanes)
            top[0] = code.constant(_LOWEST)
        for first in code.range(0, task.keys, CHUNK):
            self._lay_out(first)
            for band in bands(code, sizes, stacked):
                self._attend(band, queries.below(band.first), first)

    def _lay_out(self, first: Value) -> None:
        code, sizes, lanes = self._code, self._sizes, self._sizes.lanes
        count = (self._task.keys - first).at_most(CHUNK)
        columns = (count + sizes.panel - 1) // sizes.panel * sizes.panel
        for at in code.range(0, columns, lanes):
            keys = [self._reading(first + at + key, 0).to(WORD) for key in range(lanes)]
            panel = self._keys.row(at // sizes.panel) + at % sizes.panel
            for word in range(0, self._depth, lanes):
                square = _transpose([_load(key, word, self._depth, lanes) for key in keys])
                for index, line in enumerate(square[: self._depth - word], word):
                    panel[index * sizes.panel] = line
        for at in code.range(0, columns // sizes.per_word):
            tokens = (first + at * sizes.per_word + key for key in range(sizes.per_word))
            values = [self._reading(token, sizes.shape.heads) for token in tokens]
            for column in range(0, self._padded, sizes.panel):
                line = self._side_by_side(values, column)
                self._values.row(column // sizes.panel)[at * sizes.panel] = line

    def _side_by_side(self, values: list[Pointer], column: int) -> Value:
        """A panel's columns of one float32 value, or of two bfloat16 values paired in words."""
        size, panel = self._sizes.shape.head_size, self._sizes.panel
        if len(values) == 1:
            return _load(values[0].to(WORD), column, size, panel)
        even, odd = (_load(value.to(HALF_WORD), column, size, panel) for value in values)
        return even.pick(_interleaved(0, panel, panel), odd).bits_as(WORD)

    def _attend(self, band: Band, queries: Matrix, first: Value) -> None:
        code, sizes = self._code, self._sizes
        seen = self._seen(band.first + band.height - 1, first)
        panels = (seen + sizes.panel - 1) // sizes.panel
        columns = panels * sizes.panel
        multiply(
            sizes, band, queries, self._keys, self._scores,
            depth=self._depth, panels=panels, ahead=self._token(first + CHUNK, 0),
        )  # fmt: skip
        for row in code.range(0, band.height):
            for column in code.range(self._seen(band.first + row, first), columns, sizes.lanes):
                self._scores.row(row)[column] = code.constant(-math.inf, lanes=sizes.lanes)
            self._raise_top(band, row, columns)
        for row in code.range(0, band.height):
            self._weigh(band, row, columns)
        multiply(
            sizes, band, self._weights, self._values, self._weighed,
            depth=columns // sizes.per_word, panels=self._padded // sizes.panel,
            ahead=self._token(first + CHUNK, sizes.shape.heads),
        )  # fmt: skip
        for row in code.range(0, band.height):
            weighed = self._part(band.first + row)[0]
            new = self._weighed.row(row).load(0, self._padded)
            weighed[0] = weighed.load(0, self._padded) * self._kept[row] + new

    def _raise_top(self, band: Band, row: Value, columns: Value) -> None:
        code, sizes = self._code, self._sizes
        tops = Variable(code.constant(_LOWEST, lanes=sizes.panel))
        for column in code.range(0, columns, sizes.panel):
            tops.value = tops.value.at_least(self._scores.row(row).load(column, sizes.panel))
        top = self._part(band.first + row)[2]
        old = top[0]
        top[0] = new = old.at_least(tops.value.max() * self._to_powers)
        self._kept[row] = exp2(sizes, old - new)

    def _weigh(self, band: Band, row: Value, columns: Value) -> None:
        code, sizes = self._code, self._sizes
        _, sums, top = self._part(band.first + row)
        total, lowering = Variable(sums.load(0, sizes.lanes) * self._kept[row]), top[0]
        for column in code.range(0, columns, sizes.panel):
            scores = self._scores.row(row).load(column, sizes.panel)
            weights = exp2(sizes, scores * self._to_powers - lowering)
            self._weights.row(row)[column] = weights
            halves = (weights.pick(range(at, at + sizes.lanes)) for at in (0, sizes.lanes))
            total.value += next(halves) + next(halves)
        sums[0] = total.value

    @property
    def _to_powers(self) -> float:
        return self._sizes.scale * math.log2(math.e)

    def _seen(self, stacked_row: Value, first: Value) -> Value:
        """How many of the chunk's keys a row sees."""
        task = self._task
        later = task.rows - 1 - stacked_row // self._sizes.shape.group
        return (task.keys - task.causal * later - first).at_least(0).at_most(CHUNK)

    def _reading(self, index: Value, lane: int) -> Pointer:
        """Products fetch only what lies straight ahead, which slots do not."""
        coming = self._token(index + _LOOKAHEAD, lane).to(WORD)
        for word in range(0, self._depth, LINE_WORDS):
            (coming + word).prefetch()
        return self._token(index, lane)

    def _token(self, index: Value, lane: int) -> Pointer:
        # Padding repeats the task's last token, as any other might hold a NaN.
        return self._kv.of(index.at_most(self._task.keys - 1), self._head + lane)

    def _part(self, stacked_row: Value) -> tuple[Pointer, Pointer, Pointer]:
        task, group = self._task, self._sizes.shape.group
        part = self._parts.bounds[task.first_row + stacked_row // group] + task.part
        return self._parts.of(part, self._head * group + stacked_row % group)


def _scratch(code: Code, element: object, rows: int, pitch: int) -> Matrix:
    return Matrix(code.scratch(element, rows * pitch), pitch)


def _load(source: Pointer, at: int, length: int, lanes: int) -> Value:
    """Zeros stand for what lies past the source's length."""
    count = min(lanes, length - at)
    loaded = source.load(at, count)
    return loaded if count == lanes else loaded.pick(min(lane, count) for lane in range(lanes))


def _interleaved(start: int, stop: int, lanes: int) -> list[int]:
    return [lane for at in range(start, stop) for lane in (at, at + lanes)]


def _transpose(square: list[Value]) -> list[Value]:
    lanes, half = len(square), len(square) // 2
    for _ in range(half.bit_length()):
        square = [
            upper.pick(_interleaved(start, start + half, lanes), lower)
            for upper, lower in zip(square[:half], square[half:], strict=True)
            for start in (0, half)
        ]
    return square
