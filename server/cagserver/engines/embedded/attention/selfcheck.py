"""No kernel or graph serves a request before it has agreed with its plain twin."""

import logging
import random
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from cagserver.engines.embedded.attention.kernels import PLAIN, Kernels
from cagserver.engines.embedded.kv import KvShape, SlotPool
from cagserver.engines.embedded.runner import KernelRunner
from cagserver.engines.embedded.step import ForwardBatch, Network, Span
from cagserver.errors import first_line
from cagserver.kernels.agreement import require_close
from cagserver.kernels.gpu.graphs import run_again
from cagserver.kernels.rowwise import Rowwise

_PREFIX_TOKENS = 333
_SLOTS = 2048
_log = logging.getLogger(__name__)


def first_sound(network: Network, candidates: Iterable[Kernels]) -> Kernels:
    for kernels in candidates:
        try:
            check(network, kernels)
        except Exception as error:
            _log.warning(
                "Not using %s, which failed their check: %s", kernels.name, first_line(error)
            )
        else:
            _log.info("Using %s, which agreed with their plain twins.", kernels.name)
            return kernels
    return PLAIN


@torch.inference_mode()
def check(network: Network, kernels: Kernels) -> None:
    # Through a whole model, rounding grows until it could hide a fault. So attention runs alone.
    shape = network.shape
    alone = _AttentionAlone(shape, shape.dtype, shape.device)
    exact = _AttentionAlone(shape, torch.float32, torch.device("cpu"))
    require_close("attention", _rehearse(alone, kernels), _rehearse(exact, PLAIN))
    if kernels.rowwise != Rowwise():
        _check_rowwise(network, kernels)
    if kernels.capture and network.capturable:
        uncaptured = _rehearse(network, replace(kernels, capture=run_again))
        require_close("a graph", _rehearse(network, kernels), uncaptured)


def _check_rowwise(network: Network, kernels: Kernels) -> None:
    """Every call that the model makes in a few steps is repeated by the kernel's twin."""

    def both(name: str, rows: Tensor, *rest: Any) -> Tensor:
        copy = rows.clone()
        served: Tensor = getattr(kernels.rowwise, name)(rows, *rest)
        require_close(name, served, getattr(Rowwise(), name)(copy, *rest))
        require_close(name, rows, copy)
        return served

    checked = Rowwise(*(partial(both, field.name) for field in fields(Rowwise)))
    pool = SlotPool(network.shape, _SLOTS)
    runner = KernelRunner(network, pool, replace(kernels, rowwise=checked, capture=None))
    for spans in islice(trial_steps(network, pool), 2):
        runner(spans)


def _rehearse(network: Network, kernels: Kernels) -> Tensor:
    pool = SlotPool(network.shape, _SLOTS)
    runner = KernelRunner(network, pool, kernels)
    logits = torch.cat([runner(spans).float().cpu() for spans in trial_steps(network, pool)])
    if kernels.capture and network.capturable and not runner.capture:
        raise ValueError("a step could not be run as a graph")
    return logits


def trial_steps(network: Network, pool: SlotPool) -> Iterator[list[Span]]:
    """A long and a short chunk of a prefix, then questions, single tokens and drafts.

    Between them they use every variant of the kernels, so none is compiled later, unchecked.
    """
    chance = random.Random(0)
    block = network.shape.new_block(_PREFIX_TOKENS)

    def tokens(count: int) -> list[int]:
        return chance.choices(range(network.vocabulary), k=count)

    def extend(sequence: int, count: int, wanted: int) -> Span:
        slots[sequence] = slots[sequence] + pool.take(count)
        prefix, length = (block, _PREFIX_TOKENS) if sequence else (None, 0)
        return Span("", tokens(count), prefix, length, slots[sequence], wanted)

    slots: list[list[int]] = [[] for _ in range(6)]
    yield [Span("", tokens(260), block, 0, None, 1)]
    yield [extend(0, 9, 1), Span("", tokens(_PREFIX_TOKENS - 260), block, 260, None, 2)]
    yield [extend(sequence, count, 1) for sequence, count in enumerate((1, 70, 1, 2, 33, 20))]
    for count in (1, 3, 6, 12, 24, 48, 96, 192, 384):  # kernels choose their tiles by the rows
        yield [extend(2, count, 1)]
        del slots[2][-count:]
    for _ in range(5):
        yield [extend(sequence, 1, 1) for sequence in range(6)]
    for _ in range(5):
        counts = chance.sample([1, 2, 7, 40, 70], 5)
        yield [extend(sequence, count, min(count, 7)) for sequence, count in enumerate(counts, 1)]
        for sequence, count in enumerate(counts, 1):
            del slots[sequence][len(slots[sequence]) - count + 1 :]


class _AttentionAlone:
    """One layer whose queries and KV are random for each token, and whose logits are attention."""

    capturable = True

    def __init__(self, shape: KvShape, dtype: torch.dtype, device: torch.device) -> None:
        self.shape = replace(shape, layers=1, dtype=dtype, device=device)
        self._query_heads = shape.heads * shape.group
        self.vocabulary = self._query_heads * shape.head_size
        size = 509, self._query_heads + 2 * shape.heads, shape.head_size
        drawn = torch.randn(size, generator=torch.Generator().manual_seed(0))
        self._table = drawn.to(shape.dtype).to(device, dtype)

    def __call__(self, step: ForwardBatch) -> Tensor:
        rows = self._table[(step.tokens + step.positions) % len(self._table)]
        step.attention.store(0, rows[:, self._query_heads :])
        # Large scores give a few keys most of the weight, so that each of them matters.
        scale = 3 * self.shape.head_size**-0.5
        return step.attention.attend(0, rows[:, : self._query_heads], scale)[step.wanted]
