"""A step as sizes and one array of numbers. A graph fixes the sizes, and is fed the numbers."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from cagserver.engines.embedded.kv import round_up
from cagserver.engines.embedded.step import Span
from cagserver.kernels.plan import FIELDS

_LEAST_KEYS = 512
_KERNEL_ROWS = 128


@dataclass(frozen=True, slots=True)
class Segment:
    """The sizes of neighbouring spans that follow the same prefix."""

    prefix_length: int
    rows: int
    keys: int
    """The length of its table: the block's page, and then the slots of all sequences."""
    most_rows: int
    most_keys: int
    """At least as many as any one sequence has after the prefix."""
    extends_block: bool
    """If so, its KV goes into the block, and it has no slots."""

    @property
    def lengths(self) -> list[int]:
        """Of its numbers: the rows' slots, the table, and the entries of both passes."""
        return [self.rows, self.keys, 2 * self.rows * FIELDS]


def bucket(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    return round_up(count, 1 << max(0, count.bit_length() - 2))


class Layout:
    def __init__(
        self, spans: Sequence[Span], spare_slot: int | None = None, *, only_wanted: bool = False
    ) -> None:
        """With a spare slot, sizes are rounded up by one-token sequences that all use that slot."""
        self.segments: list[Segment] = []
        self.blocks: list[Tensor | None] = []
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.wanted: list[int] = []
        self._spare_slot, self._only_wanted = spare_slot, only_wanted
        self._parts: list[bytes] = []
        asking = (span for span in spans if span.wanted or not only_wanted)
        for _, neighbours in groupby(asking, lambda span: span.prefix_identity):
            self._add(list(neighbours))

    @property
    def rows(self) -> int:
        return len(self.tokens)

    def numbers(self) -> Tensor:
        """On the host: tokens, positions, each segment's numbers, and last the wanted rows."""
        parts = _packed(self.tokens), _packed(self.positions), *self._parts, _packed(self.wanted)
        if not self.rows:
            return torch.empty(0, dtype=torch.int64)
        return torch.frombuffer(bytearray().join(parts), dtype=torch.int64)

    def _add(self, spans: list[Span]) -> None:
        prefix, spare = spans[0].block_length, self._spare_slot
        counts = [span.wanted if self._only_wanted else len(span.tokens) for span in spans]
        most_rows, most_keys = max(counts), max(span.end for span in spans) - prefix
        if spare is not None:
            extra = bucket(sum(counts)) - sum(counts)
            spans += [replace(spans[0], tokens=[0], slots=[spare], wanted=0)] * extra
            counts += [1] * extra
        table, written, own = [0], list[int](), list[int]()
        for span, count in zip(spans, counts, strict=True):
            self.tokens += span.tokens[-count:]
            self.positions += range(span.end - count, span.end)
            self.wanted += range(self.rows - span.wanted, self.rows)
            offset, first, end = 0, prefix, span.end
            if span.slots is not None:
                offset, first, end = len(table), 0, len(span.slots)
                table += span.slots
            stop = len(written) + count
            for row in range(len(written), stop):
                own += row, offset, first, end - (stop - 1 - row), stop
            written += span.slots[-count:] if span.slots else [0] * count
        rows = len(written)
        shared = [number for row in range(rows) for number in (row, 0, 0, prefix, rows)]
        if spare is not None:
            most_rows = 1 if most_rows == 1 else round_up(most_rows, _KERNEL_ROWS)
            most_keys = max(_LEAST_KEYS, 1 << (len(table) - 1).bit_length())
            table += [spare] * (most_keys - len(table))
        self._parts += map(_packed, (written, table, own, shared))
        sizes = rows, len(table), most_rows, most_keys
        self.segments.append(Segment(prefix, *sizes, extends_block=spans[0].slots is None))
        self.blocks.append(spans[0].block)


def _packed(numbers: Sequence[int]) -> bytes:
    """No other way from Python's integers to a tensor is as fast."""
    return struct.pack(f"{len(numbers)}q", *numbers)
