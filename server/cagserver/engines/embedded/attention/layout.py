"""A step as sizes and one array of numbers. A graph fixes the sizes, and is fed the numbers."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
from torch import Tensor

from cagserver.engines.embedded.kv import round_up
from cagserver.engines.embedded.step import Span

_LEAST_KEYS = 512
_KERNEL_ROWS = 128


@dataclass(frozen=True, slots=True)
class Segment:
    """The sizes of neighbouring spans that follow the same prefix."""

    prefix_length: int
    rows: int
    sequences: int
    keys: int
    """Those after the prefix, of all sequences."""
    most_rows: int
    """At least as many as any one sequence has."""
    extends_block: bool
    """If so, its slots are the block's columns."""

    @property
    def lengths(self) -> list[int]:
        """Of its numbers: the rows' slots, and then the tensors of `Sequences`."""
        return [self.rows, self.keys, self.rows, self.rows, *[self.sequences + 1] * 2]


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
        self._parts: list[bytes] = []
        for _, neighbours in groupby(spans, lambda span: span.prefix_identity):
            self._add(list(neighbours))

    @property
    def rows(self) -> int:
        return len(self._tokens)

    def numbers(self) -> Tensor:
        """On the host: tokens, positions, each segment's numbers, and last the wanted rows."""
        parts = _packed(self._tokens), _packed(self._positions), *self._parts, _packed(self.wanted)
        return torch.frombuffer(bytearray().join(parts), dtype=torch.int64)

    def _add(self, spans: list[Span]) -> None:
        prefix, spare = spans[0].block_length, self._spare_slot
        counts = [len(span.tokens) for span in spans]
        own = [span.slots or range(prefix, span.end) for span in spans]
        for span in spans:
            self._tokens += span.tokens
            self.wanted += range(len(self._tokens) - span.wanted, len(self._tokens))
        most_rows, rows = max(counts), sum(counts)
        if spare is not None:
            extra = bucket(rows) - rows
            self._tokens += [0] * extra
            empty = rows - len(spans)
            counts += [1] * extra + [0] * empty
            own += [[spare]] * extra + [[]] * empty
            most_rows = 1 if most_rows == 1 else round_up(most_rows, _KERNEL_ROWS)
        row_bounds = [*accumulate(counts, initial=0)]
        key_bounds = [*accumulate(map(len, own), initial=0)]
        # Each row's sequence, and its place among that one's keys.
        places = [
            (sequence, place)
            for sequence, slots in enumerate(own)
            for place in range(len(slots) - counts[sequence], len(slots))
        ]
        self._positions += [prefix + place for _, place in places]
        written = [own[sequence][place] for sequence, place in places]
        firsts = [key_bounds[sequence] for sequence, _ in places]
        ends = [key_bounds[sequence] + place + 1 for sequence, place in places]
        keys, read = key_bounds[-1], b"".join(map(_packed, own))
        if spare is not None:
            keys = max(_LEAST_KEYS, 1 << (keys - 1).bit_length())
            read += _packed([spare]) * (keys - key_bounds[-1])
        self._parts += _packed(written), read, *map(_packed, (firsts, ends, row_bounds, key_bounds))
        sizes = len(places), len(own), keys, most_rows
        self.segments.append(Segment(prefix, *sizes, extends_block=spans[0].slots is None))
        self.blocks.append(spans[0].block)


def _packed(numbers: Sequence[int]) -> bytes:
    """No other way from Python's integers to a tensor is as fast."""
    return struct.pack(f"{len(numbers)}q", *numbers)
