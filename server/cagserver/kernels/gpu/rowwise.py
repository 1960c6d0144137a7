"""Each function of the plain `rowwise` module as one kernel."""

# Triton reads a kernel's annotations itself, and is not installed where types are checked.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from cagserver.kernels.rowwise import Norm

_HEADS_AT_ONCE = 8
_GATES_AT_ONCE = 1024


def add_and_norm(hidden: Tensor, change: Tensor, norm: Norm) -> Tensor:
    rows, width = hidden.shape
    normed = torch.empty_like(hidden)
    _add_and_norm[(rows,)](
        hidden, change.contiguous(), norm.weight, normed, norm.epsilon,
        width, triton.next_power_of_2(width), num_warps=8, enable_fp_fusion=True,
    )  # fmt: skip
    return normed


def rotate(
    heads: Tensor, cos: Tensor, sin: Tensor, norm_weights: Tensor | None, epsilon: float
) -> Tensor:
    rows, count, size = heads.shape
    _rotate[rows, triton.cdiv(count, _HEADS_AT_ONCE)](
        heads, cos.contiguous(), sin.contiguous(), norm_weights, epsilon,
        heads.stride(0), count, size, _HEADS_AT_ONCE, enable_fp_fusion=True,
    )  # fmt: skip
    return heads


def gate(gate_and_up: Tensor) -> Tensor:
    rows, width = len(gate_and_up), gate_and_up.shape[1] // 2
    gated = gate_and_up.new_empty(rows, width)
    _gate[rows, triton.cdiv(width, _GATES_AT_ONCE)](
        gate_and_up, gated, width, _GATES_AT_ONCE, enable_fp_fusion=True
    )
    return gated


@triton.jit
def _add_and_norm(hidden, change, weight, normed, epsilon, WIDTH: tl.constexpr, TILE: tl.constexpr):
    column = tl.arange(0, TILE)
    at, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
    weights = tl.load(weight + column, inside)
    row = tl.load(hidden + at, inside, 0.0).to(tl.float32) + tl.load(change + at, inside, 0.0)
    tl.store(hidden + at, row, inside)
    tl.store(normed + at, row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon) * weights, inside)


@triton.jit
def _rotate(
    heads, cos, sin, norm_weights, epsilon,
    row_stride, COUNT: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    column, inside = tl.arange(0, SIZE // 2)[None, :], head < COUNT
    low = head * SIZE + column
    high = low + SIZE // 2
    heads += row * row_stride
    # Both halves turn by the same angles.
    angle = row * SIZE + SIZE // 2 + column
    cosine, sine = tl.load(cos + angle), tl.load(sin + angle)
    x = tl.load(heads + low, inside, 0.0).to(tl.float32)
    y = tl.load(heads + high, inside, 0.0).to(tl.float32)
    if norm_weights is not None:
        factor = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / SIZE + epsilon)
        x *= factor * tl.load(norm_weights + low, inside)
        y *= factor * tl.load(norm_weights + high, inside)
    tl.store(heads + low, x * cosine - y * sine, inside)
    tl.store(heads + high, y * cosine + x * sine, inside)


@triton.jit
def _gate(gate_and_up, gated, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = column < WIDTH
    gates = tl.load(gate_and_up + 2 * row * WIDTH + column, inside).to(tl.float32)
    up = tl.load(gate_and_up + (2 * row + 1) * WIDTH + column, inside)
    tl.store(gated + row * WIDTH + column, gates * tl.sigmoid(gates) * up, inside)
