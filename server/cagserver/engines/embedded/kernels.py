"""All that only a CUDA card can run, each beside a plain twin that any device can.

Attention here returns its result with the log-sum-exp of each row's scores, in float32, so that
results over different keys can be merged. Tokens come before heads, and the last dimension must be
contiguous. The keys may have fewer heads than the queries.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

Attended = tuple[Tensor, Tensor]
Dense = Callable[[Tensor, Tensor, Tensor, float], Attended]
"""[batch, rows, heads, size] and keys and values alike -> the same and [batch, heads, rows]."""
Work = Callable[[], None]


@dataclass(frozen=True, slots=True)
class Sequences:
    """Sequences laid end to end. The bounds are int32 on the device, so a graph can vary them."""

    row_bounds: Tensor
    key_bounds: Tensor
    most_rows: int
    causal: bool
    """Whether a sequence's rows are its last keys, and see none after their own."""


Ragged = Callable[[Tensor, Tensor, Tensor, float, Sequences], Attended]
"""[rows, heads, size] and keys and values alike -> the same and [heads, rows]."""


def flash_dense(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Attended:
    """It splits the keys by itself when the rows are too few to fill the card."""
    out, log_sums, *_ = torch.ops.aten._flash_attention_forward.default(
        queries, keys, values, None, None, queries.shape[1], keys.shape[1],
        0.0, False, False, scale=scale,
    )  # fmt: skip
    return out, log_sums


def flash_ragged(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, sequences: Sequences
) -> Attended:
    # Told of one row at most, the kernel regroups the heads and lays log_sums out otherwise.
    most_rows = max(2, sequences.most_rows)
    out, log_sums, *_ = torch.ops.aten._flash_attention_forward.default(
        queries, keys, values, sequences.row_bounds, sequences.key_bounds, most_rows, len(keys),
        0.0, sequences.causal, False, scale=scale,
    )  # fmt: skip
    return out, log_sums


def cudnn_dense(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Attended:
    """It uses the matrix units of Hopper and later, but is built anew for each shape."""
    by_head = [part.transpose(1, 2) for part in (queries, keys, values)]
    out, log_sums, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
        *by_head, None, True, scale=scale
    )
    return out.transpose(1, 2), log_sums.reshape(out.shape[:3])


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


def run_again(work: Work) -> Work:
    """The twin of a graph: it too sees nothing of a later step but the contents of its buffers."""
    return work


def plain_dense(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, *, causal: bool = False
) -> Attended:
    group = queries.shape[2] // keys.shape[2]
    keys, values = (part.float().repeat_interleave(group, 2) for part in (keys, values))
    scores = scale * torch.einsum("brhs,bkhs->bhrk", queries.float(), keys)
    if causal:
        scores += torch.full_like(scores, -torch.inf).triu(keys.shape[1] - queries.shape[1] + 1)
    out = torch.einsum("bhrk,bkhs->brhs", scores.softmax(-1), values)
    return out.to(queries.dtype), scores.logsumexp(-1)


def plain_ragged(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, sequences: Sequences
) -> Attended:
    out = torch.full_like(queries, torch.nan)
    log_sums = out[..., 0].T.float().clone()
    bounds = (pairwise(part.tolist()) for part in (sequences.row_bounds, sequences.key_bounds))
    for (first, end), seen in zip(*bounds, strict=True):
        assert end - first <= sequences.most_rows
        if first < end:
            own = keys[None, slice(*seen)], values[None, slice(*seen)]
            one = plain_dense(queries[None, first:end], *own, scale, causal=sequences.causal)
            out[first:end], log_sums[:, first:end] = one[0][0], one[1][0]
    return out, log_sums


@dataclass(frozen=True)
class Kernels:
    name: str
    dense: Dense
    ragged: Ragged
    wide: Dense | None = None
    """For many rows on a long prefix, in shapes that recur. It is given the keys in pieces."""
    wide_from_keys: int = 16_384
    processors: int = 1
    capture: Callable[[Work], Work] | None = None


def plain_kernels() -> Kernels:
    """The fast path's every turn on any device, slowly."""
    return Kernels("plain twins", plain_dense, plain_ragged, plain_dense, 64, 12, run_again)


def cuda_kernels(device: torch.device) -> list[Kernels]:
    """The fastest first."""
    card, graphs = torch.cuda.get_device_properties(device), CudaGraphs(device)
    flash = flash_dense, flash_ragged
    with_cudnn = Kernels(
        "cuDNN and flash attention in graphs",
        *flash,
        wide=cudnn_dense,
        processors=card.multi_processor_count,
        capture=graphs,
    )
    return [
        *([with_cudnn] if card.major >= 9 else []),
        Kernels("flash attention in graphs", *flash, capture=graphs),
        Kernels("flash attention", *flash),
    ]
