"""From vLLM's metadata and KV to the passes that our kernels take."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cagserver.kernels.grouping import Grouping
from cagserver.kernels.plan import END, Attend, PagedKv, Pass, Runs

_TILE_ROWS = 128
"""About as many rows of queries as a card computes in the time that it takes to read their keys."""
_LONG_PREFILL = 512
"""Tokens of one request in a step. So many share their reading already, in vLLM's tuned kernels."""


class Plan(NamedTuple):
    own: Runs
    shared: Runs | None
    places: tuple[Tensor, Tensor] | None = None
    """Each row's page and its place there, if we store KV."""


class Sharing:
    """On a card. vLLM stores the KV, so each step may take its kernels or ours."""

    stores_kv = False

    def __init__(self, attend: Attend, grouping: Grouping, group: int) -> None:
        self._attend, self._grouping, self._group = attend, grouping, group

    def plan_if_faster(self, step: Any, capturing: bool) -> Plan | None:
        """None leaves the step to vLLM. A graph that we are already in finds its plan even so."""
        if step.causal is not True or not 0 < step.num_actual_tokens <= self._grouping.most_rows:
            return None
        plan = self.plan(step)
        gains = step.num_reqs > 1 and (capturing or not self._is_mostly_long_prefill(step))
        return plan if gains else None

    def plan(self, step: Any) -> Plan:
        """`step` is vLLM's `CommonAttentionMetadata`."""
        own, shared = self._grouping.plan(
            step.block_table_tensor,
            step.query_start_loc[: step.num_reqs + 1],
            step.seq_lens[: step.num_reqs],
            step.num_actual_tokens,
            step.max_query_len,
            step.max_seq_len,
        )
        return Plan(own, shared)

    def attend(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        plan: Plan,
        output: Tensor,
    ) -> None:
        rows, kv = len(plan.own.entries), self.paged(layer, cache)
        query = query[:rows]
        if plan.places:
            store(kv, plan.places, key[:rows], value[:rows])
        if query.dtype != output.dtype:  # rounded to fp8, for vLLM's kernels
            query = query.to(output.dtype)
            query.view(rows, layer.num_kv_heads, -1).mul_(layer._q_scale.view(-1, 1))
        shared = Pass(kv, plan.shared) if plan.shared else None
        self._attend(query, Pass(kv, plan.own), shared, layer.impl.scale, output[:rows])

    def paged(self, layer: Any, cache: Tensor) -> PagedKv:
        """vLLM's cache is [pages, KV heads, page size, a key and then its value]."""
        if cache.itemsize > 1:
            keys, values = cache.chunk(2, -1)
            return PagedKv(keys, values)
        keys, values = cache.view(torch.uint8).chunk(2, -1)
        heads = layer.num_kv_heads
        return PagedKv(keys, values, (layer._k_scale.expand(heads), layer._v_scale.expand(heads)))

    def _is_mostly_long_prefill(self, step: Any) -> bool:
        widths, known = np.diff(step.query_start_loc_cpu.numpy()), step.seq_lens_cpu_upper_bound
        lengths = step.max_seq_len if known is None else known.numpy()
        work = np.ceil(widths * self._group / _TILE_ROWS) * lengths
        return bool(2 * work[widths > _LONG_PREFILL].sum() > work.sum())


class CpuSharing(Sharing):
    """vLLM orders a page's keys to suit the processor, so here we store them, and run each step."""

    stores_kv = True

    def __init__(self, attend: Attend, grouping: Grouping, group: int, page_size: int) -> None:
        super().__init__(attend, grouping, group)
        self._page_size = page_size

    def plan_if_faster(self, step: Any, capturing: bool) -> Plan:
        if step.causal is not True:
            raise RuntimeError("Shared attention on a CPU takes only causal steps.")
        return self.plan(step)

    def plan(self, step: Any) -> Plan:
        own, shared, _ = super().plan(step)
        shares = shared and shared.entries[:, END].any()
        slots = step.slot_mapping[: step.num_actual_tokens]
        return Plan(own, shared if shares else None, self.places(slots))

    def places(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        slots = slots.clamp(min=0)  # padding goes to the page that vLLM never hands out
        return slots // self._page_size, slots % self._page_size

    def paged(self, layer: Any, cache: Tensor) -> PagedKv:
        keys, values = cache.view(*cache.shape[:2], 2, self._page_size, -1).unbind(2)
        return PagedKv(keys, values)


def store(kv: PagedKv, places: tuple[Tensor, Tensor], keys: Tensor, values: Tensor) -> None:
    pages, within = places
    kv.keys[pages, :, within], kv.values[pages, :, within] = keys, values
