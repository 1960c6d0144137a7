"""One task of attention: some rows of a run, one piece of its keys, and one KV head.

Keys and values are taken a chunk at a time and laid out as panels, once for all the task's rows.
Scores never leave the cache: each row keeps its top score, and rescales its sums as that rises.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from cagserver.kernels.cpu.language import (
    FLOAT,
    HALF_WORD,
    LINE_WORDS,
    WORD,
    Code,
    Pointer,
    Value,
    Variable,
)
from cagserver.kernels.cpu.passes import PassReader, fields_of_part
from cagserver.kernels.cpu.products import Band, Matrix, bands, exp2, multiply
from cagserver.kernels.cpu.sizes import CHUNK, Sizes
from cagserver.kernels.plan import END, FIRST, OFFSET

_LOOKAHEAD = 32
LOWEST = -1e30
"""Finite, so that a row which sees none of a chunk's keys still subtracts a number."""


class Task(NamedTuple):
    first: Value
    stop: Value
    """The bounds of its entries."""
    piece: Value
    head: Value


class TileAttention:
    """Stacked, a token has a row for each query head of the KV head."""

    def __init__(
        self, sizes: Sizes, reader: PassReader, task: Task, query: Callable[[Value, Value], Pointer]
    ) -> None:
        self._sizes, self._reader, self._task, self._query = sizes, reader, task, query
        self._code = code = reader.code
        self._offset, first = reader.field(task.first, OFFSET), reader.field(task.first, FIRST)
        end, pieces = reader.field(task.stop - 1, END), reader.table.pieces
        chunks = ((end - first).at_least(0) + CHUNK - 1) // CHUNK
        self._first = first + chunks * task.piece // pieces * CHUNK
        self._end = (first + chunks * (task.piece + 1) // pieces * CHUNK).at_most(end)
        self._depth = sizes.head_size // sizes.per_word
        self._padded = sizes.padded(sizes.head_size)
        # In their own places, rows lie far apart and beside those that other threads write.
        self._queries = _scratch(code, WORD, sizes.task_entries * sizes.group, self._depth)
        self._parts = _scratch(code, FLOAT, sizes.task_entries * sizes.group, sizes.part_width)
        self._keys = _scratch(code, WORD, CHUNK // sizes.panel, self._depth * sizes.panel)
        value_words = CHUNK // sizes.per_word * sizes.panel
        self._values = _scratch(code, WORD, self._padded // sizes.panel, value_words)
        self._scores = _scratch(code, FLOAT, sizes.height, CHUNK + sizes.panel)
        self._weights = _scratch(code, sizes.stored, sizes.height, CHUNK + sizes.panel)
        self._weighed = _scratch(code, FLOAT, sizes.height, self._padded)
        self._kept = code.scratch(FLOAT, sizes.height)

    def run(self) -> None:
        code, sizes, task = self._code, self._sizes, self._task
        stacked = (task.stop - task.first) * sizes.group
        for row in code.range(0, stacked):
            weighed, _, top = self._part(row)
            weighed[0] = code.constant(0.0, lanes=self._padded + sizes.lanes)
            top[0] = code.constant(LOWEST)
            query = self._query(*self._row_and_head(row))
            self._queries.row(row)[0] = query.to(WORD).load(0, self._depth)
        for first in code.range(self._first, self._end, CHUNK):
            self._lay_out(first)
            for band in bands(code, sizes, stacked):
                self._attend(band, first)
        for row in code.range(0, stacked):
            token, head = self._row_and_head(row)
            part = self._reader.part(token, self._reader.table.first_part + task.piece, head)
            part[0] = self._parts.row(row).load(0, sizes.part_width)

    def _lay_out(self, first: Value) -> None:
        code, sizes, lanes = self._code, self._sizes, self._sizes.lanes
        count = (self._end - first).at_most(CHUNK)
        to_values = self._reader.table.to_values
        columns = (count + sizes.panel - 1) // sizes.panel * sizes.panel
        for at in code.range(0, columns, lanes):
            keys = [self._reading(first + at + key) for key in range(lanes)]
            panel = self._keys.row(at // sizes.panel) + at % sizes.panel
            for word in range(0, self._depth, lanes):
                square = _transpose([self._words(key, word, lanes) for key in keys])
                for index, line in enumerate(square[: self._depth - word], word):
                    panel[index * sizes.panel] = line
        for at in code.range(0, columns // sizes.per_word):
            tokens = (first + at * sizes.per_word + key for key in range(sizes.per_word))
            values = [self._reading(token, to_values) for token in tokens]
            for column in range(0, self._padded, sizes.panel):
                line = self._side_by_side(values, column)
                self._values.row(column // sizes.panel)[at * sizes.panel] = line

    def _side_by_side(self, values: list[Pointer], column: int) -> Value:
        """A panel's columns of one float32 value, or of two bfloat16 values paired in words."""
        size, panel = self._sizes.head_size, self._sizes.panel
        if len(values) == 1:
            return self._words(values[0], column, panel)
        even, odd = (_load(value.to(HALF_WORD), column, size, panel) for value in values)
        return even.pick(_interleaved(0, panel, panel), odd).bits_as(WORD)

    def _words(self, head: Pointer, at: int, lanes: int) -> Value:
        source = head if self._sizes.widens else head.to(WORD)
        return _load(source, at, self._depth, lanes).bits_as(WORD)

    def _attend(self, band: Band, first: Value) -> None:
        code, sizes = self._code, self._sizes
        ahead = self._key(first + CHUNK)
        seen = self._seen(band.first + band.height - 1, first)
        panels = (seen + sizes.panel - 1) // sizes.panel
        columns = panels * sizes.panel
        multiply(
            sizes, band, self._queries.below(band.first), self._keys, self._scores,
            depth=self._depth, panels=panels, ahead=ahead,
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
            ahead=ahead + self._reader.table.to_values,
        )  # fmt: skip
        for row in code.range(0, band.height):
            weighed = self._part(band.first + row)[0]
            new = self._weighed.row(row).load(0, self._padded)
            weighed[0] = weighed.load(0, self._padded) * self._kept[row] + new

    def _raise_top(self, band: Band, row: Value, columns: Value) -> None:
        code, sizes = self._code, self._sizes
        tops = Variable(code.constant(LOWEST, lanes=sizes.panel))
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
        end = self._reader.field(self._task.first + stacked_row // self._sizes.group, END)
        return (end - first).at_least(0).at_most(CHUNK)

    def _reading(self, place: Value, beyond: Value | int = 0) -> Pointer:
        """Products fetch only what lies straight ahead, which the next page does not."""
        coming = (self._key(place + _LOOKAHEAD) + beyond).to(WORD)
        for word in range(0, self._depth // (1 + self._sizes.widens), LINE_WORDS):
            (coming + word).prefetch()
        return self._key(place) + beyond

    def _key(self, place: Value) -> Pointer:
        # Padding repeats the task's last key, as any other might hold a NaN.
        return self._reader.key(self._offset, place.at_most(self._end - 1), self._task.head)

    def _row_and_head(self, stacked_row: Value) -> tuple[Value, Value]:
        task, group = self._task, self._sizes.group
        row = self._reader.row(task.first + stacked_row // group)
        return row, task.head * group + stacked_row % group

    def _part(self, stacked_row: Value) -> tuple[Pointer, Pointer, Pointer]:
        return fields_of_part(self._sizes, self._parts.row(stacked_row))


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
