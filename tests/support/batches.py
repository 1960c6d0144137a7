"""Batches as vLLM hands them over, and attention done one request at a time."""

import random
from dataclasses import dataclass
from itertools import accumulate

import torch

from cagserver.kernels.grouping import Grouping
from cagserver.kernels.plan import PagedKv, Pass

HEADS = 2
SCALE = 0.6
"""Large, so that a few keys have most of the weight, and a wrong one shows."""
ORDERS = {"BHN": (0, 1, 2), "BNH": (0, 2, 1), "HBN": (1, 0, 2)}
"""How blocks, heads and tokens nest in memory."""


@dataclass(frozen=True)
class Request:
    begins_with: tuple[tuple[str, int], ...]
    """Stretches of whole pages, by name and count. Equal names are the same pages."""
    own: int
    """The tokens after them, the rows included."""
    rows: int = 1


PADDING = Request((), 0, 0)


class Batch:
    """Every slot that no request has filled holds NaN, and stale entries name any page."""

    def __init__(
        self, requests, page, *, group=2, size=16, spare_rows=0, order="BHN", layers=1,
        fp8=False, dtype=torch.float32, device="cpu", seed=0,
    ):  # fmt: skip
        torch.manual_seed(seed)
        self.page, self._requests, chance = page, requests, random.Random(seed)
        self._number_pages(chance)
        self.starts = [0, *accumulate(request.rows for request in requests)]
        self.rows = self.starts[-1] + spare_rows
        width = max(map(len, self.pages)) + 3
        table = [
            pages + chance.choices(range(self._page_count), k=width + 2 - len(pages))
            for pages in self.pages
        ]
        self.table = torch.tensor(table, dtype=torch.int32, device=device)[:, :width]
        # As a slice of the projection's output.
        self.queries = torch.randn(self.rows, HEADS * (group + 2), size).to(device, dtype)
        self.queries = self.queries[:, : HEADS * group]
        self._fill(size, ORDERS[order], layers, torch.float8_e4m3fn if fp8 else dtype, device)

    def _number_pages(self, chance):
        named, self.pages, self.lengths = {}, [], []
        for request in self._requests:
            names = [(name, at) for name, pages in request.begins_with for at in range(pages)]
            self.lengths.append(len(names) * self.page + request.own)
            names += [object() for _ in range(0, request.own, self.page)]
            self.pages.append([named.setdefault(name, 1 + len(named)) for name in names])
        # Page 0 is no request's, as in vLLM.
        self._page_count = len(named) + 3
        scattered = [0, *chance.sample(range(1, self._page_count), self._page_count - 1)]
        self.pages = [[scattered[number] for number in pages] for pages in self.pages]

    def _fill(self, size, order, layers, stored, device):
        contents = torch.full((self._page_count, HEADS, self.page, 2 * size), torch.nan)
        for pages, length in zip(self.pages, self.lengths, strict=True):
            for at, page in enumerate(pages):
                contents[page, :, : length - at * self.page].normal_()
        contents = contents.to(stored)
        self._exact, scales = contents.double(), None
        if stored.itemsize == 1:
            scales = torch.tensor([0.7, 1.3]), torch.tensor([1.9, 0.4])
            self._exact *= torch.stack(scales, 1).repeat_interleave(size, 1)[:, None]
            contents, scales = contents.view(torch.uint8), tuple(s.to(device) for s in scales)
        # With several layers, the others lie between this one's pages.
        outer, *inner = (contents.shape[axis] for axis in order)
        memory = torch.zeros(outer, layers, *inner, 2 * size, dtype=contents.dtype, device=device)
        cache = memory[:, -1].permute(*map(order.index, range(3)), 3).copy_(contents)
        self.kv = PagedKv(*cache.chunk(2, -1), scales)

    def plan(self, grouping=None, longest=None):
        device = self.table.device
        grouping = grouping or Grouping(self.page, self.rows + 99, self.table.shape[1], device)
        starts, lengths = (
            torch.tensor(numbers, dtype=torch.int32, device=device)
            for numbers in (self.starts, self.lengths)
        )
        widest = max(request.rows for request in self._requests)
        longest = longest or max(self.lengths)
        return grouping.plan(self.table, starts, lengths, self.rows, widest, longest)

    def served(self, attend, plan=None):
        out = torch.full_like(self.queries, torch.nan, memory_format=torch.contiguous_format)
        attend(self.queries, *(Pass(self.kv, runs) for runs in plan or self.plan()), SCALE, out)
        return out.cpu().double()

    def expected(self):
        """It knows nothing of plans or tables. Padding gets zeros."""
        queries = self.queries.cpu().double()
        out, group = torch.zeros_like(queries), queries.shape[1] // HEADS
        for at, (pages, length) in enumerate(zip(self.pages, self.lengths, strict=True)):
            tokens = self._exact[pages].transpose(0, 1).flatten(1, 2)
            keys, values = tokens.repeat_interleave(group, 0).chunk(2, -1)
            for row in range(self.starts[at], self.starts[at + 1]):
                seen = max(0, length - (self.starts[at + 1] - 1 - row))
                scores = torch.einsum("hd,hkd->hk", queries[row], keys[:, :seen]) * SCALE
                out[row] = torch.einsum("hk,hkd->hd", scores.softmax(1), values[:, :seen])
        return out


def random_requests(chance, page, most=12):
    """Tenants, versions of a corpus with one head, conversations, strangers, and padding."""

    def stretch(name, least, most):
        return name, -(-chance.randint(least, most) // page)

    head, other = stretch("head", 1, 400), stretch("other", 200, 600)
    old, new = (head, stretch("old", 1, 400)), (head, stretch("new", 1, 400))
    beginnings = [old, old, new, (other,), (other, stretch("turn", 1, 300)), (head,), ()]
    requests = []
    for _ in range(chance.randint(1, most)):
        rows = chance.choice([1, 1, 1, 2, 5, 19])
        own = rows + chance.choice([0, 0, page - 1, page, chance.randrange(200)])
        requests.append(Request(chance.choice(beginnings), own, rows))
    return requests + [PADDING] * chance.randrange(3)
