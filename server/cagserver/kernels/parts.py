"""Attention in parts that can be merged: what kernels take and give, and their plain twins.

Queries are [rows, query heads, size]. Keys and values are [keys, heads, size]. Only the last
dimension must be contiguous.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Attended = tuple[Tensor, Tensor]
"""For each piece of the keys, the result and the log-sum-exp of its scores, both contiguous:
[pieces, rows, query heads, size], and [pieces, rows, query heads] in float32."""


@dataclass(frozen=True, slots=True)
class Sequences:
    """Sequences laid end to end. The tensors are on the device, so a graph can vary them."""

    slots: Tensor
    """Where each of their keys is."""
    firsts: Tensor
    ends: Tensor
    """A row sees the keys of `slots[first:end]`."""
    row_bounds: Tensor
    key_bounds: Tensor
    """The same, by sequence: its rows are its last keys, and see none after their own."""
    most_rows: int


Store = Callable[[Tensor, Tensor, Tensor], None]
Shared = Callable[[Tensor, Tensor, Tensor, float], Attended]
"""Every row attends to every key."""
Own = Callable[[Tensor, Tensor, Tensor, float, Sequences], Attended]
Merge = Callable[[Attended, Attended | None], Tensor]
"""-> [rows, query heads * size]"""


def plain_store(pool: Tensor, slots: Tensor, kv: Tensor) -> None:
    pool.index_copy_(0, slots, kv)


def plain_shared(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, hidden: Tensor | None = None
) -> Attended:
    group = queries.shape[1] // keys.shape[1]
    keys, values = (part.float().repeat_interleave(group, 1) for part in (keys, values))
    scores = scale * torch.einsum("rhs,khs->rhk", queries.float(), keys)
    if hidden is not None:
        scores.masked_fill_(hidden[:, None], -torch.inf)
    out = torch.einsum("rhk,khs->rhs", scores.softmax(-1), values)
    return out.to(queries.dtype).contiguous()[None], scores.logsumexp(-1).contiguous()[None]


def plain_own(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, sequences: Sequences
) -> Attended:
    places = torch.arange(len(sequences.slots), device=keys.device)
    hidden = (places < sequences.firsts[:, None]) | (places >= sequences.ends[:, None])
    keys, values = keys[sequences.slots], values[sequences.slots]
    # A mask hides a key that overflowed, but no weight of zero hides such a value.
    return plain_shared(queries, keys + 0 * values, values.nan_to_num(), scale, hidden)


def plain_merge(first: Attended, second: Attended | None) -> Tensor:
    outs, log_sums = map(torch.cat, zip(first, second, strict=True)) if second else first
    return (outs * log_sums.softmax(0)[..., None]).sum(0).to(outs.dtype).flatten(1)
