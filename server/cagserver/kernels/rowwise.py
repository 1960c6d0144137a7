"""What a layer does to each row between its matrix products, in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


class Norm:
    def __init__(self, weight: Tensor, epsilon: float) -> None:
        self.weight = weight.detach().clone()
        self.epsilon = epsilon
        # On a CPU, torch's own is nine operations. float16 lacks the range for the short way.
        self._by_length = weight.device.type == "cpu" and weight.dtype != torch.float16
        if self._by_length:
            self._least = weight.new_tensor([(epsilon * len(weight)) ** 0.5])
            self._scaled = self.weight * len(weight) ** 0.5

    def __call__(self, rows: Tensor) -> Tensor:
        if self._by_length:
            lengths: Tensor = torch.linalg.vector_norm(rows, 2, -1, True)
            return torch.div(rows, lengths.hypot_(self._least)).mul_(self._scaled)
        return functional.rms_norm(rows, self.weight.shape, self.weight, self.epsilon)


def add_and_norm(hidden: Tensor, change: Tensor, norm: Norm) -> Tensor:
    """The sum stays in `hidden`: [rows, width]."""
    return norm(hidden.add_(change))


def rotate(
    heads: Tensor, cos: Tensor, sin: Tensor, norm_weights: Tensor | None, epsilon: float
) -> Tensor:
    """In place: [rows, heads, size] by [rows, 1, size]. The first half of `sin` is negated."""
    size = heads.shape[2]
    if norm_weights is not None:
        torch.mul(functional.rms_norm(heads, (size,), None, epsilon), norm_weights, out=heads)
    swapped = heads.roll(size // 2, -1)
    return heads.mul_(cos).addcmul_(swapped, sin)


def gate(gate_and_up: Tensor) -> Tensor:
    gates, up = gate_and_up.chunk(2, -1)
    return functional.silu(gates).mul_(up)


@dataclass(frozen=True)
class Rowwise:
    """These functions, or kernels that do the same."""

    add_and_norm: Callable[[Tensor, Tensor, Norm], Tensor] = add_and_norm
    rotate: Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Tensor] = rotate
    gate: Callable[[Tensor], Tensor] = gate
