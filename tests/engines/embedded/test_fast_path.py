"""The GPU's path. The `start` fixture also runs the other files' tests on it."""

import asyncio
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from cagserver.engines.embedded import kv
from cagserver.engines.embedded.attention import kernels, selfcheck
from cagserver.engines.embedded.attention.kernels import PLAIN
from cagserver.engines.embedded.attention.layout import bucket
from cagserver.engines.embedded.decoding.sampling import SampledRow, Sampler, adjust
from cagserver.engines.embedded.network.architecture import Architecture
from cagserver.engines.embedded.network.fused import FusedNetwork
from cagserver.engines.embedded.runner import KernelRunner
from cagserver.engines.protocol import Prefix, Sampling
from cagserver.errors import CagError, Unavailable
from cagserver.kernels import gpu, rowwise
from cagserver.kernels.gpu.graphs import run_again
from cagserver.kernels.gpu.tiles import Gpu, grid_for
from cagserver.kernels.plan import END, STOP, PagedKv, Pass, Runs
from cagserver.kernels.rowwise import Rowwise
from engines.embedded.toy_models import (
    ask,
    assert_greedy,
    random_tokens,
    toy_engine,
    toy_model,
    when_idle,
)

PREFIX = Prefix("a", tuple(random_tokens(205, 0)))
PADDED = replace(PLAIN, name="padded twins", capture=run_again)


@pytest.fixture
async def start(model):
    engines = []

    def start(*candidates, **options):
        engines.append(toy_engine(model, kernels=candidates, **options))
        return engines[-1]

    yield start
    for engine in engines:
        await engine.close()


async def assert_answers_rightly(engine, model, prefix=PREFIX, requests=5):
    await engine.warm(prefix)
    questions = [random_tokens(3 + n % 9, n) for n in range(requests)]
    answers = await asyncio.gather(*(ask(engine, prefix, question, 20) for question in questions))
    for question, answer in zip(questions, answers, strict=True):
        assert_greedy(model, prefix, question, answer.tokens)


def test_buckets_waste_under_a_half():
    assert sorted({bucket(n) for n in range(1, 65)}) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
    assert all(n <= bucket(n) < 1.5 * n for n in range(1, 5000))


def aligned(queries, own, shared, scale, out):
    """Triton compiles another kernel for arguments that are not."""
    for part in (queries, out, *own.kv[:2], *(shared.kv[:2] if shared else ())):
        assert part.stride(-1) == 1 and part.numel() and part.dtype == queries.dtype
        assert all(step % 8 == 0 for step in (*part.stride()[:-1], part.storage_offset()))
    assert out.is_contiguous() and own.runs.entries.is_contiguous()
    PLAIN.attend(queries, own, shared, scale, out)


async def test_a_gpus_layout_suits_its_kernels_and_its_snapshots(start, model, tmp_path):
    strict = replace(PADDED, attend=aligned)
    for reused in (0, 205):
        engine = start(strict, snapshot_folder=tmp_path, weights_id="w")
        assert engine.kernels is strict
        assert (await engine.warm(PREFIX)).reused_tokens == reused
        await assert_answers_rightly(engine, model, requests=64)
        await engine.close()


@torch.library.custom_op("tests::attend", mutates_args=["out"])
def launch(queries: Tensor, parts: list[Tensor], scale: float, out: Tensor) -> None:
    passes = [
        Pass(PagedKv(*parts[at : at + 2]), Runs(*parts[at + 2 : at + 4], 0, 0))
        for at in range(0, len(parts), 4)
    ]
    PLAIN.attend(queries, *[*passes, None][:2], scale, out)


def as_one_operation(queries, own, shared, scale, out):
    """As a kernel does, it reads its plan when it runs, and not when it is recorded."""
    passes = filter(None, (own, shared))
    parts = [part for kv, runs in passes for part in (*kv[:2], runs.table, runs.entries)]
    launch(queries, parts, scale, out)


class Tape(TorchDispatchMode):
    """As a CUDA graph does, it repeats operations on the same memory, with no Python between."""

    def __init__(self, work):
        super().__init__()
        self.operations = []
        with self:
            work()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert "_local_scalar_dense" not in str(operation), "a capture cannot wait for the device"
        result = operation(*args, **kwargs or {})
        self.operations.append((operation, args, kwargs or {}, result))
        return result

    def __call__(self):
        for operation, args, kwargs, result in self.operations:
            again = operation(*args, **kwargs)
            many = isinstance(result, list | tuple)
            for old, new in zip(result, again, strict=True) if many else [(result, again)]:
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


