"""A step's attention as every kernel takes it: two passes over paged KV.

In the shared pass, the rows of all requests on one prefix read it together. In its own pass, each
request reads what follows its prefix. A row's results are merged by their log-sum-exp.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

ROW, OFFSET, FIRST, END, STOP = range(5)
FIELDS = 5
ENDLESS_PAGE = 1 << 30


class PagedKv(NamedTuple):
    """One layer's: [pages, KV heads, page size, head size] each, with the same strides.

    Only the last dimension must be contiguous.
    """

    keys: Tensor
    values: Tensor
    scales: tuple[Tensor, Tensor] | None = None
    """Given if they are bytes of fp8 (e4m3): what keys and values are multiplied by, [KV heads]."""

    @property
    def page_size(self) -> int:
        """One constant for a lone page of any length, so that no kernel is compiled for each."""
        return self.keys.shape[2] if self.keys.shape[0] > 1 else ENDLESS_PAGE


@dataclass(frozen=True, eq=False)
class Runs:
    """Which keys each row sees. The tensors are on the device, so a graph can vary them.

    A run is a stretch of entries that read one sequence, and so can share their reading of it.
    """

    table: Tensor
    """The page numbers of sequences, in one dimension."""
    entries: Tensor
    """Contiguous int64 [rows, FIELDS], one for each row, in any order of rows.

    Row ROW sees keys FIRST to END - 1 of the sequence whose pages begin at `table[OFFSET]`. STOP is
    the entry after its run. Within a run only ROW and END differ, and END never falls. A row that
    sees no key in either pass, such as padding, gets zeros.
    """
    most_rows: int
    most_keys: int
    """About the most that any run has. They only steer how the work is cut up."""


class Pass(NamedTuple):
    kv: PagedKv
    runs: Runs


Attend = Callable[[Tensor, Pass, Pass | None, float, Tensor], None]
"""Takes queries, the own pass, the shared pass, the scale of scores, and the tensor to fill.

Queries and results are [rows, query heads, head size], and the results contiguous. In the shared
pass FIRST is 0, and END is one number for a run: whole pages, or all of a lone page.
"""
