"""Time the embedded engine's step beside the limit that this processor puts on it.

    python benchmarks/step.py [--model NAME] [--prefix-tokens N]

The limit is the longer of two times: reading the weights and the KV once at the measured
bandwidth, and doing the step's matrix products at the measured rate of a large one.
"""

import argparse
import random
import statistics
from dataclasses import replace
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from cagserver.doctor.gpu.limits import Machine, StepWork, WeightSizes, floors, seconds
from cagserver.engines.embedded.attention.kernels import PLAIN, Kernels, kernels_for
from cagserver.engines.embedded.kv import SlotPool
from cagserver.engines.embedded.network.loading import build_network, choose_dtype, read_model
from cagserver.engines.embedded.runner import new_runner
from cagserver.engines.embedded.step import Network, Span, WholeNetwork

EARLIER_TOKENS = 40
"""The question and the answer so far, which each request holds after the prefix."""
CASES = [
    # name, requests, rows of each, rows of each that need logits
    ("1 request", 1, 1, 1),
    ("1 request, 4 drafts", 1, 5, 5),
    ("4 requests", 4, 1, 1),
    ("16 requests", 16, 1, 1),
    ("1 question", 1, 25, 1),
    ("1 with passages", 1, 130, 1),
]


def time_step(
    network: Network | WholeNetwork,
    kernels: Kernels,
    prefix: int,
    requests: int,
    rows: int,
    wanted: int,
) -> float:
    shape = network.shape
    pool = SlotPool(shape, requests * (EARLIER_TOKENS + rows))
    runner = new_runner(network, pool, kernels)
    block = shape.new_block(prefix)
    for part in block.chunk(2, dim=1):  # keys, then values
        part[:, :, :prefix] = torch.randn_like(part[0, 0, :prefix])
    tokens = random.Random(0).choices(range(network.vocabulary), k=rows)
    spans = [
        Span("", tokens, block, prefix, pool.take(EARLIER_TOKENS + rows), wanted)
        for _ in range(requests)
    ]
    repeats = max(3, 20 // (requests * rows))
    return statistics.median(seconds(lambda: runner(spans), shape.device, repeats))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description="Time the embedded engine's step.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prefix-tokens", type=int, default=6500)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--int8", action="store_true", help="round the weights")
    parser.add_argument(
        "--path",
        choices=["whole", "attention", "plain"],
        default="whole",
        help="compile the whole step, only its attention, or nothing",
    )
    options = parser.parse_args()
    folder = Path(options.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"]))

    model, _, _ = read_model(folder, None if options.int8 else options.dtype, "cpu")
    weights = WeightSizes.of(model)
    int8_with = choose_dtype(options.dtype, model.device) if options.int8 else None
    network = build_network(model, compiled=options.path == "whole", int8_with=int8_with)
    if int8_with:
        # Each takes a byte and its share of a scale. Products still count at the dtype's rate.
        weights = replace(weights, value_bytes=33 / 32)
    shape = network.shape
    kernels = PLAIN if options.path == "plain" else [*kernels_for(shape), PLAIN][0]
    machine = Machine.measure(shape.dtype, shape.device, 2048)
    print(
        f"{options.model}, {shape.dtype}, {options.prefix_tokens:,} prefix tokens, "
        f"{torch.get_num_threads()} threads: {machine}"
    )
    print(f"{'step':22}{'ms':>8}{'memory':>8}{'compute':>9}{'over limit':>12}")
    for name, requests, rows, wanted in CASES:
        taken = time_step(network, kernels, options.prefix_tokens, requests, rows, wanted)
        load = StepWork(options.prefix_tokens, requests, EARLIER_TOKENS, rows, wanted)
        memory, compute = floors(machine, weights, shape, load)
        print(
            f"{name:22}{taken * 1e3:8.1f}{memory * 1e3:8.1f}{compute * 1e3:9.1f}"
            f"{taken / max(memory, compute):11.2f}x"
        )


if __name__ == "__main__":
    main()