async def test_recorded_operations_serve_later_steps_and_are_dropped_with_their_memory(
    start, model
):
    engine = start(replace(PLAIN, attend=as_one_operation, capture=Tape), drafts=False)
    for seed in range(3):
        prefix, replays = Prefix("a", tuple(random_tokens(205, seed))), engine.loop.runner.replays
        await assert_answers_rightly(engine, model, prefix)
        assert engine.loop.runner.replays > replays + 5
        engine.release(prefix)


def in_base_two(queries, own, shared, scale, out):
    PLAIN.attend(queries, own, shared, scale * 1.4427, out)


def never_causal(queries, own, shared, scale, out):
    entries = own.runs.entries.clone()
    entries[:, END] = entries[entries[:, STOP] - 1, END]
    PLAIN.attend(queries, Pass(own.kv, replace(own.runs, entries=entries)), shared, scale, out)


def one_key_short(queries, own, shared, scale, out):
    if shared:
        entries = shared.runs.entries.clone()
        entries[:, END] -= 1
        shared = Pass(shared.kv, replace(shared.runs, entries=entries))
    PLAIN.attend(queries, own, shared, scale, out)


def keys_for_values(queries, own, shared, scale, out):
    PLAIN.attend(queries, Pass(PagedKv(own.kv.values, own.kv.keys), own.runs), shared, scale, out)


def forgets_the_sum(hidden, change, norm):
    return norm(hidden + change)


def turns_backwards(heads, cos, sin, *norm):
    return rowwise.rotate(heads, cos, -sin, *norm)


def missing(*arguments):
    raise RuntimeError("no kernel for this card")


@pytest.mark.parametrize(
    "fault",
    [
        {"attend": in_base_two},
        {"attend": missing},
        {"attend": never_causal},
        {"attend": one_key_short},
        {"attend": keys_for_values},
        {"attend": lambda queries, own, shared, *rest: PLAIN.attend(queries, own, None, *rest)},
        {"rowwise": Rowwise(add_and_norm=forgets_the_sum)},
        {"rowwise": Rowwise(rotate=turns_backwards)},
        {"rowwise": Rowwise(gate=lambda both: rowwise.gate(both.flip(1)))},
        {"capture": missing},
        {"capture": lambda work: lambda: None},
    ],
)
async def test_a_faulty_path_is_named_and_the_next_is_used(start, model, caplog, fault):
    faulty = replace(PADDED, name="the faulty one", **fault)
    assert start(faulty, PADDED).kernels is PADDED
    assert "Not using the faulty one" in caplog.text
    engine = start(faulty)
    assert engine.kernels is PLAIN
    await assert_answers_rightly(engine, model)


async def test_sound_kernels_for_rows_pass_the_check_and_serve(start, model):
    calls = []

    def gate(gate_and_up):
        calls.append(len(gate_and_up))
        return rowwise.gate(gate_and_up)

    engine = start(replace(PADDED, rowwise=Rowwise(gate=gate)))
    calls.clear()
    await assert_answers_rightly(engine, model)
    assert calls


def a_cards_shape(dtype=torch.bfloat16, head_size=128):
    return kv.KvShape(2, 2, 2, head_size, dtype, torch.device("cuda"))


def test_a_card_without_triton_is_left_to_the_twins(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, f"{gpu.__name__}.attention", raising=False)
    monkeypatch.delattr(gpu, "attention", raising=False)
    assert kernels.kernels_for(a_cards_shape()) == []
    assert "without our kernels" in caplog.text and "triton" in caplog.text


@pytest.mark.parametrize(
    ("capability", "shape", "reason"),
    [
        ((8, 0), a_cards_shape(), None),
        ((12, 0), a_cards_shape(torch.float16, 256), None),
        ((7, 5), a_cards_shape(), "older than Ampere"),
        ((9, 0), a_cards_shape(torch.float32), "only bfloat16"),
        ((9, 0), a_cards_shape(head_size=96), "size 96"),
    ],
)
def test_a_card_gets_triton_or_the_reason_why_not(monkeypatch, caplog, capability, shape, reason):
    pytest.importorskip("triton")
    monkeypatch.setattr(Gpu, "of", lambda device: Gpu(100, capability))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    in_graphs = [each.capture is not None for each in kernels.kernels_for(shape)]
    assert in_graphs == ([] if reason else [True, False])
    assert reason in caplog.text if reason else not caplog.text


