"""A pass as a table of integers: how Python writes it, and how a kernel reads it."""

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from cagserver.kernels.cpu.language import FLOAT, INT, Code, Index, Pointer, Value
from cagserver.kernels.cpu.sizes import CHUNK, TILE_ROWS, Sizes
from cagserver.kernels.plan import FIELDS, ROW, Pass

N = TypeVar("N")
"""An integer in Python, and a `Value` in a kernel."""


class PassTable(NamedTuple, Generic[N]):
    """Distances are in elements. A row has a part for each piece of each of its passes."""

    first_row: N
    rows: N
    entries: N
    table: N
    layers: N
    """The address of each layer's address of keys."""
    to_values: N
    page_pitch: N
    head_pitch: N
    key_pitch: N
    page_bits: N
    pieces: N
    first_part: N
    """0 for an own pass."""
    part_count: N
    parts_before: N
    """Of the rows before `first_row`."""


def address(numbers: "array[int]") -> int:
    return numbers.buffer_info()[0]


class PassTables:
    """The passes of a step. It keeps alive all that their tables point to, but the KV."""

    def __init__(self, threads: int) -> None:
        self.rows = self.parts = 0
        self.numbers = array("q")
        self._threads = threads
        self._kept: list[object] = []

    @property
    def count(self) -> int:
        return len(self.numbers) // len(PassTable._fields)

    def add(self, passes: Sequence[Pass], layers: Sequence["array[int]"]) -> None:
        """The own pass of some further rows, and perhaps their shared pass."""
        rows = passes[0].runs.entries.shape[0]
        pieces = [self._pieces(rows, each) for each in passes]
        for index, (kv, runs) in enumerate(passes):
            table, bits = runs.table.to(torch.int64), kv.page_size.bit_length() - 1
            assert kv.page_size == 1 << bits and not kv.scales
            page_pitch, head_pitch, key_pitch, _ = kv.keys.stride()
            to_values = (kv.values.data_ptr() - kv.keys.data_ptr()) // kv.keys.itemsize
            numbers = PassTable(
                self.rows, rows, runs.entries.data_ptr(), table.data_ptr(), address(layers[index]),
                to_values, page_pitch, head_pitch, key_pitch, bits,
                pieces[index], sum(pieces[:index]), sum(pieces), self.parts,
            )  # fmt: skip
            # Threads take the next task as they come free, so the large, shared ones go first.
            at = 0 if index else len(self.numbers)
            self.numbers[at:at] = array("q", numbers)
            self._kept += runs, table, layers[index]
        self.rows += rows
        self.parts += rows * sum(pieces)

    def _pieces(self, rows: int, reading: Pass) -> int:
        """As many as give each thread the same work, where runs are few and long."""
        runs = reading.runs
        tiles = -(-rows // max(1, min(runs.most_rows, TILE_ROWS)))
        even = self._threads // math.gcd(self._threads, tiles) if tiles < 4 * self._threads else 1
        return max(1, min(even, runs.most_keys // CHUNK))


class PassReader:
    """One layer of a pass, in a kernel."""

    def __init__(self, sizes: Sizes, table: PassTable[Value], layer: Index, parts: Value) -> None:
        self.table, self._sizes = table, sizes
        self.code = code = parts.code
        self._keys = code.pointer(code.pointer(table.layers, INT)[layer], sizes.kv)
        self._parts = code.pointer(parts, FLOAT)

    @classmethod
    def each(
        cls, sizes: Sizes, tables: Value, count: Value, layer: Index, parts: Value
    ) -> Iterator["PassReader"]:
        code: Code = tables.code
        width = len(PassTable._fields)
        for index in code.range(0, count):
            numbers = (code.pointer(tables, INT) + index * width).read(width)
            yield cls(sizes, PassTable(*numbers), layer, parts)

    def field(self, entry: Value, field: int) -> Value:
        return self.code.pointer(self.table.entries, INT)[entry * FIELDS + field]

    def row(self, entry: Value) -> Value:
        """Among the rows of the whole step."""
        return self.table.first_row + self.field(entry, ROW)

    def key(self, offset: Value, place: Value, head: Value) -> Pointer:
        """Its value lies `to_values` further on."""
        table = self.table
        number = place >> table.page_bits
        page = self.code.pointer(table.table, INT)[offset + number]
        within = place - (number << table.page_bits)
        return self._keys + (
            page * table.page_pitch + head * table.head_pitch + within * table.key_pitch
        )

    def part(self, row: Value, index: Value, query_head: Value) -> Pointer:
        sizes, table = self._sizes, self.table
        part = table.parts_before + (row - table.first_row) * table.part_count + index
        return self._parts + (part * sizes.query_heads + query_head) * sizes.part_width


def fields_of_part(sizes: Sizes, part: Pointer) -> tuple[Pointer, Pointer, Pointer]:
    """Its weighed values, a vector that adds up to its weights, and its top score."""
    sums = part + sizes.padded(sizes.head_size)
    return part, sums, sums + sizes.lanes
