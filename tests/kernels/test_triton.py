"""The Triton kernels against their twins: on a CUDA card, or else in Triton's interpreter."""

import random
from itertools import accumulate

import pytest
import torch
from cagserver.kernels.parts import Sequences

from cagserver.engines.embedded.attention.kernels import plain_kernels, triton_kernels
from cagserver.kernels.rowwise import Norm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PLAIN = plain_kernels()


@pytest.fixture
def kernels():
    pytest.importorskip("triton")
    torch.manual_seed(0)
    return triton_kernels(48, None)


def drawn(*shape):
    """In float16, as the interpreter cannot multiply bfloat16."""
    return torch.randn(shape, dtype=torch.float16, device=DEVICE)


def assert_close(served, expected):
    torch.testing.assert_close(served, expected, atol=0.01, rtol=0.01)


@pytest.mark.parametrize(
    ("group", "prefix", "rows", "earlier"),
    [
        (1, 1, [1], [0]),
        (4, 256, [1] * 7, [0, 1, 63, 64, 300, 5, 0]),
        (3, 333, [40, 1, 7], [0, 200, 57]),
        (4, 2500, [2], [700]),
        (2, 130, [129, 2], [3, 70]),
        (5, 64, [20], [0]),
        (7, 0, [30], [90]),
    ],
)
def test_attention_reads_only_what_each_row_may_see(kernels, group, prefix, rows, earlier):
    bounds = [0, *accumulate(map(sum, zip(rows, earlier, strict=True)))]
    slots = random.Random(0).sample(range(1000), bounds[-1])
    pool = drawn(1000, 4, 16).fill_(torch.nan)
    pool[slots] = drawn(len(slots), 4, 16)
    block = drawn(4, prefix + 200, 16).transpose(0, 1)
    block[prefix:] = torch.nan
    seen = [
        (first, first + before + row + 1)
        for first, count, before in zip(bounds, rows, earlier, strict=False)
        for row in range(count)
    ]
    numbers = slots, *zip(*seen, strict=True), [0, *accumulate(rows)], bounds
    sequences = Sequences(*(torch.tensor(part, device=DEVICE) for part in numbers), max(rows))
    queries = drawn(sum(rows), 2 * group + 4, 16)[:, : 2 * group]

    def attend(by):
        own = by.own(queries, *pool.chunk(2, 1), 0.7, sequences)
        shared = by.shared(queries, *block[:prefix].chunk(2, 1), 0.7) if prefix else None
        return by.merge(own, shared)

    assert_close(attend(kernels), attend(PLAIN))


@pytest.mark.parametrize("overflow", [torch.nan, torch.inf])
@pytest.mark.parametrize("head", [0, 3])
def test_an_overflow_reaches_its_own_sequence_and_no_other(kernels, overflow, head):
    kv, queries = drawn(4, 3, 16).transpose(0, 1), drawn(8, 3, 16).transpose(0, 1).abs()
    kv[1, head, 5] = overflow
    bounds = torch.arange(4, device=DEVICE)
    sequences = Sequences(bounds[:3] * 2, bounds[:3], bounds[1:], bounds, bounds, 1)

    def attend(by):
        pool = drawn(6, 4, 16)
        by.store(pool, sequences.slots, kv)
        return by.merge(by.own(queries, *pool.chunk(2, 1), 0.7, sequences), None)

    served = attend(kernels)
    assert served.isfinite().all(1).tolist() == [True, False, True]
    assert_close(served[::2], attend(PLAIN)[::2])


def test_add_and_norm(kernels):
    hidden, change, norm = drawn(3, 200), drawn(3, 200), Norm(drawn(200), 0.5)
    copy = hidden.clone()
    served = kernels.rowwise.add_and_norm(hidden, change, norm)
    assert_close(served, PLAIN.rowwise.add_and_norm(copy, change, norm))
    assert_close(hidden, copy)


@pytest.mark.parametrize("normed", [False, True])
def test_rotate_leaves_the_values_alone(kernels, normed):
    qkv, angles = drawn(3, 13, 16), drawn(3, 1, 8)
    turn = angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], 2)
    copy, weights = qkv.clone(), drawn(11, 16) if normed else None
    kernels.rowwise.rotate(qkv[:, :11], *turn, weights, 0.5)
    PLAIN.rowwise.rotate(copy[:, :11], *turn, weights, 0.5)
    assert_close(qkv, copy)


def test_gate(kernels):
    gate_and_up = drawn(3, 2 * 1100)
    assert_close(kernels.rowwise.gate(gate_and_up), PLAIN.rowwise.gate(gate_and_up))
