"""Whether a running vLLM answers a batch on one prefix as it answers each request alone.

The plugin checks its kernels on KV of its own. This checks them in their place: in the whole
model, under vLLM's scheduler and in its graphs. A request that runs alone shares nothing.
"""

import math
import random
import secrets
from typing import Any

from cagserver.engines.vllm.client import VllmClient
from cagserver.engines.vllm.handshake import ServerFacts

_PREFIX_TOKENS = 256
_CUES = (9, 70, 131, 192)
_CUE_TOKENS = 8
_ANSWER_TOKENS = 4
_TOLERANCE = 0.35
"""In a token's probability. Rounding moves it by hundredths, and a lost prefix by nearly 1."""


async def disagreement(client: VllmClient, facts: ServerFacts) -> str | None:
    """Each prompt ends with some of the random prefix, and a model copies what follows there."""
    length = min(max(_PREFIX_TOKENS, 2 * facts.block), min(facts.window, facts.capacity) // 2)
    prefix = random.Random(0).choices(range(1000, 5000), k=length)
    prompts = [prefix + prefix[at : at + _CUE_TOKENS] for at in _CUES]
    # One that shares nothing, and makes five, for which a graph is padded.
    prompts.insert(2, 3 * prefix[:_CUE_TOKENS])
    body = {
        "model": facts.model,
        "max_tokens": _ANSWER_TOKENS,
        "ignore_eos": True,
        "temperature": 0,
        "logprobs": 0,
        "return_token_ids": True,
        "cache_salt": secrets.token_hex(),
    }
    for rank in range(facts.ranks):
        alone = [await client.post("/v1/completions", {**body, "prompt": p}, rank) for p in prompts]
        together = await client.post("/v1/completions", {**body, "prompt": prompts}, rank)
        gap = max(_gap(one, alone[one["index"]]["choices"][0]) for one in together["choices"])
        if not gap <= _TOLERANCE:
            return f"it moved a token's probability by {gap:.2f} in a test of the whole model"
    return None


def _gap(*choices: Any) -> float:
    """The least by which their probabilities differ, for as long as they follow the same tokens."""
    gap = 0.0
    ours, theirs = (
        zip(choice["token_ids"], map(math.exp, choice["logprobs"]["token_logprobs"]), strict=True)
        for choice in choices
    )
    for (token, chance), (other_token, other_chance) in zip(ours, theirs, strict=True):
        if token != other_token:
            return max(gap, chance + other_chance - 1)
        gap = max(gap, abs(chance - other_chance))
    return gap
