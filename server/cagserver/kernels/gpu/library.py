"""Attention by torch's own kernels, and CUDA graphs."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from cagserver.kernels.parts import Attended, Sequences

Work = Callable[[], None]


def flash(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """-> [rows, heads, size] and [rows, heads]. It cuts up the keys if the rows are few."""
    out, log_sums, *_ = torch.ops.aten._flash_attention_forward.default(
        queries[None], keys[None], values[None], None, None, len(queries), len(keys),
        0.0, False, False, scale=scale,
    )  # fmt: skip
    return out[0], log_sums[0].T


def shared(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Attended:
    return _unstack(*flash(_stack(queries, keys), keys, values, scale), len(queries))


def own(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, sequences: Sequences
) -> Attended:
    # One token needs no causal mask, so its heads can be stacked for its own keys too.
    causal, slots = sequences.most_rows > 1, sequences.slots
    rows = queries.contiguous() if causal else _stack(queries, keys)
    height = len(rows) // len(queries)
    # Told of one row at most, the kernel regroups the heads and lays log_sums out otherwise.
    most_rows = max(2, sequences.most_rows * height)
    out, log_sums, *_ = torch.ops.aten._flash_attention_forward.default(
        rows, keys.index_select(0, slots), values.index_select(0, slots),
        (sequences.row_bounds * height).int(), sequences.key_bounds.int(), most_rows, len(slots),
        0.0, causal, False, scale=scale,
    )  # fmt: skip
    return _unstack(out, log_sums.T, len(queries))


def _stack(queries: Tensor, keys: Tensor) -> Tensor:
    """As rows, the query heads of a KV head share their reading of it."""
    by_group: Tensor = queries.unflatten(1, (keys.shape[1], -1)).transpose(1, 2)
    return by_group.contiguous().flatten(0, 1)


def _unstack(out: Tensor, log_sums: Tensor, rows: int) -> Attended:
    out, log_sums = (
        part.unflatten(0, (rows, -1)).transpose(1, 2).contiguous().flatten(1, 2)[None]
        for part in (out, log_sums)
    )
    return out, log_sums


class CudaGraphs:
    """Captures work, which must give the same result when done twice, and returns its replay."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def __call__(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        # Graphs share their working memory, but its pool ends with the last of them.
        sibling = next(iter(self._graphs), None)
        pool = None if sibling is None else sibling.pool()
        torch.cuda.synchronize(self._stream.device)
        with torch.cuda.stream(self._stream):
            work()  # libraries set themselves up for each stream, which a capture does not allow
            self._stream.synchronize()
            # Other threads, such as the one that writes snapshots, may go on using the card.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        self._graphs.add(graph)
        return graph.replay
