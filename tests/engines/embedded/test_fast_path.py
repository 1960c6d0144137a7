"""The GPU's path. The `start` fixture also runs the other files' tests on it."""

import asyncio
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cagserver.doctor.gpu.baseline import BaselineRunner, cudnn
from torch.utils._python_dispatch import TorchDispatchMode

from cagserver.engines.embedded import kv
from cagserver.engines.embedded.attention import kernels, selfcheck
from cagserver.engines.embedded.attention.kernels import plain_kernels
from cagserver.engines.embedded.attention.layout import bucket
from cagserver.engines.embedded.decoding.sampling import Choice, Sampler, adjust
from cagserver.engines.embedded.network.fused import FusedNetwork
from cagserver.engines.embedded.runner import FastRunner
from cagserver.engines.protocol import Prefix, Sampling
from cagserver.errors import CagError, Unavailable
from cagserver.kernels import gpu, rowwise
from cagserver.kernels.gpu import library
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
PLAIN = plain_kernels()
FLASH = replace(PLAIN, shared=library.shared, own=library.own)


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


def flash_on_a_cpu(
    queries, keys, values, row_bounds, key_bounds, most_rows, most_keys, dropout, causal, _, scale
):
    """torch's CUDA operator: what it asks of its arguments, and how it lays out its results."""
    for part in (queries, keys, values):
        assert part.stride(-1) == 1 and part.numel() and part.dtype == queries.dtype
        assert all(step % 8 == 0 for step in (*part.stride()[:-1], part.storage_offset()))
    if row_bounds is None:
        out, log_sums = PLAIN.shared(queries[0], keys[0], values[0], scale)
        return out, log_sums.mT.contiguous()
    assert row_bounds.dtype == key_bounds.dtype == torch.int32
    out = torch.full_like(queries, torch.nan)
    log_sums = out[..., 0].clone()
    bounds = (pairwise(part.tolist()) for part in (row_bounds, key_bounds))
    for rows, seen in zip(*bounds, strict=True):
        rows, seen = slice(*rows), slice(*seen)
        count, length = len(queries[rows]), len(keys[seen])
        assert count <= most_rows and length <= most_keys
        if count:
            later = torch.ones(count, length, dtype=torch.bool).triu(length - count + 1)
            one = PLAIN.shared(queries[rows], keys[seen], values[seen], scale, later & causal)
            out[rows], log_sums[rows] = one[0][0], one[1][0]
    return out, log_sums.T.contiguous()


async def test_a_gpus_layout_suits_its_kernels_and_its_snapshots(
    start, model, monkeypatch, tmp_path
):
    monkeypatch.setattr(torch.ops.aten._flash_attention_forward, "default", flash_on_a_cpu)
    for reused in (0, 205):
        engine = start(FLASH, snapshot_folder=tmp_path, weights_id="w")
        assert engine.kernels
        assert (await engine.warm(PREFIX)).reused_tokens == reused
        await assert_answers_rightly(engine, model, requests=64)
        await engine.close()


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
    engine = start(replace(PLAIN, capture=Tape), drafts=False)
    for seed in range(3):
        prefix, replays = Prefix("a", tuple(random_tokens(205, seed))), engine.loop.runner.replays
        await assert_answers_rightly(engine, model, prefix)
        assert engine.loop.runner.replays > replays + 5
        engine.release(prefix)


def in_base_two(*arguments):
    out, log_sums = PLAIN.shared(*arguments)
    return out, log_sums * 1.4427


def never_causal(queries, keys, values, scale, sequences):
    ends = sequences.key_bounds[torch.searchsorted(sequences.key_bounds, sequences.ends)]
    return PLAIN.own(queries, keys, values, scale, replace(sequences, ends=ends))


def forgets_the_sum(hidden, change, norm):
    return norm(hidden + change)


def turns_backwards(heads, cos, sin, *norm):
    return rowwise.rotate(heads, cos, -sin, *norm)


def missing(*arguments):
    raise RuntimeError("no kernel for this card")


@pytest.mark.parametrize(
    "fault",
    [
        {"shared": in_base_two},
        {"shared": missing},
        {"own": never_causal},
        {"store": lambda pool, slots, kv: PLAIN.store(pool, slots, kv.flip(1))},
        {"merge": lambda first, second: PLAIN.merge(second or first, None)},
        {"rowwise": Rowwise(add_and_norm=forgets_the_sum)},
        {"rowwise": Rowwise(rotate=turns_backwards)},
        {"rowwise": Rowwise(gate=lambda both: rowwise.gate(both.flip(1)))},
        {"capture": missing},
        {"capture": lambda work: lambda: None},
    ],
)
async def test_a_faulty_path_is_named_and_the_next_is_used(start, model, caplog, fault):
    faulty = replace(PLAIN, name="the faulty one", **fault)
    assert start(faulty, PLAIN).kernels is PLAIN
    assert "Not using the faulty one" in caplog.text
    engine = start(faulty)
    assert engine.kernels is None
    await assert_answers_rightly(engine, model)