@pytest.mark.parametrize("capability", [(8, 6), (9, 0)])
@pytest.mark.parametrize("group", [1, 4, 7])
async def test_the_check_at_start_up_uses_every_variant_that_serving_does(capability, group):
    variants = set()

    def attend(queries, own, shared, scale, out):
        for each in filter(None, (own, shared)):
            grid = grid_for(Gpu(100, capability), each.runs, each.kv, group, shared=each is shared)
            variants.add((grid.tile, grid.copied, each.kv.page_size))
        PLAIN.attend(queries, own, shared, scale, out)

    model = toy_model(num_attention_heads=group, num_key_value_heads=1, hidden_size=28)
    engine = toy_engine(model, kernels=[replace(PADDED, attend=attend)])
    checked = set(variants)
    for length in (5, 205, 700):
        prefix = Prefix(str(length), tuple(random_tokens(length, length)))
        await engine.warm(prefix)
        await asyncio.gather(*(ask(engine, prefix, random_tokens(n, n)) for n in (1, 40, 300)))
    await engine.close()
    assert variants == checked


async def test_a_capture_that_fails_later_costs_no_answer(start, model, caplog):
    engine = start(PADDED)
    engine.loop.runner.capture = missing
    await assert_answers_rightly(engine, model)
    assert caplog.text.count("without graphs") == 1


def out_of_memory(*arguments, **options):
    raise torch.OutOfMemoryError


async def test_a_step_that_runs_out_of_memory_fails_only_what_cannot_run_alone(start, model):
    def small(queries, own, *rest):
        (out_of_memory if len(own.runs.table) > 1100 else PLAIN.attend)(queries, own, *rest)

    engine = start(replace(PLAIN, attend=small))
    questions = [random_tokens(count, count) for count in (600, 601, 1200)]
    *answers, failure = await asyncio.gather(
        *(ask(engine, Prefix("a"), question) for question in questions), return_exceptions=True
    )
    assert isinstance(failure, Unavailable) and "out of memory" in str(failure)
    for question, answer in zip(questions, answers, strict=False):
        assert_greedy(model, Prefix("a"), question, answer.tokens)


async def test_memory_taken_by_another_process_stops_no_engine(start, model, monkeypatch):
    engine = start(PADDED)
    await engine.warm(PREFIX)
    monkeypatch.setattr(kv.KvShape, "zeros", out_of_memory)
    engine.release(PREFIX)
    with pytest.raises(CagError, match="out of memory"):
        await engine.warm(Prefix("b", (1, 2, 3)))
    assert await when_idle(engine, lambda: engine.fault) is None
    assert_greedy(model, PREFIX, [1], (await ask(engine, PREFIX, [1])).tokens)
    with pytest.raises(CagError, match="do not fit"):
        start()


@torch.inference_mode()
def test_a_step_and_its_sampling_read_nothing_back_from_the_device():
    """Tensors on the meta device have shapes and no contents, and do not mix with the host's."""
    meta = torch.device("meta")
    model = toy_model("qwen3", head_dim=16).to(meta, torch.bfloat16)
    network = FusedNetwork(
        model, Architecture.of(model.config), kv.KvShape(2, 2, 2, 16, torch.bfloat16, meta)
    )
    pool = kv.SlotPool(network.shape, 2048)
    runner = KernelRunner(network, pool, replace(PADDED, attend=lambda *arguments: None))
    how = Sampling(9, temperature=1, top_p=0.5, frequency_penalty=1, logit_bias=((1, 2.0),))
    for spans in selfcheck.trial_steps(network, pool):
        logits = runner(spans).float()
        assert logits.shape == (sum(span.wanted for span in spans), network.vocabulary)
    assert runner.capture and runner.replays
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "Generator", lambda device, on_host=torch.Generator: on_host())
        adjust(logits, [SampledRow(row, Sampler(how), [3, 3]) for row in (0, 2)])


def test_gpu_check_runs_at_toy_size_without_the_servers_packages(tmp_path, monkeypatch):
    absent = ["pydantic", "pydantic_settings", "fastapi", "starlette", "uvicorn", "aiohttp"]
    absent += ["redis", "llguidance", "sentence_transformers", "psutil", "vllm", "triton"]
    blocker = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    (tmp_path / "sitecustomize.py").write_text(blocker)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = Path(__file__).parents[3] / "scripts" / "gpu-check"
    done = subprocess.run([script, "--tiny"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("  ok\n") == 16 and done.stdout.count("were prefilled") == 4
    assert "vLLM's kernel was not timed" in done.stdout and "nan" not in done.stdout.split()
