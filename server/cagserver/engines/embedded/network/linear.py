"""Linear layers, joined where they share an input and laid out once for the processor.

torch has no public way to lay a weight out once. These operators are the ones that its compiler
emits, and are why `pyproject.toml` caps its version.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

_TYPICAL_ROWS = 32


class PackedLinear:
    """The outputs of several layers, side by side, from one product."""

    def __init__(self, *layers: nn.Linear) -> None:
        self._weight = layers[0].weight.detach()
        if len(layers) > 1:
            self._weight = torch.cat([layer.weight for layer in layers])
        self._bias = None
        if layers[0].bias is not None:
            self._bias = torch.cat([layer.bias for layer in layers])
        self._product: Callable[..., Tensor] | None = None
        if _can_pack(self._weight.dtype, self._weight.device):
            operators = torch.ops.mkldnn
            self._weight = operators._reorder_linear_weight(
                self._weight.contiguous(), _TYPICAL_ROWS
            )
            # The operator's Python wrapper only passes the call on, hundreds of times a step.
            self._product = operators._linear_pointwise.default._op

    def __call__(self, rows: Tensor) -> Tensor:
        if self._product is None:
            return functional.linear(rows, self._weight, self._bias)
        # The last three are an activation's name, numbers and algorithm.
        return self._product(rows, self._weight, self._bias, "none", [], "")


def _can_pack(dtype: torch.dtype, device: torch.device) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32
