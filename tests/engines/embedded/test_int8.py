"""8-bit weights against plain transformers that is given the same rounded numbers."""

import copy
import random
from dataclasses import replace

import pytest
import torch
from llvmlite import binding

from cagserver.engines.embedded.compiled.forward import compile_forward
from cagserver.engines.embedded.compiled.network import CompiledNetwork
from cagserver.engines.embedded.compiled.sizes import ModelSizes
from cagserver.engines.embedded.kv import SlotPool
from cagserver.engines.embedded.network.architecture import Architecture
from cagserver.engines.embedded.step import Span
from cagserver.kernels.cpu import int8
from cagserver.kernels.cpu.language import WORD, Code, Value
from cagserver.kernels.cpu.processor import Processor
from engines.embedded.toy_models import plain_logits, random_tokens, toy_model

HERE = Processor.for_dtype(torch.float32)
pytestmark = pytest.mark.skipif(not HERE, reason="needs x86 Linux")


@pytest.fixture(autouse=True)
def plain_torch():
    threads = torch.get_num_threads()
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def byte_by_byte(total, unsigned, signed):
    """What Intel's manual says that VPDPBUSD does."""
    for shift in (0, 8, 16, 24):
        top = (signed << shift).raw
        with_sign = Value(total.code, total.code.builder.ashr(top, (signed.alike(24))[1]))
        total += ((unsigned << shift) >> 24) * with_sign
    return total


@pytest.fixture(params=["16 bits", "8 bits"])
def processor(request, monkeypatch):
    if request.param == "16 bits":
        yield replace(HERE, has_vnni=False)
    elif HERE.has_vnni:
        yield HERE
    else:
        monkeypatch.setattr(int8, "add_byte_products", byte_by_byte)
        yield replace(HERE, has_vnni=True, lanes=16)
        compile_forward.cache_clear()


def rounded(values, block, top):
    blocks = values.unflatten(-1, (-1, block))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / top
    return ((blocks / scales).round() * scales).flatten(-2)


def with_rounding(model, block, top):
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded(layer.weight.data, block, 127)
            layer.register_forward_pre_hook(lambda _, rows: rounded(rows[0], block, top))
    return model


def network_for(model, processor):
    sizes = ModelSizes.of(Architecture.of(model.config), torch.float32, processor, int8=True)
    return CompiledNetwork(copy.deepcopy(model), sizes), sizes.blocks.size


def errors(logits, exact):
    return (logits - exact).norm(dim=1) / exact.norm(dim=1)


@pytest.mark.parametrize(("block", "kind"), [(16, "qwen2"), (128, "llama")])
def test_it_computes_what_the_rounded_model_does(processor, block, kind):
    model = toy_model(
        kind,
        hidden_size=3 * block,
        intermediate_size=5 * block,
        head_dim=block // 2,
        vocab_size=101,
        tie_word_embeddings=block == 128,
        initializer_range=0.3 / block**0.5,
    )
    model.model.layers[0].mlp.up_proj.weight[:block] = 0
    model.model.layers[0].input_layernorm.weight[5] = 30
    network, size = network_for(model, processor)
    assert size == block
    chance, tokens, served = random.Random(0), [], []
    pool = SlotPool(network.shape, 200)
    for count in (1, 2, 3, 5, 7, 13, 25):
        torch.set_num_threads(chance.randint(1, 3))
        tokens += (new := random_tokens(count, count))
        served.append(network.run(pool, [Span("", new, None, 0, list(range(len(tokens))), count)]))
    logits = torch.cat(served)

    twin = with_rounding(model, block, 127 if processor.has_vnni else 32767)
    loss = errors(logits, plain_logits(model, tokens))
    assert loss.median() < 0.1
    # Once a value falls on the other side of a rounding step, all that follows it differs.
    assert errors(logits, plain_logits(twin, tokens)).min() < 1e-4 < loss.min()
    assert errors(logits, plain_logits(twin, tokens)).max() < loss.max()


def test_a_broken_sequence_shows_and_harms_no_other(processor):
    network, _ = network_for(toy_model(), processor)
    pool = SlotPool(network.shape, 8)
    for layer in pool.layers:
        layer.fill_(torch.nan)
    sound, broken = Span("", [1, 2], None, 0, [0, 1], 1), Span("", [4], None, 0, [2, 3], 1)
    alone, together = network.run(pool, [sound]), network.run(pool, [broken, sound])
    assert together[0].isnan().all()
    assert torch.equal(together[1:], alone)


@pytest.mark.parametrize(("name", "lanes"), [("alderlake", 8), ("znver4", 16)])
def test_processors_that_multiply_bytes_get_that_instruction(name, lanes):
    code = Code("kernel")
    words = code.argument.to(WORD)
    words[0] = int8.add_byte_products(*(words.load(at * lanes, lanes) for at in range(3)))
    code.end()
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(name)
    module = binding.parse_assembly(str(code.module))
    module.verify()
    assert "vpdpbusd" in machine.emit_assembly(module)
