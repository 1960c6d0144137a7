"""The Triton kernels against plain attention: on a CUDA card, or else in Triton's interpreter."""

import random
from functools import partial

import pytest
import torch

from cagserver.kernels import plain, rowwise
from cagserver.kernels.gpu.tiles import Gpu, grid_for
from cagserver.kernels.plan import END, PagedKv, Pass, Runs
from cagserver.kernels.rowwise import Norm
from support.batches import ORDERS, PADDING, Batch, Request, random_requests

attention = pytest.importorskip("cagserver.kernels.gpu.attention")
triton_rowwise = pytest.importorskip("cagserver.kernels.gpu.rowwise")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter runs programs one by one, so these have few processors to fill.
AMPERE, ADA, HOPPER = Gpu(4, (8, 6)), Gpu(4, (8, 9)), Gpu(6, (9, 0))
# It cannot multiply bfloat16.
on_device = partial(Batch, dtype=torch.float16, device=DEVICE)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def attend_on(gpu):
    """A real card runs every case in its own way."""
    real = Gpu.of(torch.device(DEVICE)) if DEVICE == "cuda" else gpu
    return partial(attention.attend, real)


def drawn(*shape):
    return torch.randn(shape, dtype=torch.float16, device=DEVICE)


def assert_close(served, expected):
    torch.testing.assert_close(served, expected, atol=0.01, rtol=0.01)


