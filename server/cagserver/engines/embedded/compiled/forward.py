"""The forward pass that every thread runs. They share out each stage, and meet after it."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Generic, NamedTuple

from cagserver.engines.embedded.compiled.sizes import ModelSizes
from cagserver.engines.embedded.compiled.weights import CompiledWeights, Linear, linears
from cagserver.kernels.cpu.attention import write_attention
from cagserver.kernels.cpu.int8 import multiply_blocks, quantise
from cagserver.kernels.cpu.language import FLOAT, INT, WORD, Code, Index, Pointer, Value, Variable
from cagserver.kernels.cpu.passes import N, PassReader
from cagserver.kernels.cpu.processor import ENTRY, Kernel, Team
from cagserver.kernels.cpu.products import Band, Matrix, bands, exp2, multiply
from cagserver.kernels.plan import END, OFFSET


class Attending(NamedTuple, Generic[N]):
    """The rows that a layer attends for, and the tables of their passes."""

    rows: N
    tables: N
    table_count: N


class Buffers(NamedTuple, Generic[N]):
    """Addresses of a step's numbers."""

    hidden: N
    """Float32 [rows, padded width]: the embeddings at first."""
    cos: N
    sin: N
    """Float32 [rows, head size]."""
    wanted: N
    tasks_taken: N
    """A zero for each layer."""
    normed: N
    inner: N
    """[rows, pitch] each."""
    quantised: N
    """Words [rows, quantised pitch]."""
    qkv: N
    """Float32 [rows, padded QKV width]."""
    queries: N
    """[rows, query heads, head size]."""
    parts: N
    logits: N
    """Float32 [wanted rows, padded vocabulary]."""


@cache
def compile_forward(sizes: ModelSizes) -> Kernel:
    """It takes `CompiledWeights`, `Buffers`, and `Attending` for all rows and the wanted ones."""
    code = Code(ENTRY)
    _Forward(code, sizes).write()
    code.end()
    return Kernel(code, sizes.processor)


