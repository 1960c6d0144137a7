"""One layer's attention on all of a CPU's threads: as a stage of a larger kernel, or by itself."""

from array import array
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from cagserver.kernels.cpu.language import INT, Code, Pointer, Value, Variable
from cagserver.kernels.cpu.passes import PassReader, PassTables, address, fields_of_part
from cagserver.kernels.cpu.processor import ENTRY, Kernel, Processor, Team
from cagserver.kernels.cpu.products import Matrix, exp2
from cagserver.kernels.cpu.sizes import Sizes
from cagserver.kernels.cpu.tile import LOWEST, Task, TileAttention
from cagserver.kernels.plan import STOP, Pass


def why_not(dtype: torch.dtype, head_size: int) -> str | None:
    if dtype == torch.float16 or Processor.for_dtype(torch.float32) is None:
        return f"there is no kernel for {dtype} on this processor"
    return f"the kernel takes no heads of size {head_size}" if head_size % 2 else None


class CpuAttention:
    """An `Attend` for one thread to call. Pages must be a power of two in size."""

    def __init__(self, processor: Processor | None = None) -> None:
        self._processor = processor
        # Kept, as new pages would cost each step a fault apiece.
        self._parts = torch.empty(0, dtype=torch.float32)

    def __call__(
        self, queries: Tensor, own: Pass, shared: Pass | None, scale: float, out: Tensor
    ) -> None:
        _, query_heads, size = queries.shape
        heads, threads = own.kv.keys.shape[1], torch.get_num_threads()
        kernel, sizes = _compile(
            self._processor, queries.dtype, heads, query_heads // heads, size, scale
        )
        results = out
        if sizes.widens:
            queries, results = queries.float(), torch.empty_like(out, dtype=torch.float32)
        passes, tables = [own, shared] if shared else [own], PassTables(threads)
        tables.add(passes, [array("q", [each.kv.keys.data_ptr()]) for each in passes])
        if (needed := tables.parts * query_heads * sizes.part_width) > self._parts.shape[0]:
            self._parts = self._parts.new_empty(needed)
        argument = array("q", [0, address(tables.numbers), tables.count, self._parts.data_ptr()])
        argument.extend((queries.data_ptr(), *queries.stride()[:2], results.data_ptr()))
        kernel(address(argument), threads)
        if results is not out:
            out.copy_(results)


@cache
def _compile(
    processor: Processor | None,
    dtype: torch.dtype,
    heads: int,
    group: int,
    size: int,
    scale: float,
) -> tuple[Kernel, Sizes]:
    processor = processor or Processor.for_dtype(torch.float32)
    assert processor, why_not(dtype, size)
    widens = dtype == torch.bfloat16 and "+avx512bf16" not in processor.features
    computed = torch.float32 if widens else dtype
    sizes, code = Sizes(processor, computed, heads, group, size, scale, widens=widens), Code(ENTRY)
    _, tables, count, parts, queries, row_pitch, head_pitch, out = code.argument.read(8)
    write_attention(
        sizes,
        Team(code),
        lambda: PassReader.each(sizes, tables, count, 0, parts),
        code.argument.to(INT),
        lambda row, head: code.pointer(queries, sizes.stored) + row * row_pitch + head * head_pitch,
        Matrix(code.pointer(out, sizes.stored), sizes.query_heads * size),
    )
    code.end()
    return Kernel(code, processor), sizes


def write_attention(
    sizes: Sizes,
    team: Team,
    passes: Callable[[], Iterator[PassReader]],
    taken: Pointer,
    query: Callable[[Value, Value], Pointer],
    out: Matrix,
) -> None:
    """`taken` counts tasks, from zero. `query` finds one by its row and its head."""
    code = taken.code
    # Every thread walks through all tasks, and does those whose numbers it has drawn.
    drawn, passed = Variable(taken.take_next()), Variable(code.constant(0))
    for reader in passes():
        each_tile = reader.table.pieces * sizes.heads
        for first, stop in _tiles(reader, sizes.task_entries):
            for number in code.until(lambda: drawn.value, passed.value + each_tile):
                index = number - passed.value
                task = Task(first, stop, index // sizes.heads, index % sizes.heads)
                TileAttention(sizes, reader, task, query).run()
                drawn.value = taken.take_next()
            passed.value += each_tile
    team.meet()
    for reader in passes():
        with code.when(reader.table.first_part.equals(0)):
            for at in code.range(*team.share(reader.table.rows * sizes.query_heads)):
                row, head = reader.table.first_row + at // sizes.query_heads, at % sizes.query_heads
                out.row(row)[head * sizes.head_size] = _merged(sizes, reader, row, head)
    team.meet()


def _tiles(reader: PassReader, most: int) -> Iterator[tuple[Value, Value]]:
    """The bounds of entries of one run. A long run is cut evenly."""
    following = Variable(reader.code.constant(0))
    for first in reader.code.until(lambda: following.value, reader.table.rows):
        left = (reader.field(first, STOP) - first).at_least(1)
        stop = first + left // ((left + most - 1) // most)
        yield first, stop
        following.value = stop


def _merged(sizes: Sizes, reader: PassReader, row: Value, query_head: Value) -> Value:
    code, count = reader.code, reader.table.part_count
    top = Variable(code.constant(LOWEST))
    for index in code.range(0, count):
        _, _, own_top = fields_of_part(sizes, reader.part(row, index, query_head))
        top.value = top.value.at_least(own_top[0])
    out = Variable(code.constant(0.0, lanes=sizes.head_size))
    total = Variable(code.constant(0.0, lanes=sizes.lanes))
    for index in code.range(0, count):
        weighed, sums, own_top = fields_of_part(sizes, reader.part(row, index, query_head))
        weight = exp2(sizes, own_top[0] - top.value)
        out.value += weighed.load(0, sizes.head_size) * weight
        total.value += sums.load(0, sizes.lanes) * weight
    # The top score's own weight is 1, so only a row that saw no key has less.
    return out.value * (1 / total.value.sum().at_least(0.5))
