"""Whether a running vLLM answers a batch on one prefix as it answers each request alone.

The plugin checks its kernels on KV of its own. This checks them in their place: in the whole
model, under vLLM's scheduler and in its graphs. A request that runs alone shares nothing.
"""

import math
import random
import secrets
from itertools import cycle, islice
from typing import Any

from cagserver.engines.vllm.client import VllmClient
from cagserver.engines.vllm.handshake import ServerFacts

_PREFIX_TOKENS = 256
_PHRASE_TOKENS = 64
_CUES = (3, 19, 35, 51)
_CUE_TOKENS = 8
_ANSWER_TOKENS = 4
_TOLERANCE = 0.35
"""In a token's probability. Rounding moves it by hundredths, and a lost prefix by nearly 1."""


async def disagreement(client: VllmClient, facts: ServerFacts) -> str | None:
    """The prefix repeats a random phrase. Given a part of that, a model copies what follows."""
    length = min(max(_PREFIX_TOKENS, 2 * facts.block), min(facts.window, facts.capacity) // 2)
    phrase = random.Random(0).sample(range(1000, 5000), _PHRASE_TOKENS)
    prefix = list(islice(cycle(phrase), length))
    prompts = [prefix + phrase[at : at + _CUE_TOKENS] for at in _CUES]
    # One that shares nothing, and makes five, for which a graph is padded.
    prompts.insert(2, 3 * phrase[:_CUE_TOKENS])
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
        if not all(agree(one, alone[one["index"]]["choices"][0]) for one in together["choices"]):
            return "the model answered a batch otherwise than each of its requests alone"
    return None


def agree(*choices: Any) -> bool:
    """Two greedy completions may part ways where their tokens nearly tie, and only there."""
    ours, theirs = (
        zip(choice["token_ids"], map(math.exp, choice["logprobs"]["token_logprobs"]), strict=True)
        for choice in choices
    )
    for (token, chance), (other_token, other_chance) in zip(ours, theirs, strict=True):
        if token != other_token:
            # Each leaves the other's token no more than the rest of the probability.
            return chance + other_chance - 1 <= _TOLERANCE
        if not abs(chance - other_chance) <= _TOLERANCE:
            return False
    return True
