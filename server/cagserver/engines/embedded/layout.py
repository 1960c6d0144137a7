"""A step as sizes and one array of numbers. A graph fixes the sizes, and is fed the numbers."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
from torch import Tensor

from cagserver.engines.embedded.kv import round_up
from cagserver.engines.embedded.step import Span

_LEAST_KEYS = 256
_KERNEL_ROWS = 128


@dataclass(frozen=True, slots=True)
class Segment:
    """The sizes of neighbouring spans that follow the same prefix."""

    prefix_length: int
    rows: int
    sequences: int
    keys: int
    """Those after the prefix, of all sequences. None are gathered for rows that extend a block."""
    most_rows: int
    """At least as many as any one sequence has."""
    padded: bool

    @property
    def extends_block(self) -> bool:
        return not self.keys

    @property
    def lengths(self) -> list[int]:
        """Of its numbers: the rows' slots, the keys' slots, row bounds and key bounds."""
        return [self.rows if self.keys else 0, self.keys, self.sequences + 1, self.sequences + 1]


def bucket(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    return round_up(count, 1 << max(0, count.bit_length() - 2))


class Layout:
    def __init__(self, spans: Sequence[Span], spare_slot: int | None) -> None:
        """With a spare slot, sizes are rounded up by one-token sequences that all use that slot."""
        self.segments: list[Segment] = []
        self.blocks: list[Tensor | None] = []
        self.wanted: list[int] = []
        self._spare_slot = spare_slot
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._indices: list[int] = []
        for _, neighbours in groupby(spans, lambda span: span.prefix_identity):
            self._add(list(neighbours))

    @property
    def rows(self) -> int:
        return len(self._tokens)

    def numbers(self) -> Tensor:
        """On the host: tokens, positions, each segment's numbers, and last the wanted rows."""
        numbers = array("q", self._tokens + self._positions + self._indices + self.wanted)
        return torch.frombuffer(numbers, dtype=torch.int64)

    def _add(self, spans: list[Span]) -> None:
        written: list[int] = []
        read: list[int] = []
        for span in spans:
            self._tokens += span.tokens
            self._positions += range(span.end - len(span.tokens), span.end)
            self.wanted += range(self.rows - span.wanted, self.rows)
            if span.slots is not None:
                written += span.slots[-len(span.tokens) :]
                read += span.slots
        row_counts = [len(span.tokens) for span in spans]
        key_counts = [span.end if span.slots is None else len(span.slots) for span in spans]
        most_rows = max(row_counts)
        if (spare := self._spare_slot) is not None:
            rows = bucket(len(written))
            extra = rows - len(written)
            self._tokens += [0] * extra
            self._positions += [0] * extra
            written += [spare] * extra
            read += [spare] * (bucket(max(_LEAST_KEYS, len(read) + extra)) - len(read))
            padding = [1] * extra + [0] * (rows - len(spans) - extra)
            row_counts += padding
            key_counts += padding
            most_rows = 1 if most_rows == 1 else round_up(most_rows, _KERNEL_ROWS)
        self._indices += written + read
        self._indices += [*accumulate(row_counts, initial=0), *accumulate(key_counts, initial=0)]
        sizes = sum(row_counts), len(row_counts), len(read), most_rows
        self.segments.append(Segment(spans[0].block_length, *sizes, padded=spare is not None))
        self.blocks.append(spans[0].block)
