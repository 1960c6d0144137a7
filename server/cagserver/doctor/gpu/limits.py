"""The least time that a device's measured bandwidth and FLOP/s leave for a step."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from cagserver.engines.embedded.kv import KvShape
from cagserver.engines.embedded.network.linear import PackedLinear


def seconds(work: Callable[[], object], device: torch.device, repeats: int) -> list[float]:
    """The times of several runs, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return times[1:]


@dataclass(frozen=True)
class Machine:
    bytes_per_second: float
    flops: float

    @classmethod
    @torch.inference_mode()
    def measure(cls, dtype: torch.dtype, device: torch.device, size: int) -> "Machine":
        """By a sum over 128 bytes for each cell, and a product, of a square of this size."""
        memory = torch.empty(32 * size * size, device=device).fill_(1.1)
        product = PackedLinear(torch.nn.Linear(size, size, bias=False, dtype=dtype, device=device))
        rows = torch.randn(size, size, dtype=dtype, device=device)
        return cls(
            memory.nbytes / min(seconds(memory.sum, device, 8)),
            2 * size**3 / min(seconds(lambda: product(rows), device, 8)),
        )

    def __str__(self) -> str:
        return f"{self.bytes_per_second / 1e9:,.0f} GB/s, {self.flops / 1e9:,.0f} GFLOP/s"


@dataclass(frozen=True)
class WeightSizes:
    """How many a step multiplies by."""

    body: int
    head: int
    value_bytes: float | None = None
    """Unless it is the dtype's."""

    @classmethod
    def of(cls, model: Any) -> "WeightSizes":
        body = sum(weight.numel() for weight in model.get_decoder().layers.parameters())
        return cls(body, model.get_output_embeddings().weight.numel())


@dataclass(frozen=True)
class StepWork:
    prefix: int
    requests: int
    earlier: int
    """The tokens that each request holds after the prefix."""
    rows: int = 1
    wanted: int = 1


def floors(
    machine: Machine, weights: WeightSizes, shape: KvShape, load: StepWork
) -> tuple[float, float]:
    """Seconds to read the weights and the KV once, and seconds to do the matrix products."""
    kv_bytes = (load.prefix + load.requests * load.earlier) * shape.token_bytes
    read = (weights.body + weights.head) * (weights.value_bytes or shape.dtype.itemsize) + kv_bytes
    keys = load.prefix + load.earlier
    attended = keys * shape.layers * 2 * shape.heads * shape.group * shape.head_size
    products = load.requests * (load.rows * (weights.body + attended) + load.wanted * weights.head)
    return read / machine.bytes_per_second, 2 * products / machine.flops
