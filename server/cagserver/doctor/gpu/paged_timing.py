"""Our attention on paged KV, timed beside the embedded engine's step and vLLM's own kernel."""

import math
import statistics
from collections.abc import Callable
from functools import partial

import torch

from cagserver.doctor.gpu.limits import seconds
from cagserver.doctor.gpu.models import QUESTION_TOKENS, Scale
from cagserver.doctor.gpu.paged import (
    Case,
    Layer,
    PagedBatch,
    PagedStep,
    shared_layer,
    unshared_layer,
    vllm_layer,
)
from cagserver.engines.embedded.attention.kernels import PLAIN, Kernels, kernels_for
from cagserver.engines.embedded.attention.selfcheck import first_sound
from cagserver.engines.embedded.kv import KvShape, SlotPool
from cagserver.engines.embedded.network.loading import build_network
from cagserver.engines.embedded.runner import KernelRunner
from cagserver.engines.embedded.step import Network, Span, WholeNetwork
from cagserver.errors import first_line
from cagserver.kernels.agreement import TOLERANCE, worst_error

_TENANTS = 4
_PAGES = (16, 128)
"""vLLM's default, and one that the copy engine of a large card can fetch."""
_HEADER = (
    f"{'tenants':>7}{'prefix':>8}{'page':>5}{'paged':>8}{'planning':>9}{'embedded':>9}"
    f"{'unshared':>9}{'vLLM':>10}{'x embedded':>11}{'speed-up':>10}{'error':>8}"
)


@torch.inference_mode()
def time_paged(scale: Scale, name: str) -> bool:
    """Whether our attention was right. No time can fail it."""
    requests, tokens = max(scale.requests[-1], 2 * _TENANTS), scale.prefixes[-1]
    print(f"\n{name}'s shape on paged KV, {requests} requests: milliseconds for a step")
    network = build_network(scale.model(name))
    assert not isinstance(network, WholeNetwork)
    kernels = first_sound(network, scale.kernels or kernels_for(network.shape))
    if kernels is PLAIN:
        print("FAILED: no kernels passed the engine's own check.")
        return False
    print(f"Path: {kernels.name}.\n{_HEADER}")
    table, sound = _Table(scale, network, kernels), True
    for tenants in (1, _TENANTS):
        case = Case(tenants, tokens // tenants, requests, QUESTION_TOKENS + scale.steps // 2)
        try:
            embedded = table.time_embedded(case)
            for page in _PAGES:
                sound &= table.print_row(case, page, embedded)
        except torch.OutOfMemoryError:
            print(f"{tenants:7}{case.prefix:8,} tokens do not fit on this card.")
    if table.why_not_vllm:
        print(f"vLLM's kernel was not timed: {table.why_not_vllm}")
    return sound


class _Table:
    def __init__(self, scale: Scale, network: Network, kernels: Kernels) -> None:
        self.why_not_vllm: str | None = None
        self._scale, self._network, self._kernels = scale, network, kernels

    def time_embedded(self, case: Case) -> float:
        shape = self._network.shape
        pool = SlotPool(shape, case.requests * case.own)
        # A card multiplies zeros faster, as they take less power.
        blocks = [shape.new_block(case.prefix).normal_() for _ in range(case.tenants)]
        spans = [
            Span("", [token], block, case.prefix, pool.take(case.own), 1)
            for block in blocks
            for token in range(case.requests // case.tenants)
        ]
        return self._milliseconds(partial(KernelRunner(self._network, pool, self._kernels), spans))

    def print_row(self, case: Case, page: int, embedded: float) -> bool:
        batch, attend = PagedBatch(self._network.shape, case, page), self._kernels.attend
        ours = shared_layer(batch, attend)
        error = _error(self._network.shape, batch, ours)
        step = self._step(batch, ours)
        paged, planning = self._milliseconds(batch.plan, step), self._milliseconds(batch.plan)
        unshared = self._milliseconds(self._step(batch, unshared_layer(batch, attend)))
        theirs = self._time_vllm(batch)
        vllm, gain = (f"{theirs:.2f}", f"{theirs / paged:.2f}") if theirs else ("not timed", "")
        print(
            f"{case.tenants:7}{case.prefix:8,}{page:5}{paged:8.2f}{planning:9.2f}{embedded:9.2f}"
            f"{unshared:9.2f}{vllm:>10}{paged / embedded:11.2f}{gain:>10}{error:8.4f}"
            f"  {'ok' if error <= TOLERANCE else 'FAILED'}"
        )
        return error <= TOLERANCE

    def _time_vllm(self, batch: PagedBatch) -> float | None:
        try:
            layer = vllm_layer(batch)
            if not (error := _error(self._network.shape, batch, layer)) <= TOLERANCE:
                raise ValueError(f"its attention is off by {error:.0%}")
            return self._milliseconds(self._step(batch, layer))
        except Exception as failure:
            self.why_not_vllm = first_line(failure)
            return None

    def _step(self, batch: PagedBatch, layer: Layer) -> PagedStep:
        return PagedStep(self._network, self._kernels, batch, layer)

    def _milliseconds(self, *parts: Callable[[], object]) -> float:
        """The median, which leaves out the steps that compile and capture."""
        device, repeats = self._scale.device, self._scale.steps // 2
        return 1e3 * statistics.median(seconds(lambda: [part() for part in parts], device, repeats))


def _error(shape: KvShape, batch: PagedBatch, layer: Layer) -> float:
    """Against the plain twin, which here shares nothing between requests."""
    size = batch.case.requests, shape.heads * shape.group, shape.head_size
    queries = torch.randn(size, dtype=shape.dtype, device=shape.device)
    served, expected = torch.full_like(queries, math.nan), torch.empty_like(queries)
    # Large scores give a few keys most of the weight, so that a wrong page shows.
    scale = 3 * shape.head_size**-0.5
    layer(queries, batch.kv(0), scale, served)
    unshared_layer(batch, PLAIN.attend)(queries, batch.kv(0), scale, expected)
    return worst_error(served, expected)
