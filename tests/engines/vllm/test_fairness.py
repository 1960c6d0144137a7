"""One owner beside another's flood: what reaches vLLM, and in which order."""

import asyncio

import pytest

from cagserver.engines.protocol import Prefix
from cagserver.engines.vllm.admission import Admission, Ticket
from cagserver.engines.vllm.card import Card
from cagserver.engines.vllm.launch import VllmOptions, arguments, batch_size
from cagserver.errors import Overloaded
from engines.conversations import answer, until
from engines.vllm.scripted import BlockCache

HEAVY, LIGHT = Prefix("heavy"), Prefix("light", tuple(range(32)))


@pytest.fixture
async def begin():
    tasks = []

    def begin(work):
        tasks.append(asyncio.ensure_future(work))
        return tasks[-1]

    yield begin
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.fixture
def offer(begin):
    async def offer(admission, owner, count, kv_tokens=0, prompt_tokens=0):
        tickets = [Ticket(owner, kv_tokens, prompt_tokens) for _ in range(count)]
        for ticket in tickets:
            begin(admission.enter(ticket))
        await asyncio.sleep(0)
        return tickets

    return offer


def rank(room=1000, batch=64, is_shared=True):
    admission = Admission()
    admission.resize(room, batch, is_shared=is_shared)
    return admission


def granted(tickets):
    return sum(ticket.granted.is_set() for ticket in tickets)


def end(admission, ticket):
    admission.leave(ticket)
    admission.free(ticket)


async def test_a_lone_owner_has_the_whole_batch(offer):
    assert granted(await offer(rank(is_shared=False), "a", 100, prompt_tokens=3000)) == 64


async def test_each_flood_leaves_places_for_the_next_owner(offer):
    admission = rank()
    assert [granted(await offer(admission, owner, 100)) for owner in "abcd"] == [56, 4, 2, 1]


async def test_two_floods_come_to_equal_shares(offer):
    admission = rank()
    first, second = await offer(admission, "a", 100), await offer(admission, "b", 100)
    for ticket in first[:40]:
        end(admission, ticket)
    assert granted(first) - 40 == granted(second) == 28


async def test_few_of_a_floods_prompts_stand_before_anothers(offer):
    admission = rank()
    flood = await offer(admission, "a", 10, prompt_tokens=2000)
    assert granted(flood) == 2
    assert granted(await offer(admission, "b", 1, prompt_tokens=9000)) == 1
    admission.prefilled(flood[0])
    assert granted(flood) == 3


@pytest.mark.parametrize(("flood_tokens", "in_hand"), [(250, 3), (2000, 1)])
async def test_a_large_request_waits_only_for_the_answers_in_hand(offer, flood_tokens, in_hand):
    admission = rank()
    flood = await offer(admission, "a", 10, flood_tokens)
    large = await offer(admission, "b", 1, 900)
    for ticket in flood[:in_hand]:
        end(admission, ticket)
    assert (granted(large), granted(flood)) == (1, in_hand)


@pytest.mark.parametrize(("extra", "size"), [((), 64), (("--max_num_seqs=8",), 8)])
def test_the_batch_is_the_one_that_vllm_is_started_with(tmp_path, extra, size):
    card = Card(24 << 30, 24 << 30)
    assert batch_size(arguments(tmp_path, tmp_path, VllmOptions(extra_args=extra), card)) == size


async def test_a_flood_that_fills_memory_and_queue_stops_no_other_owner(server, attach, begin):
    engine = await attach(max_queue=4, probe_seconds=1000)
    engine.expect_owners(2)
    server.proceed.clear()
    flood = [begin(answer(engine, HEAVY, [1], 255)) for _ in range(10)]
    await until(lambda: server.running == 4)
    assert [isinstance(task.exception(), Overloaded) for task in flood if task.done()] == [True] * 2
    async with asyncio.timeout(20):
        assert (await engine.warm(LIGHT)).cold_reason is None
        assert (await answer(engine, LIGHT, [1], 1))[1].cached_tokens == 32


async def test_one_large_limit_does_not_reserve_all_memory(server, attach, begin):
    server.card["max_model_len"] = server.capacity
    engine = await attach(probe_seconds=1000)
    engine.expect_owners(2)
    server.proceed.clear()
    begin(answer(engine, HEAVY, [1], engine.window - 1))
    await until(lambda: server.running == 1)
    async with asyncio.timeout(20):
        await engine.warm(LIGHT)
        await answer(engine, LIGHT, [1], 1)


async def test_a_flood_does_not_fill_the_batch_beside_another_owner(server, attach, begin):
    server.capacity = 100_000
    server.caches = [BlockCache(server.capacity)]
    engine = await attach(probe_seconds=1000)
    engine.expect_owners(2)
    await engine.warm(LIGHT)
    server.proceed.clear()
    for _ in range(260):
        begin(answer(engine, HEAVY, [1], 2))
    await until(lambda: server.running >= 224)
    await asyncio.wait_for(answer(engine, LIGHT, [1], 1), 20)
    assert len(server.bodies) == 2 + 224 + 1


async def test_a_short_warm_goes_between_the_pieces_of_a_long_one(server, attach, begin):
    server.capacity = server.card["max_model_len"] = 40_000
    server.caches = [BlockCache(server.capacity)]
    engine = await attach(probe_seconds=1000)
    engine.expect_owners(2)
    server.answering.clear()
    short = begin(engine.warm(LIGHT))
    long = begin(engine.warm(Prefix("heavy", (1,) * 17_000)))
    await until(lambda: len(server.bodies) == 2)
    assert sorted(len(body["prompt"]) for body in server.bodies) == [33, 16_385]
    server.answering.set()
    await asyncio.gather(short, long)


async def test_a_reload_waits_for_an_answer_that_needs_its_room(server, attach, begin):
    engine = await attach(probe_seconds=1000)
    engine.expect_owners(2)
    server.proceed.clear()
    running = begin(answer(engine, HEAVY, [1], 900))
    await until(lambda: server.running)
    reload = begin(engine.warm(Prefix("heavy", tuple(range(900)))))
    await asyncio.sleep(0.05)
    assert len(server.bodies) == 1
    server.proceed.set()
    assert (await running)[1].completion_tokens == 900
    assert (await reload).cold_reason is None
