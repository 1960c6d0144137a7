"""The CPU's packed copy of a prefix. The exactness tests run on it too."""

import gc
import weakref

import pytest
import torch

from cagserver.engines.embedded.attention import packed
from cagserver.engines.embedded.attention.portable import PortableAttention
from cagserver.engines.embedded.kv import KvShape, SlotPool, keys_and_values
from cagserver.engines.embedded.network.linear import can_pack
from cagserver.engines.embedded.step import Span
from cagserver.kernels.parts import plain_shared

CPU = torch.device("cpu")


def packable(dtype, capacity=2000):
    if not can_pack(dtype, CPU):
        pytest.skip("this processor's products take no packed weights")
    shape = KvShape(1, 2, 3, 16, dtype, CPU)
    return shape, PortableAttention(shape, SlotPool(shape, capacity))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 90])
@pytest.mark.parametrize("offset", [-120, -60, -34, -20, 0, 16, 30, 40, 60, 120])
def test_scores_of_any_size_are_weighed_rightly(dtype, rows, offset, monkeypatch):
    monkeypatch.setattr(packed, "_SCORES", 20_000)
    shape, memory = packable(dtype)
    torch.manual_seed(0)
    # Whole numbers, whose products bfloat16 holds exactly, so that only the weighing is on trial.
    queries = torch.randint(-1, 2, (rows, 6, 16)).to(dtype)
    kv = torch.randint(-1, 2, (300 + rows, 4, 16)).to(dtype)
    queries[..., 0], kv[:, :2, 0] = 1, offset
    queries[..., 8:] = 0
    block = shape.new_block(300)
    for part, drawn in zip(keys_and_values(block), kv[:300].chunk(2, 1), strict=True):
        part[0, :, :300] = drawn.transpose(0, 1)

    step = memory.plan([Span("", [0] * rows, block, 300, memory.pool.take(rows), rows)])
    step.store(0, kv[300:])
    served = step.attend(0, queries, 1.0).float()

    later = torch.ones(rows, len(kv), dtype=torch.bool).triu(301)
    expected = plain_shared(queries.float(), *kv.chunk(2, 1), 1.0, later)[0]
    error = (served - expected[0].flatten(1)).norm() / expected.norm()
    in_range = bool(memory.packed.of(block).layers)
    assert error < (1e-4 if dtype == torch.float32 else 0.03 if in_range else 0.1)
    assert in_range == (-30 < offset < (20 if dtype == torch.float32 else 31))


def test_copies_are_bounded_and_go_with_their_blocks():
    shape, memory = packable(torch.float32)
    first, second = shape.new_block(600), shape.new_block(600)
    copy = weakref.ref(memory.packed.of(first))
    assert memory.packed.of(first) is copy() and memory.packed.of(second) is None
    gc.disable()
    try:
        del first
        assert copy() is None and memory.packed.of(second)
    finally:
        gc.enable()
