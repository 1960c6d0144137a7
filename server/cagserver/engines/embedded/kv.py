"""KV memory: one block for each prefix, and a pool of single-token slots for all that follows."""

import heapq
import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_BLOCK_ALIGNMENT = 64


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens two sequences have in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def block_size(tokens: int) -> int:
    """The columns of a prefix's block. Snapshots on disk have at least one beyond the tokens."""
    return round_up(tokens + 1, _BLOCK_ALIGNMENT)


def copy_tokens(source: Tensor, target: Tensor, count: int) -> None:
    # From a snapshot to a device a copy is staged, so it goes layer by layer.
    for old, new in zip(source, target, strict=True):
        new[:, :count] = old[:, :count]


@dataclass(frozen=True)
class KvShape:
    """Wherever a dimension is `2 * heads`, it holds the key heads and then the value heads."""

    layers: int
    heads: int
    group: int
    """Query heads for each KV head."""
    head_size: int
    dtype: torch.dtype
    device: torch.device

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.heads * self.head_size * self.dtype.itemsize

    def new_block(self, tokens: int) -> Tensor:
        """Zeros for a prefix: [layers, 2 * heads, columns, head_size]."""
        return self.zeros(self.layers, 2 * self.heads, block_size(tokens), self.head_size)

    def zeros(self, *shape: int, sparse: bool = False) -> Tensor:
        """`sparse` if much of it may never be written."""
        if self.device.type != "cpu":
            # Cut from a larger piece that torch has cached, it would strand the rest of that piece.
            torch.cuda.empty_cache()
            return torch.zeros(shape, dtype=self.dtype, device=self.device)
        # Mapped pages cost nothing until they are written, and go back to the system when freed.
        pages = mmap.mmap(-1, math.prod(shape) * self.dtype.itemsize, flags=mmap.MAP_PRIVATE)
        if not sparse:
            # Large pages are read faster. Not every system has them.
            with suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(pages, dtype=self.dtype).view(shape)


class SlotPool:
    """Slots are counted references, so that sequences which begin alike share them.

    The lowest free slot is always taken first, which keeps the touched memory small.
    """

    def __init__(self, shape: KvShape, size: int) -> None:
        self._shape = shape
        self.layers = [self._new_layer(size) for _ in range(shape.layers)]
        """Each is [slots, 2 * heads, head_size]."""
        self._references = np.zeros(size, dtype=np.int32)
        self._freed: list[int] = []
        self._untouched = 0
        self.asked_size = size
        """More than `size` only if the device had no memory to grow by."""

    @property
    def size(self) -> int:
        return len(self._references)

    @property
    def spare_slot(self) -> int:
        """One that is never taken, for rows that only pad a step."""
        return self.size

    @property
    def free(self) -> int:
        return len(self._freed) + self.size - self._untouched

    def take(self, count: int) -> list[int]:
        assert count <= self.free
        slots = [heapq.heappop(self._freed) for _ in range(min(count, len(self._freed)))]
        first, self._untouched = self._untouched, self._untouched + count - len(slots)
        slots.extend(range(first, self._untouched))
        return self.share(slots)

    def share(self, slots: list[int]) -> list[int]:
        self._references[slots] += 1
        return slots

    def give_back(self, slots: list[int]) -> None:
        if not slots:
            return
        given = np.array(slots, dtype=np.int64)
        self._references[given] -= 1
        for slot in given[self._references[given] == 0].tolist():
            heapq.heappush(self._freed, slot)

    def resize(self, size: int) -> None:
        """No slot at or beyond `size` may be in use."""
        used = int(np.flatnonzero(self._references).max(initial=-1)) + 1
        assert used <= size
        self.asked_size = size
        try:
            # Layer by layer, so that the pool is never held twice.
            for index in range(len(self.layers)):
                new = self._new_layer(size)
                new[:used] = self.layers[index][:used]
                self.layers[index] = new
        except torch.OutOfMemoryError:
            size = min(size, self.size)
        self._references = np.pad(self._references[:used], (0, size - used))
        self._freed = np.flatnonzero(self._references[:used] == 0).tolist()
        self._untouched = used

    def _new_layer(self, size: int) -> Tensor:
        shape = self._shape
        return shape.zeros(size + 1, 2 * shape.heads, shape.head_size, sparse=True)
