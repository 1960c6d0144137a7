"""The GPU check's step over paged KV, at toy size."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from cagserver.doctor.gpu import paged_timing
from cagserver.doctor.gpu.models import NAMES, Scale
from cagserver.doctor.gpu.paged import Case, PagedBatch, PagedStep, shared_layer
from cagserver.engines.embedded.attention.kernels import PLAIN
from cagserver.engines.embedded.kv import KvShape, SlotPool
from cagserver.engines.embedded.network.loading import build_network
from cagserver.engines.embedded.runner import KernelRunner
from cagserver.engines.embedded.step import Span
from cagserver.kernels.plan import END, OFFSET
from engines.embedded.toy_models import toy_model

SCALE = replace(Scale.of(tiny=True), steps=2)


def flash_attention(
    *, q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k,
    softmax_scale, causal, block_table, fa_version, num_splits,
):  # fmt: skip
    """vLLM's arguments. KV is [blocks, block size, heads, head size]."""
    assert cu_seqlens_q.dtype == seqused_k.dtype == block_table.dtype == torch.int32
    for row, (pages, length) in enumerate(zip(block_table, seqused_k, strict=True)):
        keys, values = (part[pages].flatten(0, 1)[:length].transpose(0, 1) for part in (k, v))
        out[row] = functional.scaled_dot_product_attention(
            q[row, :, None], keys, values, scale=softmax_scale, enable_gqa=True
        )[:, 0]


@pytest.mark.parametrize("kernel", [flash_attention, lambda out, **rest: out.zero_()])
def test_vllms_kernel_is_timed_only_if_it_computes_the_same(monkeypatch, capsys, kernel):
    module = SimpleNamespace(
        flash_attn_varlen_func=kernel, get_flash_attn_version=lambda head_size: 3
    )
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.fa_utils", module)
    assert paged_timing.time_paged(SCALE, NAMES[0])
    said = capsys.readouterr().out
    assert said.count("  ok\n") == 4
    assert ("not timed" in said) == ("off by 100%" in said) == (kernel is not flash_attention)


def test_attention_that_skips_the_prefix_fails_the_check(monkeypatch, capsys):
    def own_pass_only(batch, attend):
        return shared_layer(batch, lambda rows, own, _, *rest: attend(rows, own, None, *rest))

    monkeypatch.setattr(paged_timing, "shared_layer", own_pass_only)
    assert not paged_timing.time_paged(SCALE, NAMES[0])
    assert "FAILED" in capsys.readouterr().out


def test_each_tenant_is_one_group():
    shape = KvShape(1, 1, 1, 2, torch.float32, torch.device("cpu"))
    _, shared = PagedBatch(shape, Case(4, 1000, 12, 50), 16).plan()
    assert shared.entries[:, END].tolist() == [992] * 12
    assert shared.entries[:, OFFSET].unique(return_counts=True)[1].tolist() == [3] * 4


@torch.inference_mode()
def test_the_paged_step_does_the_work_of_the_embedded_engines():
    network, case = build_network(toy_model()), Case(1, 300, 2, 1)
    batch, logits = PagedBatch(network.shape, case, 16), []
    blocks = [network.shape.new_block(case.prefix) for _ in range(2)]
    pool = SlotPool(network.shape, 2)
    for pages, block in zip(batch.table, blocks, strict=True):
        for layer in range(network.shape.layers):
            kv = torch.cat(batch.kv(layer)[:2], 1)[pages].transpose(0, 1).flatten(1, 2)
            block[layer, :, : case.prefix] = kv[:, : case.prefix]
    layer = shared_layer(batch, PLAIN.attend)
    PagedStep(lambda step: logits.append(network(step)), PLAIN, batch, layer)()
    spans = [Span("", [at], blocks[at], case.prefix, pool.take(1), 1) for at in range(2)]
    torch.testing.assert_close(logits[0], KernelRunner(network, pool, PLAIN)(spans))
