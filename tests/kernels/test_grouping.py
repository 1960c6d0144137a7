"""The planner of vLLM's batches: its plans give right answers, and read little."""

import random

import pytest
import torch

from cagserver.kernels import plain
from cagserver.kernels.cpu.attention import CpuAttention, why_not
from cagserver.kernels.grouping import Grouping
from cagserver.kernels.plan import END, FIRST, OFFSET, ROW, STOP
from support.batches import ORDERS, PADDING, Batch, Request, random_requests

PAGE = 16
CORPUS = (("head", 20), ("tail", 80))


def assert_right(batch, attend=plain.attend, plan=None):
    torch.testing.assert_close(batch.served(attend, plan), batch.expected(), atol=1e-4, rtol=0)


def random_batch(seed, pages, **options):
    chance = random.Random(seed)
    page, order = chance.choice(pages), chance.choice(list(ORDERS))
    sizes = {"group": chance.choice([1, 3, 4]), "spare_rows": chance.choice([0, 1, 6])}
    return Batch(random_requests(chance, page), page, order=order, seed=seed, **sizes, **options)


def runs_of(runs):
    entries, at = runs.entries.tolist(), 0
    while at < len(entries):
        assert at < entries[at][STOP] <= len(entries)
        yield entries[at : entries[at][STOP]]
        at = entries[at][STOP]


def groups(requests):
    """The pages that each run of the shared pass reads, by its rows."""
    _, shared = Batch(requests, PAGE).plan()
    found = {tuple(entry[ROW] for entry in run): run[0][END] // PAGE for run in runs_of(shared)}
    return {rows: pages for rows, pages in found.items() if pages}


def keys_read(requests):
    plan = Batch(requests, PAGE).plan()
    return sum(run[-1][END] - run[0][FIRST] for runs in plan for run in runs_of(runs))


@pytest.mark.parametrize("seed", range(60))
def test_a_plan_gives_each_request_its_own_attention(seed):
    assert_right(random_batch(seed, [16, 16, 64, 48, 528], fp8=seed % 3 == 0))


@pytest.mark.skipif(why_not(torch.float32, 16) is not None, reason="no kernel for this processor")
def test_the_cpus_kernel_follows_the_same_plans():
    for seed in range(20):
        assert_right(random_batch(seed, [16, 128]), CpuAttention())


def test_plans_keep_the_promises_that_kernels_rely_on():
    for seed in range(40):
        batch = random_batch(seed, [16, 48])
        own, shared = batch.plan()
        for runs in (own, shared):
            assert sorted(runs.entries[:, ROW].tolist()) == list(range(batch.rows))
            for run in runs_of(runs):
                assert len({(entry[OFFSET], entry[FIRST], entry[STOP]) for entry in run}) == 1
                assert [entry[END] for entry in run] == sorted(entry[END] for entry in run)
        for run in runs_of(shared):
            assert run[0][FIRST] == 0 == run[0][END] % batch.page and run[0][END] == run[-1][END]


def test_each_tenants_corpus_is_read_once_in_any_order():
    first, second = Request(CORPUS, 5), Request((("other", 40),), 30, 3)
    requests = [first, second, Request((), 700), first, second, first, PADDING]
    assert groups(requests) == {(0, 5, 9): 100, (1, 2, 3, 6, 7, 8): 40}
    assert keys_read(requests) == 140 * PAGE + 3 * 5 + 2 * 30 + 700


@pytest.mark.parametrize(
    "stranger",
    [
        Request((), 2000),
        Request(CORPUS[:1], 2000),
        Request((("head", 1),), 90),
        Request((CORPUS[0], ("tail", 60)), 9),
        Request((CORPUS[0], ("tail", 70)), 400, 400),
        PADDING,
    ],
    ids=["nothing", "the head", "one page", "most", "a prefill of most", "padding"],
)
@pytest.mark.parametrize("place", [0, 3, 6])
def test_a_request_that_shares_less_costs_no_more_than_its_own_keys(stranger, place):
    requests = [Request(CORPUS, 5)] * 6
    alone = sum(pages for _, pages in stranger.begins_with) * PAGE + stranger.own
    mixed = [*requests[:place], stranger, *requests[place:]]
    assert keys_read(requests) == 100 * PAGE + 6 * 5
    assert keys_read(mixed) <= keys_read(requests) + alone


def test_two_versions_of_a_corpus_are_each_read_once():
    old, new = Request(CORPUS, 5), Request((CORPUS[0], ("edited", 70)), 5)
    assert groups([old, new] * 3) == {(0, 2, 4): 100, (1, 3, 5): 90}


def test_versions_that_differ_only_at_their_ends_are_read_together():
    old, new = (Request((*CORPUS, (name, 2)), 5) for name in ("old", "new"))
    assert groups([old, new] * 3) == {tuple(range(6)): 100}


def test_a_conversation_that_two_requests_share_keeps_them_in_their_tenants_group():
    requests = [Request(CORPUS, 5)] * 4 + [Request((*CORPUS, ("turn", 10)), 5)] * 2
    assert groups(requests) == {tuple(range(6)): 100}


def test_too_little_is_not_shared():
    assert groups([Request((("template", 3),), 500)] * 8 + [Request(CORPUS, 5, 4)]) == {}


def test_a_lone_question_reads_its_corpus_in_the_shared_pass():
    assert groups([Request(CORPUS, 30, 30)]) == {tuple(range(30)): 100}


def test_a_page_with_a_requests_new_tokens_is_not_shared_by_it():
    """vLLM lets a request hit pages that another computes in the same step."""
    batch = Batch([Request(CORPUS, 0, 40), *[Request(CORPUS, 5)] * 3], PAGE)
    assert_right(batch)
    assert batch.plan()[0].entries[0, FIRST] == 97 * PAGE


def test_stale_entries_that_agree_make_no_group():
    batch = Batch([Request((), 20), Request((), 20), *[Request(CORPUS, 5)] * 2, PADDING], PAGE)
    batch.table[[0, 1, 4], 2:] = batch.table[2, 2:].clone()
    batch.table[4] = batch.table[2]
    assert_right(batch)
    assert batch.plan()[0].entries[:, FIRST].tolist() == [0, 0, 100 * PAGE, 100 * PAGE]


def test_a_later_plan_appears_in_the_tensors_of_an_earlier_one():
    batch = Batch([Request(CORPUS, 5), Request((), 9), Request(CORPUS, 7)], PAGE, spare_rows=1)
    grouping = Grouping(PAGE, 16, 999, torch.device("cpu"))
    table, lengths = batch.table.clone(), batch.lengths
    batch.table.zero_()
    batch.lengths = [1, 1, 1]
    captured = batch.plan(grouping, longest=999 * PAGE)
    batch.table.copy_(table)
    batch.lengths = lengths
    batch.plan(grouping)
    assert_right(batch, plan=captured)


def test_planning_reads_nothing_back_from_the_device():
    """Tensors on the meta device have no contents to read."""
    with torch.device("meta"):
        table, starts, lengths = (torch.empty(size).int() for size in ((8, 50), 9, 8))
    grouping = Grouping(PAGE, 32, 50, table.device)
    assert all(runs.entries.is_meta for runs in grouping.plan(table, starts, lengths, 12, 3, 700))
