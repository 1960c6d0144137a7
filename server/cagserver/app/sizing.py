"""How much KV an engine will hold, worked out before it starts."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from cagserver.app.choice import Choice, flag_number
from cagserver.engines.embedded.budget import kv_budget_bytes
from cagserver.engines.vllm.launch import flag_value, free_share
from cagserver.models.files import GIB
from cagserver.models.shape import UNSTATED_WINDOW, KvLayer
from cagserver.settings import Settings

_VLLM_WORKSPACE_BYTES = 3 * GIB // 2
"""Activations, CUDA graphs and buffers, on each card."""


@dataclass(frozen=True)
class KvEstimate:
    """For one data-parallel rank, over all of its cards."""

    budget_bytes: int
    token_bytes: int
    """With sliding windows, the mean over the longest sequence. 0 if the model's KV is unknown."""
    tokens: int
    """How many the engine will hold. Without a size for a token, more than any corpus has."""


def estimate_kv(choice: Choice, settings: Settings, *, fp8: bool) -> KvEstimate:
    """`fp8` is whether vLLM keeps KV in one byte a value. The embedded engine never does."""
    if choice.engine == "vllm":
        return _in_vllm(choice, settings, 1 if fp8 else choice.value_bytes)
    budget = settings.kv_bytes or _embedded_budget(choice)
    token_bytes = choice.shape.kv_values_per_token * choice.value_bytes
    return KvEstimate(
        budget, token_bytes, budget // token_bytes if token_bytes else UNSTATED_WINDOW
    )


def _in_vllm(choice: Choice, settings: Settings, value_bytes: int) -> KvEstimate:
    flags = settings.vllm_args
    across = int(flag_number(flags, "--tensor-parallel-size")) or 1
    stages = int(flag_number(flags, "--pipeline-parallel-size")) or 1
    cards = across * stages
    budget = cards * _vllm_card_budget(choice, settings, cards)
    if not (layers := choice.shape.kv_layers):
        return KvEstimate(budget, 0, UNSTATED_WINDOW)

    slices = int(flag_number(flags, "--decode-context-parallel-size")) or 1
    # The stage with the most layers fills up first.
    imbalance = math.ceil(len(layers) / stages) * stages / len(layers)
    in_flight = _tokens_in_flight(choice, flags)

    def sequence_bytes(tokens: int) -> float:
        # With fewer KV heads than cards, each card keeps a copy of one.
        values = sum(
            max(layer.heads, across) * layer.head_values * _kept(layer, tokens, in_flight)
            for layer in layers
        )
        return values * value_bytes * imbalance / slices

    # vLLM shortens the window until one sequence fits, and counts its capacity in such sequences.
    lengths = range(1, choice.shape.window + 1)
    longest = bisect_right(lengths, float(budget), key=sequence_bytes) or 1
    token_bytes = math.ceil(sequence_bytes(longest) / longest)
    return KvEstimate(budget, token_bytes, budget // token_bytes)


def _kept(layer: KvLayer, tokens: int, in_flight: int | None) -> int:
    if layer.window is None or in_flight is None:
        return tokens
    return min(tokens, layer.window + in_flight)


def _tokens_in_flight(choice: Choice, flags: Sequence[str]) -> int | None:
    """What a sliding layer keeps beyond its window: two steps. None if it keeps everything."""
    if flag_value(flags, "--disable-hybrid-kv-cache-manager") is not None:
        return None
    memory = choice.card_bytes or 0
    by_default = 16384 if memory >= 160 * GIB else 8192 if memory >= 70 * GIB else 2048
    return 2 * (int(flag_number(flags, "--max-num-batched-tokens")) or by_default)


def _vllm_card_budget(choice: Choice, settings: Settings, cards: int) -> int:
    flags = settings.vllm_args
    if stated := int(flag_number(flags, "--kv-cache-memory-bytes")) or settings.kv_bytes:
        return stated
    if choice.card is None:
        # vLLM on a CPU, or attached from a machine without a card: a guess is all there is.
        return _embedded_budget(choice) // cards
    share = flag_number(flags, "--gpu-memory-utilization") or settings.vllm_memory_share
    usable = int(choice.card.total_bytes * (share or free_share(choice.card)))
    return max(0, usable - _VLLM_WORKSPACE_BYTES - _weight_bytes(choice) // cards)


def _embedded_budget(choice: Choice) -> int:
    if choice.card:
        return kv_budget_bytes("cuda", _weight_bytes(choice), memory_bytes=choice.card.free_bytes)
    weights = choice.shape.weights
    return kv_budget_bytes(
        "cpu",
        _weight_bytes(choice),
        memory_bytes=choice.main_memory_bytes,
        int8_values=weights.plain_values if weights and choice.int8_weights else None,
    )


def _weight_bytes(choice: Choice) -> int:
    weights = choice.shape.weights
    return weights.size(choice.value_bytes) if weights else 0
