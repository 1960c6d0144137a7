"""The compiled kernel against plain transformers, at sizes that fit none of its tiles."""

import copy
import random

import pytest
import torch
from llvmlite import binding

from cagserver.engines.embedded.compiled.network import CompiledNetwork
from cagserver.engines.embedded.compiled.sizes import ModelSizes
from cagserver.engines.embedded.kv import SlotPool
from cagserver.engines.embedded.network.architecture import Architecture
from cagserver.engines.embedded.network.fused import FusedNetwork
from cagserver.engines.embedded.network.loading import build_network
from cagserver.engines.embedded.network.stock import StockNetwork
from cagserver.engines.embedded.step import Span
from cagserver.kernels.cpu import processor as processors
from cagserver.kernels.cpu.processor import Processor
from engines.embedded.toy_models import plain_logits, random_tokens, toy_model

pytestmark = pytest.mark.skipif(not Processor.for_dtype(torch.float32), reason="needs x86 Linux")

TARGETS = {
    "avx2": (torch.float32, Processor("haswell", "", 8, 16)),
    "avx512f": (torch.float32, Processor("skylake-avx512", "", 16, 32)),
    "avx512bf16": (torch.bfloat16, Processor("cooperlake", "", 16, 32)),
}
RUNNABLE = [target for target in TARGETS if binding.get_host_cpu_features().get(target)]


@pytest.fixture(autouse=True)
def plain_torch():
    threads = torch.get_num_threads()
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def compiled(model, target):
    dtype, processor = TARGETS[target]
    sizes = ModelSizes.of(Architecture.of(model.config), dtype, processor)
    return CompiledNetwork(copy.deepcopy(model).to(dtype), sizes)


@pytest.fixture(autouse=True)
def poisoned_workspace():
    """In this mode, `torch.empty` sets every bit of a byte tensor, which reads as NaN."""
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1, dtype=torch.uint8) == 255
    yield
    torch.use_deterministic_algorithms(False)


def poisoned(network, prefix_tokens, slots):
    """Memory in which reading what was never written shows."""
    block, pool = network.shape.new_block(prefix_tokens), SlotPool(network.shape, slots)
    for memory in (block, *pool.layers):
        memory.fill_(torch.nan)
    return block, pool


def error(logits, exact):
    return float(((logits - exact).norm(dim=1) / exact.norm(dim=1)).max())


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("seed", range(5))
def test_any_shape_and_batch_on_any_number_of_threads(seed, target):
    chance = random.Random(seed)
    heads = chance.randint(1, 3)
    query_heads = heads * (1, 3, 7, 2, 13)[seed]
    model = toy_model(
        ("llama", "qwen3", "smollm3", "qwen3", "llama")[seed],
        **({"no_rope_layers": [0, 1]} if seed == 2 else {}),
        num_key_value_heads=heads,
        num_attention_heads=query_heads,
        head_dim=(6, 80, 32, 128, 10)[seed],
        hidden_size=2 * query_heads * chance.randint(5, 20),
        intermediate_size=2 * chance.randint(1, 60),
        vocab_size=chance.randint(96, 200),
        attention_bias=chance.random() < 0.5,
        tie_word_embeddings=chance.random() < 0.5,
        initializer_range=0.1,
    ).to(TARGETS[target][0])
    network = compiled(model, target)
    prefix = random_tokens(chance.choice([255, 256, 257, 700]), seed)
    block, pool = poisoned(network, len(prefix), 4000)
    scattered = chance.sample(range(4000), 4000)
    texts, served = [], []

    def run(spans):
        torch.set_num_threads(chance.randint(1, 5))
        served.append(network.run(pool, spans))

    for start in range(0, len(prefix), 200):
        run([Span("", prefix[start : start + 200], block, start, None, 0)])
    lengths = [len(prefix)] * 3 + [0, chance.randint(1, 200)]
    sequences = [(length, [], []) for length in lengths]
    for _ in range(4):
        spans = []
        for length, tokens, slots in sequences:
            new = random_tokens(chance.choice([1, 1, 2, 13, 140]), chance.random())
            tokens += new
            slots += [scattered.pop() for _ in new]
            wanted = min(len(new), chance.choice([0, 1, 5]))
            spans.append(Span("", new, block if length else None, length, slots[:], wanted))
            texts += [(prefix[:length] + tokens, wanted)] if wanted else []
        run(spans)

    def plain():
        return torch.cat([plain_logits(model, text)[-wanted:] for text, wanted in texts]).float()

    rounded = plain()
    model.float()
    exact = plain()
    assert error(torch.cat(served), exact) < max(2e-5, 1.5 * error(rounded, exact))


@pytest.mark.parametrize("target", RUNNABLE)
def test_a_broken_sequence_shows_and_harms_no_other(model, target):
    network = compiled(model, target)
    block, pool = poisoned(network, 40, 64)
    network.run(pool, [Span("", random_tokens(40, 0), block, 0, None, 0)])
    sound = Span("", [1, 2, 3], block, 40, [10, 11, 12], 1)
    broken = Span("", [4], block, 40, [13, 14], 1)  # nothing has written its first slot
    alone, together = network.run(pool, [sound]), network.run(pool, [broken, sound])
    assert together[0].isnan().all()
    assert torch.equal(together[1:], alone)


@pytest.mark.parametrize(
    ("kind", "options", "dtype", "expected"),
    [
        ("llama", {}, torch.float32, CompiledNetwork),
        ("llama", {}, torch.float16, FusedNetwork),
        ("llama", {"intermediate_size": 47}, torch.float32, FusedNetwork),
        ("qwen3_moe", {"num_experts": 8, "moe_intermediate_size": 16}, torch.float32, FusedNetwork),
        ("olmo2", {}, torch.float32, StockNetwork),
    ],
)
def test_what_the_kernel_does_not_suit_runs_on_torch(kind, options, dtype, expected):
    assert type(build_network(toy_model(kind, **options).to(dtype), compiled=True)) is expected


def test_a_system_that_forbids_generated_code_runs_on_torch(monkeypatch):
    def forbid():
        raise PermissionError

    monkeypatch.setattr(processors.binding, "check_jit_execution", forbid)
    assert type(build_network(toy_model(), compiled=True)) is FusedNetwork
