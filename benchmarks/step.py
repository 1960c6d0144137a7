"""Time the embedded engine's step beside the limit that this processor puts on it.

    python benchmarks/step.py [--model NAME] [--prefix-tokens N]

The limit is the longer of two times: reading the weights and the KV once at the measured
bandwidth, and doing the step's matrix products at the measured rate of a large one.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from cagserver.engines.embedded.attention import PortableAttention
from cagserver.engines.embedded.kv import SlotPool, keys_and_values
from cagserver.engines.embedded.linear import PackedLinear
from cagserver.engines.embedded.loading import build_network, read_model
from cagserver.engines.embedded.step import Network, Span, Step

EARLIER_TOKENS = 40
"""The question and the answer so far, which each request holds after the prefix."""
CASES = [
    # name, requests, rows of each, rows of each that need logits
    ("1 request", 1, 1, 1),
    ("1 request, 4 drafts", 1, 5, 5),
    ("4 requests", 4, 1, 1),
    ("16 requests", 16, 1, 1),
    ("1 question", 1, 25, 1),
    ("10 questions", 10, 25, 1),
]


@dataclass(frozen=True)
class Machine:
    bytes_per_second: float
    flops: float


def seconds(work: Callable[[], object], device: torch.device, repeats: int) -> list[float]:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return times[1:]


def measure_machine(dtype: torch.dtype, device: torch.device) -> Machine:
    memory = torch.ones(128 << 20, device=device)
    size = 2048 if device.type == "cpu" else 8192
    product = PackedLinear(torch.nn.Linear(size, size, bias=False, dtype=dtype, device=device))
    rows = torch.randn(size, size, dtype=dtype, device=device)
    return Machine(
        memory.nbytes / min(seconds(memory.sum, device, 8)),
        2 * size**3 / min(seconds(lambda: product(rows), device, 8)),
    )


def time_step(network: Network, prefix: int, requests: int, rows: int, wanted: int) -> float:
    shape = network.shape
    pool = SlotPool(shape, requests * (EARLIER_TOKENS + rows))
    attention = PortableAttention(shape, pool)
    block = shape.new_block(prefix)
    for part in keys_and_values(block):
        part[:, :, :prefix] = torch.randn_like(part[0, 0, :prefix])
    tokens = random.Random(0).choices(range(network.vocabulary), k=rows)
    spans = [
        Span("", tokens, block, prefix, pool.take(EARLIER_TOKENS + rows), wanted)
        for _ in range(requests)
    ]

    def step() -> None:
        network(Step.of(spans, attention.plan(spans), shape.device))

    return statistics.median(seconds(step, shape.device, max(5, 60 // (requests * rows))))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description="Time the embedded engine's step.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prefix-tokens", type=int, default=6500)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    folder = Path(options.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"]))

    model, _, _ = read_model(folder, options.dtype, options.device)
    body = sum(weight.numel() for weight in model.get_decoder().layers.parameters())
    head = model.get_output_embeddings().weight.numel()
    network = build_network(model)
    shape = network.shape
    machine = measure_machine(shape.dtype, shape.device)
    print(
        f"{options.model}, {shape.dtype}, {options.prefix_tokens:,} prefix tokens, "
        f"{shape.device}, {torch.get_num_threads()} threads: "
        f"{machine.bytes_per_second / 1e9:.0f} GB/s, {machine.flops / 1e9:.0f} GFLOP/s"
    )
    print(f"{'step':22}{'ms':>8}{'memory':>8}{'compute':>9}{'over limit':>12}")
    for name, requests, rows, wanted in CASES:
        taken = time_step(network, options.prefix_tokens, requests, rows, wanted)
        keys = options.prefix_tokens + EARLIER_TOKENS
        attended = keys * shape.layers * 2 * shape.heads * shape.group * shape.head_size
        compute = 2 * requests * (rows * (body + attended) + wanted * head) / machine.flops
        kv_bytes = (options.prefix_tokens + requests * EARLIER_TOKENS) * shape.token_bytes
        memory = ((body + head) * shape.dtype.itemsize + kv_bytes) / machine.bytes_per_second
        print(
            f"{name:22}{taken * 1e3:8.1f}{memory * 1e3:8.1f}{compute * 1e3:9.1f}"
            f"{taken / max(memory, compute):11.2f}x"
        )


if __name__ == "__main__":
    main()
