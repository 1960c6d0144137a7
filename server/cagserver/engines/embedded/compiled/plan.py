"""A step's spans as tables of integers: where each row's KV goes, and the tasks of attention.

The queries of all spans on a prefix are stacked, so that it is read once. Each task leaves a part
for each of its rows, and a row's parts are merged afterwards.
"""

import math
from array import array
from collections.abc import Sequence
from itertools import chain, groupby
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from cagserver.engines.embedded.compiled.sizes import CHUNK
from cagserver.engines.embedded.step import Span

_MOST_ROWS = 128
"""In a task, so that their parts stay in the cache."""

N = TypeVar("N")
"""An integer here, and a `Value` where a kernel reads the table."""


class Home(NamedTuple, Generic[N]):
    """Where the KV of some tokens is."""

    block: N
    """Its address, or 0 for the pool."""
    columns: N
    places: N
    """The address of the tokens' columns in the block, or their slots."""


class Task(NamedTuple, Generic[N]):
    first_row: N
    rows: N
    keys: N
    causal: N
    """1 if the last row sees all keys and each row before it one fewer, 0 if all see all."""
    part: N
    block: N
    columns: N
    places: N


def address(numbers: "array[int]") -> int:
    return numbers.buffer_info()[0]


class Plan:
    def __init__(self, spans: Sequence[Span], threads: int) -> None:
        self._spans, self._threads = spans, threads
        self._slots = [array("q", span.slots or ()) for span in spans]
        blocks = [span.block for span in spans if span.block is not None]
        self._columns = np.arange(max((block.shape[2] for block in blocks), default=0))
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.wanted = array("q")
        self.homes = array("q")
        """One for each row."""
        self._own: list[Home[int]] = []
        for span, slots in zip(spans, self._slots, strict=True):
            count = len(span.tokens)
            self.tokens += span.tokens
            self.positions += range(span.end - count, span.end)
            self.wanted.extend(range(len(self.tokens) - span.wanted, len(self.tokens)))
            own = Home(0, 0, address(slots)) if slots else self._in_block(span, span.block_length)
            self._own.append(own)
            end = span.end - span.block_length
            for at in range(end - count, end):
                self.homes.extend((own.block, own.columns, own.places + 8 * at))

    def attention(self, counts: Sequence[int]) -> tuple["array[int]", "array[int]"]:
        """For the last `counts` tokens of the spans: tasks, and the bounds of each row's parts."""
        tasks: list[Task[int]] = []
        bounds = array("q", [0])
        members = zip(self._spans, self._own, counts, strict=True)
        for _, neighbours in groupby(members, lambda member: member[0].prefix_identity):
            first = row = len(bounds) - 1
            for span, own, count in neighbours:
                earlier = span.end - span.block_length - count
                for start, end in _cuts(count, -(-count // _MOST_ROWS)):
                    tasks.append(Task(row + start, end - start, earlier + end, 1, 0, *own))
                row += count
            tiles = _cuts(row - first, -(-(row - first) // _MOST_ROWS))
            # As many pieces as give each thread the same work.
            even = self._threads // math.gcd(self._threads, len(tiles))
            pieces = _cuts(span.block_length, min(even, -(-span.block_length // CHUNK)))
            for part, (key, last) in enumerate(pieces, 1):
                home = self._in_block(span, key)
                for start, end in tiles:
                    tasks.append(Task(first + start, end - start, last - key, 0, part, *home))
            parts = 1 + len(pieces)
            bounds.extend(range(bounds[-1] + parts, bounds[-1] + parts * (row - first) + 1, parts))
        # Threads take the next task as they come free, so the small ones go last.
        tasks.sort(key=lambda task: -task.rows * task.keys)
        return array("q", chain.from_iterable(tasks)), bounds

    def _in_block(self, span: Span, column: int) -> Home[int]:
        assert span.block is not None
        places = self._columns.ctypes.data + 8 * column
        return Home(span.block.data_ptr(), span.block.shape[2], places)


def _cuts(length: int, pieces: int) -> list[tuple[int, int]]:
    return [(length * at // pieces, length * (at + 1) // pieces) for at in range(pieces)]
