"""A second copy of a prefix's KV, laid out as a CPU's products read it.

A plain product lays its right side out again on every call, which for a few rows takes as long as
the product. Packed, the keys and values are the weights of two linear layers.

The first of these also does the softmax's work. Far below zero the logistic function is the
exponential, to within rounding, and oneDNN applies it to the float32 sums as it writes them. So the
scores are lowered by a constant, in place of each row's largest, and are never read again.
"""

import math
import weakref

import torch
from torch import Tensor

from cagserver.engines.embedded.kv import KvShape, keys_and_values
from cagserver.engines.embedded.network.linear import can_pack, pack, packed_product

_SHIFT = 46.0
"""In bfloat16 this suits rows whose log-sum-exp is from -24 to 39."""
_LEAST_TOTAL = math.exp(-70)
"""Below this, weights that count could be too small for the dtype."""
_MOST_BYTES = 1 << 30
_SCORES = 5 << 18
"""Those held at once."""


class PackedPrefix:
    def __init__(self, block: Tensor) -> None:
        self.size = block.nbytes
        self.columns = block.shape[2]
        self.layers = {
            layer: [(pack(k), pack(v.T)) for k, v in zip(keys, values, strict=True)]
            for layer, (keys, values) in enumerate(zip(*keys_and_values(block), strict=True))
        }
        """Each head's keys and values. A layer is dropped once its scores leave the range."""


class PackedPrefixes:
    """A complete block is packed at its first use, if there is room, and the copy goes with it."""

    def __init__(self, shape: KvShape, capacity: int) -> None:
        self._copies: dict[int, PackedPrefix] = {}
        self._room = min(_MOST_BYTES, capacity * shape.token_bytes // 2)
        if not can_pack(shape.dtype, shape.device):
            self._room = 0

    def of(self, block: Tensor) -> PackedPrefix | None:
        if id(block) not in self._copies:
            if sum(copy.size for copy in list(self._copies.values())) + block.nbytes > self._room:
                return None
            self._copies[id(block)] = PackedPrefix(block)
            weakref.finalize(block, self._copies.pop, id(block))
        return self._copies[id(block)]


class PackedMerge:
    """Adds a packed prefix to results over other keys. Tensors are [heads, stacked rows, ...]."""

    def __init__(
        self, packed: PackedPrefix, length: int, queries: Tensor, out: Tensor, log_sums: Tensor
    ) -> None:
        self._layers, self._out, self._log_sums = packed.layers, out, log_sums
        self._product = packed_product()
        self._bias = queries.new_full((packed.columns,), -_SHIFT, dtype=torch.float32)
        self._bias[length:] = -torch.inf
        self._lowering = log_sums.new_tensor(math.exp(-_SHIFT), dtype=torch.float32)
        self._most_total = torch.finfo(queries.dtype).eps / 4
        self._totals, self._weighed = log_sums.new_empty(log_sums.shape), out.new_empty(out.shape)
        self._weighed_rows = self._weighed.flatten(0, 1)
        pieces = -(-queries.shape[1] // max(1, _SCORES // packed.columns))
        self._pieces = [
            (head, *piece)
            for head, (rows, totals) in enumerate(zip(queries, self._totals[..., 0], strict=True))
            for piece in zip(rows.chunk(pieces), totals.chunk(pieces), strict=True)
        ]

    def __call__(self, layer: int) -> bool:
        """Returns whether it could. If not, the results are as they were."""
        if (heads := self._layers.get(layer)) is None:
            return False
        weighed = []
        for head, queries, totals in self._pieces:
            keys, values = heads[head]
            weights = self._product(queries, keys, self._bias, "sigmoid", [], "")
            torch.sum(weights, -1, out=totals)
            weighed.append(self._product(weights, values, None, "none", [], ""))
        torch.cat(weighed, out=self._weighed_rows)
        own = self._log_sums.exp().mul_(self._lowering)
        least, most = map(float, self._totals.add_(own).aminmax())
        # NaN passes, since no other way would mend it.
        if least < _LEAST_TOTAL or most > self._most_total:
            del self._layers[layer]
            return False
        torch.div(self._weighed.addcmul_(self._out, own), self._totals, out=self._out)
        return True
