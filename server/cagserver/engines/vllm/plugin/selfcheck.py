"""Before a layer takes our attention, it must agree with vLLM's own, on random KV of its shape."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

from cagserver.engines.vllm.plugin.sharing import CpuSharing, Sharing, store
from cagserver.kernels.agreement import require_close
from cagserver.kernels.gpu.graphs import Capture

_FP8_TOLERANCE = 0.12
"""With fp8 KV, some of vLLM's kernels also round the weights of keys to three bits."""
_ROWS = (2, 4, 8, 16, 32, 64, 128, 256, 384)
"""Kernels choose their tiles by the rows, so this also compiles them before the first request."""
_PREFIX_TOKENS = 320
_TENANTS = (0, 0, 1, 2, 1, 0)
"""Of each request. Two tenants have several, and one request shares nothing."""


@torch.inference_mode()
def check(
    sharing: Sharing,
    layer: Any,
    config: Any,
    build_stock: Callable[..., Any],
    capture: Capture | None,
) -> None:
    """Raises if they differ. The layer must not have taken `sharing` yet."""
    scratch = _Scratch(sharing, layer, config)
    limit = {"tolerance": _FP8_TOLERANCE} if layer.kv_cache.itemsize == 1 else {}
    for widths in scratch.batches():
        step = scratch.step(widths)
        query, key, value = scratch.rows(step)
        expected = torch.zeros_like(query, dtype=layer.dtype)
        served = torch.full_like(expected, torch.nan)
        layer.impl.forward(layer, query, key, value, scratch.stock, build_stock(0, step), expected)
        sharing.attend(layer, query, key, value, scratch.ours, sharing.plan(step), served)
        require_close("attention", served, expected, **limit)
        if capture and len(widths) > 2:
            _check_graph(sharing, layer, scratch, widths, query, served, capture)


def _check_graph(
    sharing: Sharing,
    layer: Any,
    scratch: "_Scratch",
    widths: list[int],
    query: Tensor,
    expected: Tensor,
    capture: Capture,
) -> None:
    """As vLLM does it: captured on a table of zeros, and replayed with a request as padding."""
    served, step = torch.zeros_like(expected), scratch.step(widths)
    step.block_table_tensor.zero_()
    plan = sharing.plan(step)
    replay = capture(lambda: sharing.attend(layer, query, query, query, scratch.ours, plan, served))
    sharing.plan(scratch.step([*widths[:-1], 0], padding=widths[-1]))
    served.fill_(torch.nan)
    replay()
    require_close("a graph", served[: -widths[-1]], expected[: -widths[-1]])


class _Scratch:
    """Requests on KV of their own, which has the layer's order in memory."""

    def __init__(self, sharing: Sharing, layer: Any, config: Any) -> None:
        self._sharing, self._layer = sharing, layer
        real, window = layer.kv_cache, config.model_config.max_model_len
        self._page, self._device = real.shape[2], real.device
        self._tenants = _TENANTS[: config.scheduler_config.max_num_seqs]
        self._most_rows = min(config.scheduler_config.max_num_batched_tokens, window // 4)
        shared = min(-(-_PREFIX_TOKENS // self._page), window // 2 // self._page)
        own = -(-(min(_ROWS[-1], self._most_rows) + 16) // self._page)
        self._computed = [shared * self._page + 1 + 2 * at for at in range(len(self._tenants))]

        self._chance = torch.Generator().manual_seed(0)
        pages = 1 + torch.randperm(len(_TENANTS) * (shared + own), generator=self._chance)
        self._pages = pages.view(len(_TENANTS), -1)[: len(self._tenants)]
        self._pages[:, :shared] = self._pages[list(self._tenants), :shared]
        # Some of vLLM's kernels read its rows eight pages at a time.
        self._pages = torch.nn.functional.pad(self._pages, (0, -(shared + own) % 8))
        self._table = torch.zeros_like(self._pages, dtype=torch.int32, device=self._device)

        slots = torch.arange((1 + len(pages)) * self._page, device=self._device)
        self._keys, self._values = (self._drawn(len(slots), layer.num_kv_heads) for _ in range(2))
        order = sorted(range(4), key=real.stride, reverse=True)
        shape = 1 + len(pages), *real.shape[1:]
        self.stock = self.ours = torch.empty_permuted(
            shape, order, dtype=real.dtype, device=self._device
        )
        layer.impl.do_kv_cache_update(layer, self._keys, self._values, self.stock, slots)
        if isinstance(sharing, CpuSharing):
            self.ours = torch.empty_like(self.stock)
            store(sharing.paged(layer, self.ours), sharing.places(slots), self._keys, self._values)

    def batches(self) -> Iterator[list[int]]:
        """Each request's rows. Answers come before questions, as some backends expect."""
        for rows in sorted({min(rows, self._most_rows) for rows in _ROWS}):
            requests = min(rows, len(self._tenants))
            yield [1] * (requests - 1) + [rows - requests + 1]

    def step(self, widths: list[int], padding: int = 0) -> Any:
        counts, table = torch.tensor(widths), self._table[: len(widths)]
        starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()
        lengths = ((torch.tensor(self._computed[: len(widths)]) + counts) * (counts > 0)).int()
        table.copy_(self._pages[: len(widths)])
        slots = [
            int(self._pages[request, place // self._page]) * self._page + place % self._page
            for request, width in enumerate(widths)
            for place in range(self._computed[request], self._computed[request] + width)
        ]
        return CommonAttentionMetadata(
            query_start_loc=starts.to(self._device),
            query_start_loc_cpu=starts,
            seq_lens=lengths.to(self._device),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(widths),
            num_actual_tokens=sum(widths) + padding,
            max_query_len=max(widths),
            max_seq_len=int(lengths.max()),
            block_table_tensor=table,
            slot_mapping=torch.tensor(slots + [-1] * padding, device=self._device),
        )

    def rows(self, step: Any) -> tuple[Tensor, Tensor, Tensor]:
        layer, slots = self._layer, step.slot_mapping
        # Large scores give a few keys most of the weight, so that each of them matters.
        query = self._drawn(len(slots), layer.num_heads) * (
            2 * layer.head_size**-0.5 / layer.impl.scale
        )
        if self.stock.itemsize == 1:
            # Some backends are given queries in fp8, and others round them so themselves.
            scale = layer._q_scale.view(-1, 1)
            by_head = query.view(len(slots), layer.num_kv_heads, -1) / scale
            by_head = by_head.clamp(-448, 448).to(torch.float8_e4m3fn)
            if layer.query_quant is None:
                by_head = (by_head.float() * scale).to(layer.dtype)
            query = by_head.view(query.shape)
        return query, self._keys[slots], self._values[slots]

    def _drawn(self, rows: int, heads: int) -> Tensor:
        drawn = torch.randn(rows, heads, self._layer.head_size, generator=self._chance)
        return drawn.to(self._device, self._layer.dtype)
