"""In float32, the engine computes what plain transformers does on the whole prompt."""

import asyncio
import random

import pytest
import torch

from cagserver.engines.embedded.network.stock import StockNetwork
from cagserver.engines.protocol import Prefix
from cagserver.errors import CagError
from engines.embedded.toy_models import (
    Steps,
    ask,
    assert_greedy,
    plain_logits,
    random_tokens,
    toy_model,
)

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FUSED = [
    ("llama", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}, "num_key_value_heads": 4}),
    ("qwen2", {"num_key_value_heads": 1}),
    ("qwen3", {"head_dim": 16, "rope_parameters": YARN | {"rope_theta": 1e6}}),
    ("qwen3_moe", EXPERTS),
    ("mistral", {"sliding_window": None}),
    ("smollm3", {"no_rope_layers": [1, 0]}),
]
STOCK = [
    ("llama", {"hidden_act": "gelu"}),
    ("granite", {"attention_multiplier": 0.3, "logits_scaling": 2.0}),
    ("olmo2", {}),
    ("phi3", {}),
    ("mixtral", {"num_local_experts": 4}),
]


@pytest.mark.parametrize(("kind", "options"), FUSED + STOCK)
async def test_tokens_and_logits_alone_and_in_a_mixed_batch(start, kind, options):
    model = toy_model(kind, **options)
    engine = start(model)
    assert isinstance(engine.loop.network, StockNetwork) == ((kind, options) in STOCK)
    prefixes = [
        Prefix("a", tuple(random_tokens(300, 1))),
        Prefix("b", tuple(random_tokens(64, 2))),
        Prefix("c", tuple(random_tokens(63, 3))),
        Prefix("d"),
    ]
    await asyncio.gather(*map(engine.warm, prefixes))
    steps = Steps(engine)
    asked = [(p, random_tokens(n, n + i)) for i, p in enumerate(prefixes) for n in (1, 9, 40, 290)]

    answers = [await ask(engine, *asked[1])]
    answers += await asyncio.gather(*(ask(engine, *pair) for pair in asked))

    assert max(len({span.owner for span in spans}) for spans in steps.spans) == 4
    served = torch.cat(steps.logits)
    for (prefix, suffix), answer in zip([asked[1], *asked], answers, strict=True):
        assert len(answer.tokens) == 8
        assert_greedy(model, prefix, suffix, answer.tokens)
        expected = plain_logits(model, [*prefix.token_ids, *suffix, *answer.tokens[:-1]])[-8:]
        assert (expected[:, None] - served).abs().amax(-1).amin(-1).max() < 2e-4


async def test_huge_attention_scores_survive_bfloat16(start):
    model = toy_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e20})
    # Like Qwen2.5's first layer: large biases on the slowest rotation raise all scores alike.
    first = model.model.layers[0].self_attn
    for projection in (first.q_proj, first.k_proj):
        projection.weight[3::4], projection.bias[3::4] = 0, 64
    prefix, suffix = Prefix("a", tuple(random_tokens(150, 1))), random_tokens(20, 2)
    expected = plain_logits(model, [*prefix.token_ids, *suffix])[-1]
    engine = start(model.bfloat16())
    await engine.warm(prefix)
    steps = Steps(engine)
    await ask(engine, prefix, suffix, 1)
    assert (steps.logits[0] - expected).abs().max() < 0.2


@pytest.mark.parametrize("seed", range(6))
async def test_any_mix_of_requests_reloads_and_hang_ups_in_tight_memory(start, model, seed):
    chance = random.Random(seed)
    engine = start(capacity=900)
    current = {owner: Prefix(owner, tuple(random_tokens(100, seed))) for owner in "ab"}
    await asyncio.gather(*map(engine.warm, current.values()))

    async def client():
        history = []
        for _ in range(5):
            prefix = chance.choice([*current.values(), Prefix("a")])
            history = history[: chance.choice([0, 50])]
            suffix = history + chance.choices(range(6), k=chance.randint(1, 60))
            asking = asyncio.ensure_future(ask(engine, prefix, suffix, chance.randint(1, 90)))
            if chance.random() < 0.2:
                await asyncio.sleep(chance.random() / 50)
                asking.cancel()
                continue
            answer = await asking
            assert_greedy(model, prefix, suffix, answer.tokens)
            history = suffix + answer.tokens

    async def reloader():
        for edit in range(5):
            old = current["a"]
            kept = old.token_ids[: chance.randint(0, 100)]
            new = Prefix("a", (*kept, *random_tokens(chance.randint(1, 80), edit)))
            await engine.warm(new)
            current["a"] = new
            engine.release(old)

    await asyncio.gather(reloader(), *(client() for _ in range(10)))

    # Nothing has leaked if one request can take all of the memory.
    for prefix in current.values():
        engine.release(prefix)
    assert (await ask(engine, Prefix("z"), random_tokens(899, 0), 1)).finish.reason == "length"


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        ("mistral", {"sliding_window": 128}, "sliding window"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1},
            "sliding window",
        ),
        ("gemma2", {"sliding_window": 4096}, "soft cap"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "recurrent"),
        ("mamba", {}, "recurrent"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "dynamic rope",
        ),
        ("bloom", {}, "cannot be replaced"),
    ],
)
async def test_a_model_that_would_be_served_wrongly_is_refused(start, kind, options, named):
    with pytest.raises(CagError, match=f"{kind} model.*{named}.*--engine vllm"):
        start(toy_model(kind, **options))