def mixed(page):
    """Two tenants in turns, with drafts, a question, a stranger and padding."""
    first, second = (("first", -(-330 // page)),), (("second", -(-270 // page)),)
    return [
        Request(first, 1),
        Request(second, 70, 3),
        Request((), 131),
        Request(first, page + 9, 9),
        Request(second, 64),
        PADDING,
    ]


@pytest.mark.parametrize(
    ("gpu", "page", "group", "order", "layers", "fp8"),
    [
        (AMPERE, 16, 4, "BNH", 1, False),
        (AMPERE, 16, 7, "BHN", 1, True),
        (AMPERE, 544, 1, "HBN", 1, True),
        (ADA, 64, 3, "BNH", 2, True),
        (ADA, 528, 8, "BHN", 2, False),
        (HOPPER, 16, 3, "HBN", 1, False),
        (HOPPER, 64, 1, "BHN", 1, False),
        (HOPPER, 128, 7, "BNH", 2, False),
        (HOPPER, 128, 4, "HBN", 2, True),
        (HOPPER, 192, 8, "BNH", 1, False),
        (HOPPER, 528, 4, "BNH", 1, True),
    ],
)
def test_each_row_sees_its_own_keys_in_vllms_layouts(gpu, page, group, order, layers, fp8):
    options = {"group": group, "order": order, "layers": layers, "fp8": fp8}
    batch = on_device(mixed(page), page, spare_rows=2, **options)
    assert batch.plan()[1].entries[:, END].count_nonzero() == 14
    assert_close(batch.served(attend_on(gpu)), batch.expected())


@pytest.mark.parametrize("seed", range(6))
def test_random_batches(seed):
    chance = random.Random(seed)
    page, order = chance.choice([16, 64, 128]), chance.choice(list(ORDERS))
    batch = on_device(random_requests(chance, page, 6), page, order=order, seed=seed)
    assert_close(batch.served(attend_on([AMPERE, HOPPER][seed % 2])), batch.expected())


@pytest.mark.parametrize(
    ("gpu", "size", "widths", "tile_rows"),
    [
        (HOPPER, 16, (1, 1), 16),
        (HOPPER, 16, (32, 32), 256),
        (HOPPER, 16, (33, 9), 256),
        (HOPPER, 16, (131, 9), 128),
        (HOPPER, 256, (9, 20), 64),
        (AMPERE, 16, (30, 11), 128),
        (AMPERE, 256, (20, 1), 64),
    ],
)
def test_runs_that_fill_halve_and_straddle_tiles(gpu, size, widths, tile_rows):
    requests = [Request(((str(at), 5),), rows + 3, rows) for at, rows in enumerate(widths)]
    batch = on_device(requests, 64, group=4, size=size)
    batch.queries *= 4 / size**0.5
    assert grid_for(gpu, batch.plan()[1], batch.kv, 4, shared=True).tile.rows == tile_rows
    assert_close(batch.served(attend_on(gpu)), batch.expected())


def test_a_grid_fixed_for_the_longest_context_serves_short_requests():
    """Its pieces are more than the merge takes at once, and most of them are empty."""
    batch, gpu = on_device([Request((("a", 20),), 3)] * 2, 16, spare_rows=1), Gpu(40, (8, 6))
    plan = batch.plan(longest=100_000)
    assert grid_for(gpu, plan[1], batch.kv, 2, shared=True).pieces > 16
    assert_close(batch.served(attend_on(gpu), plan), batch.expected())


@pytest.mark.parametrize("gpu", [AMPERE, HOPPER])
@pytest.mark.parametrize("length", [0, 1, 400])
def test_the_empty_tables_of_a_capture_read_only_page_zero(gpu, length):
    batch = on_device([Request((), 400, 2)] * 3, 64, spare_rows=1)
    batch.table.zero_()
    batch.lengths = [length] * 3
    batch.kv.keys[0], batch.kv.values[0] = 1, 2
    seen = [length > 1, length > 0] * 3 + [False]
    expected = 2 * torch.tensor(seen).double()[:, None, None].expand_as(batch.queries)
    assert_close(batch.served(attend_on(gpu)), expected)


@pytest.mark.parametrize("gpu", [AMPERE, ADA])
def test_every_fp8_number_is_read_exactly(gpu):
    numbers = torch.arange(256, dtype=torch.uint8).view(1, 2, 1, 128)
    numbers[numbers % 128 == 127] = 0  # NaN
    values, one = numbers.to(DEVICE), torch.ones(1, device=DEVICE).expand(2)
    runs = Runs(*(torch.tensor(n, device=DEVICE) for n in ([0], [[0, 0, 0, 1, 1]])), 1, 1)
    out, kv = drawn(1, 2, 128), PagedKv(torch.zeros_like(values), values, (one, one))
    attend_on(gpu)(drawn(1, 2, 128), Pass(kv, runs), None, 1.0, out)
    assert out.flatten().tolist() == numbers.view(torch.float8_e4m3fn).flatten().tolist()


@pytest.mark.parametrize("gpu", [AMPERE, HOPPER])
@pytest.mark.parametrize("length", [1, 256, 333])
def test_a_lone_page_of_any_length_and_pages_of_one_token(gpu, length):
    """The embedded engine's layout, with the one KV head that tensor parallelism may leave."""
    batch = on_device([Request((), 70, 5), Request((), 1), Request((), 130)], 1, group=3)
    own, _ = batch.plan()
    block = drawn(2, length + 200, 16)
    block[:, length:] = torch.nan
    # No key lies a head's stride away, so torch may report any.
    lone = (part.as_strided((1, 1, length, 16), (1, 1, 16, 1)) for part in block)
    entries = torch.tensor([[row, 0, 0, length, 7] for row in range(7)], device=DEVICE)
    shared = Pass(PagedKv(*lone), Runs(torch.zeros_like(own.table), entries, 7, length))
    pool = PagedKv(batch.kv.keys[:, :1], batch.kv.values[:, :1])
    served, expected = drawn(2, 7, 6, 16)
    attend_on(gpu)(batch.queries, Pass(pool, own), shared, 0.7, served)
    plain.attend(batch.queries, Pass(pool, own), shared, 0.7, expected)
    assert_close(served, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("overflow", [torch.nan, torch.inf])
@pytest.mark.parametrize("part", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize("page", [0, -1], ids=["shared", "own"])
def test_an_overflow_reaches_its_own_sequences_and_no_other(overflow, part, page):
    first, second = Request((("first", 20),), 2, 2), Request((("second", 20),), 1)
    batch = on_device([second, first, second, first], 16)
    batch.queries.abs_()
    batch.kv[part][batch.pages[1][page], 1, 0, 5] = overflow
    served, reached = batch.served(attend_on(AMPERE)), [1, 2] if page else [1, 2, 4, 5]
    finite = served.isfinite().flatten(1).all(1)
    assert finite.logical_not().nonzero().flatten().tolist() == reached
    assert_close(served[finite], batch.expected()[finite])


def test_add_and_norm():
    hidden, change, norm = drawn(3, 200), drawn(3, 200), Norm(drawn(200), 0.5)
    copy = hidden.clone()
    served = triton_rowwise.add_and_norm(hidden, change, norm)
    assert_close(served, rowwise.add_and_norm(copy, change, norm))
    assert_close(hidden, copy)


@pytest.mark.parametrize("normed", [False, True])
def test_rotate_leaves_the_values_alone(normed):
    qkv, angles = drawn(3, 13, 16), drawn(3, 1, 8)
    turn = angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], 2)
    copy, weights = qkv.clone(), drawn(11, 16) if normed else None
    triton_rowwise.rotate(qkv[:, :11], *turn, weights, 0.5)
    rowwise.rotate(copy[:, :11], *turn, weights, 0.5)
    assert_close(qkv, copy)


def test_gate():
    gate_and_up = drawn(3, 2 * 1100)
    assert_close(triton_rowwise.gate(gate_and_up), rowwise.gate(gate_and_up))
