"""Our attention inside a real vLLM on the CPU, under its own scheduler."""

import asyncio
import json
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import Gemma3ForCausalLM, Gemma3TextConfig

import vllm_support
from cagserver.engines.protocol import Attention
from cagserver.engines.vllm import plugin
from cagserver.engines.vllm.engine import VllmEngine
from engines.conversations import corpus, question

BLOCK = 32
ROUNDING = 2e-3


@pytest.fixture
def spied(tmp_path):
    """The variables that load `spy.py`, and a way to read its notes."""
    record = tmp_path / "spy-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: spy\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[vllm.general_plugins]\nspy = spy:register\n")
    shutil.copy(Path(__file__).with_name("spy.py"), tmp_path)
    notes = tmp_path / "notes"
    variables = vllm_support.ENVIRONMENT | {"PYTHONPATH": str(tmp_path), "SPY_NOTES": str(notes)}
    return variables, lambda: list(map(json.loads, notes.read_text().splitlines()))


async def complete(engine, salt, prompt, max_tokens):
    body = {"prompt": list(prompt), "cache_salt": salt, "max_tokens": max_tokens}
    body |= {"temperature": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    [choice] = (await engine.supervisor.client.post("/v1/completions", body))["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


async def ask_everyone(engine, prefixes, requests, max_tokens):
    """Past our own admission, so that vLLM's scheduler gets more than fits."""
    for salt, prefix in prefixes:
        await complete(engine, salt, prefix, 1)
    return await asyncio.gather(*(complete(engine, *each, max_tokens) for each in requests))


async def test_mixed_traffic_gets_the_probabilities_of_stock_attention(spied, closing):
    variables, notes = spied
    first, edited = corpus("4721", rooms=26).token_ids, corpus("9038", rooms=30).token_ids
    second = corpus("1555", rooms=22).token_ids
    prefixes = [("a", first), ("a", edited), ("b", second)]
    requests = [
        (salt, [*prefix, *question(f"What is in room {room}?", "")])
        for room in range(3)
        for salt, prefix in [*prefixes, ("retrieval", corpus(rooms=room).token_ids)]
    ]
    answers = {}
    for kind in ("stock", "shared"):
        options = vllm_support.options(
            *("--block-size", str(BLOCK), "--max-num-batched-tokens", "64", "--max-num-seqs", "16"),
            attention=kind,
            kv_bytes=1440 * vllm_support.KV_BYTES_PER_TOKEN,
            environment=(variables if kind == "shared" else vllm_support.ENVIRONMENT)
            | {plugin.VARIABLE: "plain"},
        )
        engine = closing(await VllmEngine.start(vllm_support.model_folder(), options))
        assert engine.attention.kind == kind
        answers[kind] = await ask_everyone(engine, prefixes, requests, 40)
        metrics = await engine.supervisor.client.get("/metrics")
        assert float(re.search(r"^vllm:num_preemptions_total\S* (.*)", metrics, re.M)[1]) > 0
        await engine.close()

    for stock, shared in zip(answers["stock"], answers["shared"], strict=True):
        assert shared[0] == stock[0]
        assert shared[1] == pytest.approx(stock[1], abs=ROUNDING)
    # Both tenants at once, as questions are read and as answers are written.
    grouped = [step for step in notes() if len(step["prefixes"]) >= 2 and step["requests"] >= 8]
    assert {step["widest"] > 1 for step in grouped} == {True, False}
    assert all(min(step["prefixes"]) >= 7 * BLOCK for step in grouped)


async def test_windows_drafts_and_tensor_parallelism(tmp_path, tiny_folder, spied, closing):
    variables, notes = spied
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "vocab_size": 49152}
    config = Gemma3TextConfig(
        **sizes,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=48,
        num_attention_heads=4,
        num_key_value_heads=2,
        query_pre_attn_scalar=8,
        max_position_embeddings=1024,
        initializer_range=0.2,
    )
    model = Gemma3ForCausalLM(config).eval()
    model.save_pretrained(folder := tmp_path / "model")
    for file in tiny_folder.glob("tokenizer*"):
        shutil.copy(file, folder)
    options = vllm_support.options(
        *("--tensor-parallel-size", "2", "--block-size", str(BLOCK)),
        drafts=True,
        kv_bytes=16 << 20,
        environment=variables,
    )
    engine = closing(await VllmEngine.start(folder, options))
    some = "Some layers keep vLLM's own, as it does not cover sliding windows."
    assert engine.attention == Attention("shared", some)

    chance = random.Random(0)
    prefixes = [(salt, chance.choices(range(100, 200), k=10 * BLOCK + 1)) for salt in "ab"]
    requests = [(salt, prefix + [300 + at] * 5) for at in range(3) for salt, prefix in prefixes]
    before = len(notes())
    answers = await ask_everyone(engine, prefixes, requests, 30)
    for (_, prompt), (tokens, logprobs) in zip(requests, answers, strict=True):
        with torch.inference_mode():
            logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits
        expected = logits[0].log_softmax(-1)[range(len(tokens)), tokens]
        assert logprobs == pytest.approx(expected.tolist(), abs=ROUNDING)
    with_drafts = [step for step in notes()[before:] if step["widest"] == 5]
    assert any(step["prefixes"] == [10 * BLOCK] * 2 for step in with_drafts)
