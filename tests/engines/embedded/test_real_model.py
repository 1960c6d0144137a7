import asyncio
import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from cagserver.engines.embedded.engine import EmbeddedEngine
from cagserver.engines.protocol import Prefix, Sampling
from cagserver.errors import BadRequest, CagError
from cagserver.models.files import fetch
from engines.embedded.toy_models import Steps, plain_logits
from support.model import TINY_MODEL, load_tokenizer

DOCUMENT = "<|im_start|>system\n" + " ".join(
    f"Room {n} is on floor {n % 7} and seats {3 * n} people." for n in range(1, 16)
)
QUESTIONS = ["How many people does room 4 seat?", "Which floor is room 12 on?", "Say hello."]


@pytest.fixture(scope="module")
def folder():
    return fetch(TINY_MODEL, weights=True)


@pytest.fixture(scope="module")
def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def engine(folder):
    engine = EmbeddedEngine.load(folder, device="cpu")
    yield engine
    asyncio.run(engine.close())


def prompt(question):
    turn = f"<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return Prefix("a", tuple(load_tokenizer().encode(DOCUMENT))), load_tokenizer().encode(turn)


async def answer(engine, question, max_tokens, **sampling):
    stream = engine.generate(*prompt(question), Sampling(max_tokens, **sampling))
    *pieces, finish = [event async for event in stream]
    return "".join(pieces), finish


async def test_float32_answers_equal_plain_transformers(folder, plain):
    engine = EmbeddedEngine.load(folder, dtype="float32", device="cpu")
    await engine.warm(prompt("")[0])
    steps = Steps(engine)
    answers = await asyncio.gather(*(answer(engine, question, 10) for question in QUESTIONS))
    await engine.close()
    for question, (text, finish) in zip(QUESTIONS, answers, strict=True):
        prefix, suffix = prompt(question)
        expected = plain.generate(
            torch.tensor([[*prefix.token_ids, *suffix]]),
            max_new_tokens=10,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = expected.sequences[0, finish.prompt_tokens :]
        assert text == load_tokenizer().decode(tokens, skip_special_tokens=True)
        assert finish.completion_tokens == len(tokens)
        for logits in expected.logits:
            assert (torch.cat(steps.logits) - logits).abs().amax(-1).min() < 1e-3


async def test_the_default_precision_stays_close_to_float32(engine, plain):
    await engine.warm(prompt("")[0])
    steps = Steps(engine)
    for question in QUESTIONS:
        await answer(engine, question, 1)
        prefix, suffix = prompt(question)
        expected = plain_logits(plain, [*prefix.token_ids, *suffix])[-1].log_softmax(0)
        served = steps.logits[-1][0].float().log_softmax(0)
        assert (expected.exp() * (expected - served)).sum() < 0.02


async def test_output_follows_a_json_schema(engine):
    fields = {"open": {"type": "boolean"}, "floor": {"enum": [1, 2, "roof"]}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False}
    options = {"json_schema": json.dumps(schema | {"type": "object"}), "temperature": 2, "seed": 0}
    await engine.warm(prompt("")[0])
    text, finish = await answer(engine, "Say hello.", 40, **options)
    value = json.loads(text)
    assert finish.reason == "stop" and list(value) == ["open", "floor"]
    assert isinstance(value["open"], bool) and value["floor"] in (1, 2, "roof")


async def test_a_draft_is_taken_within_a_schema(engine):
    sentence = "Room 4 is on floor 4 and seats 12 people."
    await engine.warm(prompt("")[0])
    engine.loop.scheduler.costs.note(1000, 1e-6)  # so drafts pay on any machine
    steps = Steps(engine)
    text, finish = await answer(engine, "Say hello.", 40, json_schema=f'{{"const": "{sentence}"}}')
    assert json.loads(text) == sentence and len(steps.spans) < finish.completion_tokens - 3


@pytest.mark.parametrize(
    "schema", ["{", '{"type": "nope"}', '{"$ref": "#/missing"}', "[]", "false"]
)
async def test_an_invalid_schema_is_a_bad_request(engine, schema):
    with pytest.raises(BadRequest, match="JSON Schema") as refusal:
        await answer(engine, "Say hello.", 5, json_schema=schema)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "named"),
    [({"dtype": "int3"}, "int3"), ({"device": "abacus"}, "abacus"), ({"kv_bytes": 9}, "KV budget")],
)
def test_bad_settings_are_named(folder, options, named):
    with pytest.raises(CagError, match=named):
        EmbeddedEngine.load(folder, **options)


def test_damaged_weights_are_named(folder, tmp_path):
    for file in folder.glob("*.json"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(CagError, match="Cannot load the model"):
        EmbeddedEngine.load(tmp_path)