async def test_sound_kernels_for_rows_pass_the_check_and_serve(start, model):
    calls = []

    def gate(gate_and_up):
        calls.append(len(gate_and_up))
        return rowwise.gate(gate_and_up)

    engine = start(replace(PLAIN, rowwise=Rowwise(gate=gate)))
    calls.clear()
    await assert_answers_rightly(engine, model)
    assert calls


def test_a_card_without_triton_has_the_librarys_kernels(monkeypatch, caplog):
    card = SimpleNamespace(major=9, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, f"{gpu.__name__}.attention", raising=False)
    monkeypatch.delattr(gpu, "attention", raising=False)
    candidates = kernels.cuda_kernels(torch.device("cuda"))
    assert [each.own for each in candidates] == [library.own] * 2 and candidates[0].capture
    assert "Not using Triton" in caplog.text


async def test_a_capture_that_fails_later_costs_no_answer(start, model, caplog):
    engine = start(PLAIN)
    engine.loop.runner.capture = missing
    await assert_answers_rightly(engine, model)
    assert caplog.text.count("without graphs") == 1


def out_of_memory(*arguments, **options):
    raise torch.OutOfMemoryError


async def test_a_step_that_runs_out_of_memory_fails_only_what_cannot_run_alone(start, model):
    def small(queries, keys, values, scale, sequences):
        own = out_of_memory if len(sequences.slots) > 1100 else PLAIN.own
        return own(queries, keys, values, scale, sequences)

    engine = start(replace(PLAIN, own=small))
    questions = [random_tokens(count, count) for count in (600, 601, 1200)]
    *answers, failure = await asyncio.gather(
        *(ask(engine, Prefix("a"), question) for question in questions), return_exceptions=True
    )
    assert isinstance(failure, Unavailable) and "out of memory" in str(failure)
    for question, answer in zip(questions, answers, strict=False):
        assert_greedy(model, Prefix("a"), question, answer.tokens)


async def test_memory_taken_by_another_process_stops_no_engine(start, model, monkeypatch):
    engine = start(PLAIN)
    await engine.warm(PREFIX)
    monkeypatch.setattr(kv.KvShape, "zeros", out_of_memory)
    engine.release(PREFIX)
    with pytest.raises(CagError, match="out of memory"):
        await engine.warm(Prefix("b", (1, 2, 3)))
    assert await when_idle(engine, lambda: engine.fault) is None
    assert_greedy(model, PREFIX, [1], (await ask(engine, PREFIX, [1])).tokens)
    with pytest.raises(CagError, match="do not fit"):
        start()


async def test_the_baseline_computes_the_same(start, model):
    engine = start(PLAIN, drafts=False)
    engine.loop.runner = BaselineRunner(engine.loop.network, engine.loop.pool, PLAIN)
    await assert_answers_rightly(engine, model)


def test_the_baselines_kernels_are_called_as_torch_declares_them():
    with torch.device("meta"):
        queries, keys = torch.empty(40, 8, 64).bfloat16(), torch.empty(99, 2, 64).bfloat16()
    for kernel in (library.flash, cudnn):
        assert [part.shape for part in kernel(queries, keys, keys, 0.1)] == [(40, 8, 64), (40, 8)]


@torch.inference_mode()
def test_a_step_and_its_sampling_read_nothing_back_from_the_device():
    """Tensors on the meta device have shapes and no contents, and do not mix with the host's."""
    meta = torch.device("meta")
    model = toy_model("qwen3", head_dim=16).to(meta, torch.bfloat16)
    network = FusedNetwork(model, kv.KvShape(2, 2, 2, 16, torch.bfloat16, meta))
    pool = kv.SlotPool(network.shape, 2048)
    runner = FastRunner(network, pool, FLASH)
    how = Sampling(9, temperature=1, top_p=0.5, frequency_penalty=1, logit_bias=((1, 2.0),))
    for spans in selfcheck._steps(network, pool):
        logits = runner(spans).float()
        assert logits.shape == (sum(span.wanted for span in spans), network.vocabulary)
    assert runner.capture and runner.replays
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "Generator", lambda device, on_host=torch.Generator: on_host())
        adjust(logits, [Choice(row, Sampler(how), [3, 3]) for row in (0, 2)])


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
    assert done.stdout.count("  ok\n") == 12 and done.stdout.count("were prefilled") == 4
