"""Linear layers, joined where they share an input and laid out once for the processor."""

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
        self._packed = _can_pack(self._weight)
        if self._packed:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _TYPICAL_ROWS)
            self._product = torch.ops.mkldnn._linear_pointwise.default

    def __call__(self, rows: Tensor) -> Tensor:
        if not self._packed:
            return functional.linear(rows, self._weight, self._bias)
        out: Tensor = self._product(rows, self._weight, self._bias, "none", [], "")
        return out


def _can_pack(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32
