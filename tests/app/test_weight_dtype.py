from dataclasses import replace

import pytest
import torch

from cagserver.app.choice import Choice
from cagserver.app.sizing import estimate_kv
from cagserver.engines.embedded.engine import EmbeddedEngine
from cagserver.engines.protocol import Prefix, Sampling
from cagserver.errors import CagError
from cagserver.kernels.cpu.processor import Processor
from cagserver.models.files import GIB
from cagserver.prompt import ChatTemplate, Message
from support.configs import QWEN3_4B_CONFIG
from support.model import TINY_MODEL, tiny_folder

HERE = Processor.for_dtype(torch.float32)
pytestmark = pytest.mark.skipif(not HERE, reason="needs x86 Linux")


@pytest.mark.parametrize(
    ("config", "flags", "is_rounded"),
    [
        (QWEN3_4B_CONFIG, {}, HERE and not HERE.has_amx),
        (QWEN3_4B_CONFIG, {"dtype": "float32"}, False),
        (QWEN3_4B_CONFIG, {"dtype": "float32", "weight_dtype": "int8"}, True),
        (QWEN3_4B_CONFIG, {"weight_dtype": "model"}, False),
        (QWEN3_4B_CONFIG, {"engine": "vllm"}, False),
        (QWEN3_4B_CONFIG | {"hidden_act": "gelu"}, {}, False),
        (None, {}, False),
        (None, {"weight_dtype": "int8"}, True),
    ],
)
def test_only_a_large_model_is_rounded_unasked(
    settings_with, model_with, config, flags, is_rounded
):
    model = model_with(config) if config else TINY_MODEL
    assert Choice.make(settings_with(model=model, device="cpu", **flags)).int8_weights == is_rounded


@pytest.mark.parametrize("flags", [{"engine": "vllm"}, {"dtype": "float16"}])
def test_where_it_cannot_be_had_asking_for_it_is_an_error(settings_with, flags):
    with pytest.raises(CagError, match="weight_dtype"):
        Choice.make(settings_with(model=TINY_MODEL, device="cpu", weight_dtype="int8", **flags))


def test_rounded_weights_leave_their_memory_to_kv(settings_with, model_with):
    settings = settings_with(model=model_with(QWEN3_4B_CONFIG), device="cpu", dtype="float32")
    plain = replace(Choice.make(settings), main_memory_bytes=12 * GIB)
    assert estimate_kv(plain, settings, fp8=False).tokens == 0
    assert estimate_kv(replace(plain, int8_weights=True), settings, fp8=False).tokens > 14_000


async def test_a_real_model_answers_in_8_bits_under_an_identity_of_its_own():
    engine = EmbeddedEngine.load(tiny_folder(), device="cpu", int8=True)
    question = Message("user", "What is the capital of France?")
    prompt = ChatTemplate.load(tiny_folder()).encode("Be brief.", [question])
    try:
        *pieces, _ = [each async for each in engine.generate(Prefix("a"), prompt, Sampling(12))]
    finally:
        await engine.close()
    assert "Paris" in "".join(pieces)
    assert "int8" in engine.identity