class _Forward:
    def __init__(self, code: Code, sizes: ModelSizes) -> None:
        self._code, self._sizes, self._team = code, sizes, Team(code)
        table = code.argument
        self._weights = CompiledWeights(*table.read(len(CompiledWeights._fields)))
        table += len(CompiledWeights._fields)
        self._buffers = buffers = Buffers(*table.read(len(Buffers._fields)))
        self._passes = table + len(Buffers._fields)
        self._all = Attending(*self._passes.read(len(Attending._fields)))
        self._rows, self._wanted = self._all.rows, self._passes[len(Attending._fields)]
        self._linears = linears(sizes)
        self._hidden = Matrix(code.pointer(buffers.hidden, FLOAT), sizes.padded(sizes.model.width))
        self._qkv = Matrix(code.pointer(buffers.qkv, FLOAT), sizes.padded(sizes.model.qkv_width))
        self._normed = Matrix(code.pointer(buffers.normed, sizes.stored), sizes.pitch)
        self._inner = Matrix(code.pointer(buffers.inner, sizes.stored), sizes.pitch)
        self._quantised = Matrix(code.pointer(buffers.quantised, WORD), sizes.quantised_pitch)
        self._queries = Matrix(
            code.pointer(buffers.queries, sizes.stored), sizes.model.attended_width
        )

    def write(self) -> None:
        code, sizes, layers = self._code, self._sizes, self._sizes.model.layers
        for layer in code.range(0, layers):
            self._layer(layer, layer.equals(layers - 1))
        with code.when(self._wanted > 0):
            self._norm(self._wanted, 2 * layers)
            logits = code.pointer(self._buffers.logits, FLOAT)
            head = self._panels("head", 0)
            for row, column, sums in self._linear(self._normed, self._wanted, head, head):
                logits[row * sizes.padded(sizes.model.vocabulary) + column] = sums

    def _layer(self, layer: Value, last: Value) -> None:
        code, sizes = self._code, self._sizes
        qkv, output, gate_up, down = (
            self._panels(name, layer) for name in ("qkv", "output", "gate_up", "down")
        )
        self._norm(self._rows, 2 * layer)
        for row, column, sums in self._linear(self._normed, self._rows, qkv, output):
            self._qkv.row(row)[column] = sums
        self._rotate_and_store(layer)
        # Of the last layer, a row that needs no logits needs only its KV.
        with code.when(last):
            self._move_wanted_up()
        chosen = self._passes + last.choose(code.constant(len(Attending._fields)), 0)
        attending = Attending(*chosen.read(len(Attending._fields)))
        rows = attending.rows
        with code.when(rows > 0):
            self._attend(layer, attending)
            self._add_to_hidden(self._linear(self._inner, rows, output, gate_up))
            self._norm(rows, 2 * layer + 1)
            for row, column, sums in self._linear(self._normed, rows, gate_up, down):
                gate, up = (sums.pick(range(at, at + sizes.lanes)) for at in (0, sizes.lanes))
                falling = exp2(sizes, (gate * -math.log2(math.e)).at_most(126))
                self._inner.row(row)[column // 2] = gate * up / (falling + 1)
            following = self._panels("qkv", layer + 1)
            self._add_to_hidden(self._linear(self._inner, rows, down, following))

    def _norm(self, rows: Value, index: Index) -> None:
        code, sizes = self._code, self._sizes
        lanes = math.gcd(sizes.model.width, sizes.panel)
        weight = code.pointer(self._weights.norms, FLOAT) + index * sizes.model.width
        for row in self._shared(rows):
            hidden, squares = self._hidden.row(row), Variable(code.constant(0.0, lanes=lanes))
            for at in code.range(0, sizes.model.width, lanes):
                some = hidden.load(at, lanes)
                squares.value += some * some
            factor = self._norm_factor(squares.value, sizes.model.width)
            for at in code.range(0, sizes.model.width, lanes):
                self._normed.row(row)[at] = hidden.load(at, lanes) * factor * weight.load(at, lanes)

    def _norm_factor(self, squares: Value, width: int) -> Value:
        return 1 / (squares.sum() / width + self._sizes.model.epsilon).sqrt()

    def _linear(
        self, left: Matrix, rows: Value, own: tuple[Linear, Matrix], then: tuple[Linear, Matrix]
    ) -> Iterator[tuple[Value, Value, Value]]:
        """Rows, columns, and a panel's width of results there. It ends by fetching for `then`."""
        code, sizes = self._code, self._sizes
        (linear, panels), (following, following_panels) = own, then
        tile = Matrix(code.scratch(FLOAT, sizes.height * sizes.panel), sizes.panel)
        first, end = self._team.share(linear.panels)
        handover = following_panels.row(self._team.share(following.panels)[0])
        if sizes.blocks:
            for row in self._shared(rows):
                quantise(sizes.blocks, left.row(row), self._quantised.row(row), linear.inputs)
            left = self._quantised
        for panel in code.range(first, end):
            bias, weights = panels.row(panel), panels.row(panel) + sizes.panel
            ahead = panels.row(panel + 1).unless((panel + 1).equals(end), handover)
            for band in bands(code, sizes, rows):
                self._multiply(linear, band, left.below(band.first), weights, tile, ahead)
                for row in code.range(0, band.height):
                    sums = tile.row(row).load(0, sizes.panel) + bias.to(FLOAT).load(0, sizes.panel)
                    yield band.first + row, panel * sizes.panel, sums
        self._team.meet()

    def _multiply(
        self, linear: Linear, band: Band, left: Matrix, panel: Pointer, out: Matrix, ahead: Pointer
    ) -> None:
        sizes = self._sizes
        if blocks := sizes.blocks:
            multiply_blocks(blocks, sizes, band, left, panel, out, depth=linear.inputs, ahead=ahead)
        else:
            multiply(sizes, band, left, Matrix(panel, 0), out, depth=linear.words, ahead=ahead)

    def _add_to_hidden(self, results: Iterator[tuple[Value, Value, Value]]) -> None:
        for row, column, sums in results:
            self._hidden.row(row)[column] = self._hidden.row(row).load(column, sums.lanes) + sums

    def _rotate_and_store(self, layer: Value) -> None:
        code, sizes, size = self._code, self._sizes, self._sizes.head_size
        for reader in self._readers(layer, self._all):
            with code.when(reader.table.first_part.equals(0)):
                for entry in code.range(*self._team.share(reader.table.rows)):
                    row, offset = reader.row(entry), reader.field(entry, OFFSET)
                    qkv, queries = Matrix(self._qkv.row(row), size), self._queries.row(row)
                    for head in code.range(0, sizes.query_heads):
                        queries[head * size] = self._rotated(qkv.row(head), row, layer, 0)
                    for head in code.range(0, sizes.heads):
                        key = qkv.row(sizes.query_heads + head)
                        # A row's own key is the last that it sees.
                        place = reader.key(offset, reader.field(entry, END) - 1, head)
                        place[0] = self._rotated(key, row, layer, 1)
                        place[reader.table.to_values] = key.load(sizes.heads * size, size)
        self._team.meet()

    def _rotated(self, source: Pointer, row: Value, layer: Value, kind: int) -> Value:
        """`kind` is 0 for a query and 1 for a key."""
        code, size = self._code, self._sizes.head_size
        head = source.load(0, size)
        if self._sizes.model.head_norms:
            norms = code.pointer(self._weights.head_norms, FLOAT)
            weight = norms.load((2 * layer + kind) * size, size)
            head *= self._norm_factor(head * head, size) * weight
        cos, sin = (
            code.pointer(table, FLOAT).load(row * size, size)
            for table in (self._buffers.cos, self._buffers.sin)
        )
        rotated = head * cos + (0 - head).pick(range(size // 2, size + size // 2), head) * sin
        return (code.pointer(self._weights.rotates, INT)[layer] > 0).choose(rotated, head)

    def _move_wanted_up(self) -> None:
        code, sizes = self._code, self._sizes
        with code.when(self._team.member.equals(0)):
            for row in code.range(0, self._wanted):
                source = code.pointer(self._buffers.wanted, INT)[row]
                _copy(self._hidden.row(source), self._hidden.row(row), sizes.model.width)
                words = self._queries.pitch // sizes.per_word
                _copy(self._queries.row(source), self._queries.row(row), words)
        self._team.meet()

    def _attend(self, layer: Value, attending: Attending[Value]) -> None:
        write_attention(
            self._sizes,
            self._team,
            lambda: self._readers(layer, attending),
            self._code.pointer(self._buffers.tasks_taken, INT) + layer,
            lambda row, head: self._queries.row(row) + head * self._sizes.head_size,
            self._inner,
        )

    def _readers(self, layer: Value, attending: Attending[Value]) -> Iterator[PassReader]:
        _, tables, count = attending
        return PassReader.each(self._sizes, tables, count, layer, self._buffers.parts)

    def _shared(self, rows: Value) -> Iterator[Value]:
        yield from self._code.range(*self._team.share(rows))
        self._team.meet()

    def _panels(self, name: str, layer: Index) -> tuple[Linear, Matrix]:
        linear = self._linears[name]
        start = self._code.pointer(getattr(self._weights, name), WORD)
        panels = Matrix(start, (1 + linear.words) * self._sizes.panel)
        return linear, panels.below(layer * linear.panels)


def _copy(source: Pointer, target: Pointer, words: int) -> None:
    lanes = math.gcd(words, 16)
    for at in source.code.range(0, words, lanes):
        target.to(WORD)[at] = source.to(WORD).load(at, lanes)
