"""The logits that the scheduler is served, against plain transformers on each whole text."""

import asyncio
import copy
import gc
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cagserver.doctor.gpu.models import Scale
from cagserver.engines.embedded.attention.kernels import PLAIN
from cagserver.engines.embedded.engine import EmbeddedEngine
from cagserver.engines.embedded.runner import KernelRunner, new_runner
from cagserver.engines.embedded.scheduling.request import Request
from cagserver.engines.embedded.step import Span
from cagserver.engines.protocol import Prefix, Sampling
from cagserver.kernels.agreement import worst_error

_ANSWER_TOKENS = 16
_FEW_TOKENS = ((1, 100.0), (2, 100.0))
"""Random weights repeat nothing, so answers are held to two tokens for drafts to be made."""

Served = list[tuple[list[int], Tensor]]
"""Texts, each with the logits that followed its last tokens."""


@dataclass(frozen=True)
class LogitTrial:
    name: str
    served: Served
    drafts: int
    replays: int
    idle: bool
    """It was to try drafts or graphs, and none came about."""


async def check_logits(scale: Scale, name: str) -> bool:
    model = scale.model(name)
    engine = scale.engine(copy.deepcopy(model), kv_bytes=16 << 20 if scale.tiny else 2 << 30)
    try:
        if engine.kernels is PLAIN:
            print("FAILED: no kernels passed the engine's own check.")
            return False
        trials = await _trials(engine, model.config.vocab_size)
    finally:
        await engine.close()
    print(f"Path: {engine.kernels.name}. Worst row's error against float32 transformers:")
    del engine
    gc.collect()
    rounded = [_plain(model, trial.served) for trial in trials]
    model.float()
    print(f"{'':32}{'engine':>8}{'bf16 transformers':>19}{'drafts':>8}{'replays':>9}")
    sound = True
    for trial, plain in zip(trials, rounded, strict=True):
        exact = _plain(model, trial.served)
        error = worst_error(torch.cat([logits for _, logits in trial.served]), exact)
        allowed = worst_error(plain, exact)
        passed = error <= 2 * allowed and not trial.idle
        sound &= passed
        print(
            f"{trial.name:32}{error:8.4f}{allowed:19.4f}{trial.drafts:8}{trial.replays:9}"
            f"  {'ok' if passed else 'FAILED'}"
        )
    return sound


async def _trials(engine: EmbeddedEngine, vocabulary: int) -> list[LogitTrial]:
    chance, loop, trials = random.Random(0), engine.loop, []

    def tokens(count: int) -> list[int]:
        return chance.choices(range(vocabulary), k=count)

    graphs = engine.kernels
    for label, kernels in (("graphs", graphs), ("no graphs", replace(graphs, capture=None))):
        loop.runner = new_runner(loop.network, loop.pool, kernels)
        first, second = Prefix(label, tuple(tokens(701))), Prefix("other", tuple(tokens(64)))
        await engine.warm(first)
        # The second prefix is filled within the mixed batch's steps.
        mixed = [(first, 1), (first, 40), (first, 150), (second, 9), (Prefix("bare"), 30)]
        for case, asked, bias in (
            ("alone", [(first, 32)], ()),
            ("mixed batch", mixed, ()),
            ("drafts", [(first, 5), (first, 33), (Prefix("bare"), 12)], _FEW_TOKENS),
        ):
            recorder = _Recorder(engine)
            sampling = Sampling(_ANSWER_TOKENS, logit_bias=bias)
            await asyncio.gather(
                *([engine.warm(second)] if asked is mixed else []),
                *(_drain(engine, prefix, tokens(count), sampling) for prefix, count in asked),
            )
            trials.append(recorder.end(f"{case}, {label}", needs_drafts=bool(bias)))
        if kernels.capture and not sum(trial.replays for trial in trials):
            trials[0] = replace(trials[0], idle=True)
    return trials


async def _drain(engine: EmbeddedEngine, prefix: Prefix, suffix: list[int], how: Sampling) -> None:
    async for _ in engine.generate(prefix, suffix, how):
        pass


class _Recorder:
    """Stands between an idle engine's loop and its runner."""

    def __init__(self, engine: EmbeddedEngine) -> None:
        self._loop = engine.loop
        assert isinstance(self._loop.runner, KernelRunner)
        self._runner, self._loop.runner = self._loop.runner, self._run
        self._runner.replays = self._drafts = 0
        self._logits: defaultdict[Request, dict[int, Tensor]] = defaultdict(dict)

    def _run(self, spans: Sequence[Span]) -> Tensor:
        logits = self._runner(spans)
        rows = iter(logits.to(torch.float32, copy=True))
        by_slot = {
            slot: request
            for request in self._loop.scheduler.running
            for slot in request.slots[request.computed :]
        }
        for span in spans:
            self._drafts += len(span.drafts)
            # The place of a draft that was wrong is run again, and so overwritten.
            for place in range(span.end - span.wanted, span.end):
                assert span.slots
                self._logits[by_slot[span.slots[-1]]][place] = next(rows)
        return logits

    def end(self, name: str, *, needs_drafts: bool) -> LogitTrial:
        self._loop.runner = self._runner
        served = []
        for request, logits in self._logits.items():
            text = [*request.prefix.token_ids, *request.suffix, *request.answer[:-1]]
            places = range(len(text) - len(request.answer), len(text))
            served.append((text, torch.stack([logits[place] for place in places])))
        idle = needs_drafts and not self._drafts
        return LogitTrial(name, served, self._drafts, self._runner.replays, idle)


@torch.inference_mode()
def _plain(model: Any, served: Served) -> Tensor:
    passes = (
        model(torch.tensor([text], device=model.device), use_cache=False, logits_to_keep=len(rows))
        for text, rows in served
    )
    return torch.cat([result.logits[0].float() for result in passes])
