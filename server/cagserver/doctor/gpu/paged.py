"""A decode step over KV that is paged as vLLM's is, with any attention in its layers."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cagserver.engines.embedded.attention.kernels import Kernels
from cagserver.engines.embedded.kv import KvShape
from cagserver.engines.embedded.step import ForwardBatch, Network
from cagserver.kernels.grouping import Grouping
from cagserver.kernels.plan import FIRST, Attend, PagedKv, Pass, Runs

Layer = Callable[[Tensor, PagedKv, float, Tensor], None]
"""One layer's attention. It takes queries, KV, the scale of scores, and the tensor to fill."""


@dataclass(frozen=True)
class Case:
    tenants: int
    prefix: int
    """The tokens of each tenant's corpus."""
    requests: int
    own: int
    """The tokens that each request has after it, the newest included."""

    @property
    def length(self) -> int:
        return self.prefix + self.own


class PagedBatch:
    """Random KV on scattered pages. Tenants take turns, as vLLM does not sort requests by them."""

    def __init__(self, shape: KvShape, case: Case, page: int) -> None:
        self.case, device = case, shape.device
        whole = case.prefix // page
        own = -(-case.length // page) - whole
        counts = [case.tenants * whole, case.requests * own]
        corpora, rest = torch.randperm(sum(counts), device=device).split(counts)
        self.starts = torch.arange(case.requests + 1, dtype=torch.int32, device=device)
        corpora = corpora.view(case.tenants, whole)[self.starts[:-1] % case.tenants]
        self.table = torch.cat([corpora, rest.view(case.requests, own)], 1).int()
        self.lengths = torch.full_like(self.starts[1:], case.length)
        self._slots = self.table[:, -1].long() * page + (case.length - 1) % page
        size = sum(counts), page, shape.heads, 2, shape.head_size
        self._layers = [
            torch.randn(size, dtype=shape.dtype, device=device) for _ in range(shape.layers)
        ]
        self._grouping = Grouping(page, case.requests, whole + own, device)

    def kv(self, layer: int) -> PagedKv:
        keys, values = self._layers[layer].transpose(1, 2).unbind(3)
        return PagedKv(keys, values)

    def store(self, layer: int, kv: Tensor) -> None:
        by_head = kv.unflatten(1, (2, -1)).transpose(1, 2)
        self._layers[layer].flatten(0, 1).index_copy_(0, self._slots, by_head)

    def plan(self) -> tuple[Runs, Runs]:
        case = self.case
        return self._grouping.plan(
            self.table, self.starts, self.lengths, case.requests, 1, case.length
        )


def shared_layer(batch: PagedBatch, attend: Attend) -> Layer:
    own, shared = batch.plan()
    return lambda queries, kv, *rest: attend(queries, Pass(kv, own), Pass(kv, shared), *rest)


def unshared_layer(batch: PagedBatch, attend: Attend) -> Layer:
    """As general servers work: each request reads the one copy of its prefix by itself."""
    own, _ = batch.plan()
    whole = Runs(own.table, own.entries.clone(), own.most_rows, own.most_keys)
    whole.entries[:, FIRST] = 0
    return lambda queries, kv, *rest: attend(queries, Pass(kv, whole), None, *rest)


def vllm_layer(batch: PagedBatch) -> Layer:
    """vLLM's FlashAttention, called as its backend calls it within a graph."""
    from vllm.v1.attention.backends.fa_utils import flash_attn_varlen_func, get_flash_attn_version

    version = get_flash_attn_version(head_size=batch.kv(0).keys.shape[3])

    def attend(queries: Tensor, kv: PagedKv, scale: float, out: Tensor) -> None:
        flash_attn_varlen_func(
            q=queries, k=kv.keys.transpose(1, 2), v=kv.values.transpose(1, 2), out=out,
            cu_seqlens_q=batch.starts, max_seqlen_q=1,
            seqused_k=batch.lengths, max_seqlen_k=batch.case.length,
            softmax_scale=scale, causal=True, block_table=batch.table,
            fa_version=version, num_splits=32 if version == 3 else 0,
        )  # fmt: skip

    return attend


class PagedStep:
    """The whole network, in a graph if the kernels have them. Planning is left to the caller."""

    def __init__(self, network: Network, kernels: Kernels, batch: PagedBatch, layer: Layer) -> None:
        self._network, self._batch, self._layer = network, batch, layer
        rows = batch.starts[:-1].long()
        # Kept, as a graph holds no more than the addresses of its tensors.
        self._inputs = rows, batch.lengths.long() - 1, rows
        self._rowwise = kernels.rowwise
        self._replay = kernels.capture(self._forward) if kernels.capture else None

    def __call__(self) -> None:
        (self._replay or self._forward)()

    def _forward(self) -> None:
        self._network(ForwardBatch(*self._inputs, self, self._rowwise))

    def store(self, layer: int, kv: Tensor) -> None:
        self._batch.store(layer, kv)

    def attend(self, layer: int, queries: Tensor, scale: float, *, wanted: bool = False) -> Tensor:
        out = torch.empty_like(queries, memory_format=torch.contiguous_format)
        self._layer(queries, self._batch.kv(layer), scale, out)
        return out.flatten(1)
