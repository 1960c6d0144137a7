"""Prefill, first token and decode through the real scheduler, beside the floor."""

import asyncio
import random
import statistics
import time
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from cagserver.doctor.gpu.limits import Machine, StepWork, WeightSizes, floors
from cagserver.doctor.gpu.models import QUESTION_TOKENS, Scale
from cagserver.engines.embedded.engine import EmbeddedEngine
from cagserver.engines.embedded.runner import SIGHTINGS
from cagserver.engines.embedded.step import Span
from cagserver.engines.protocol import Prefix, Sampling

_HEADER = (
    f"{'prefix':>7}{'requests':>9}{'first ms':>9}{'step ms':>9}{'floor ms':>9}{'x floor':>8}"
    f"{'tokens/s':>9}{'extra MiB':>10}"
)


async def time_model(scale: Scale, name: str, machine: Machine) -> None:
    model = scale.model(name)
    weights = WeightSizes.of(model)
    engine = scale.engine(model, drafts=False, kv_bytes=16 << 20 if scale.tiny else None)
    chance = random.Random(0)
    try:
        print(f"KV memory for {engine.capacity:,} tokens.\n{_HEADER}")
        for length in scale.prefixes:
            if length + scale.requests[-1] * (QUESTION_TOKENS + 2 * scale.steps) > engine.window:
                print(f"{length:7,} tokens do not fit on this card.")
                continue
            tokens = chance.choices(range(engine.loop.network.vocabulary), k=length)
            await _time_prefix(engine, Prefix(str(length), tuple(tokens)), scale, weights, machine)
    finally:
        await engine.close()


async def _time_prefix(
    engine: EmbeddedEngine, prefix: Prefix, scale: Scale, weights: WeightSizes, machine: Machine
) -> None:
    loop, length = engine.loop, len(prefix.token_ids)
    start = time.perf_counter()
    await engine.warm(prefix)
    if scale.device.type == "cuda":
        torch.cuda.synchronize(scale.device)
    prefill = time.perf_counter() - start
    for requests in scale.requests:
        held = _peak_bytes(scale.device, reset=True)
        for steps in (*[1] * SIGHTINGS, scale.steps):  # until kernels and graphs are built
            await _time(engine, prefix, requests, steps)
        first_token, step = await _time(engine, prefix, requests, scale.steps)
        extra = _peak_bytes(scale.device) - held
        load = StepWork(length, requests, QUESTION_TOKENS + scale.steps // 2)
        floor = max(floors(machine, weights, loop.network.shape, load))
        print(
            f"{length:7,}{requests:9}{first_token * 1e3:9.1f}{step * 1e3:9.2f}"
            f"{floor * 1e3:9.2f}{step / floor:8.2f}{requests / step:9,.0f}"
            f"{extra >> 20:10,}"
        )
    print(
        f"{length:7,} tokens were prefilled in {prefill:.2f} s, {length / prefill:,.0f} a second."
    )
    engine.release(prefix)


async def _time(
    engine: EmbeddedEngine, prefix: Prefix, requests: int, steps: int
) -> tuple[float, float]:
    """The median wait for a first token, when all requests come at once, and the median time from
    one step of the full batch to the next, scheduling and text included."""
    starts: list[float] = []

    def run(spans: Sequence[Span]) -> Tensor:
        if len(spans) == requests and all(len(span.tokens) == 1 for span in spans):
            starts.append(time.perf_counter())
        return runner(spans)

    async def ask() -> float:
        question = random.choices(range(engine.loop.network.vocabulary), k=QUESTION_TOKENS)
        stream = engine.generate(prefix, question, Sampling(steps + 1))
        times = [time.perf_counter() async for _ in stream]
        return times[0] - start

    runner, engine.loop.runner = engine.loop.runner, run
    start = time.perf_counter()
    waits = await asyncio.gather(*(ask() for _ in range(requests)))
    engine.loop.runner = runner
    gaps = [later - earlier for earlier, later in pairwise(starts)]
    return statistics.median(waits), statistics.median(gaps or [torch.nan])


def _peak_bytes(device: torch.device, *, reset: bool = False) -> int:
    if device.type != "cuda":
        return 0
    if reset:
        torch.cuda.reset_peak_memory_stats(device)
    return torch.cuda.max_memory_allocated(device)
