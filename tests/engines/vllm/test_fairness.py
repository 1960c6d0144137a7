"""One owner beside another's flood: what reaches vLLM, and in which order."""

import asyncio
from collections import deque

import pytest

from cagserver.engines.protocol import Prefix, Sampling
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


def rank(room=1000, batch=64, is_shared=True, clock=lambda: 0):
    admission = Admission(clock)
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


async def flood_of_a_card(offer, tokens_a_second, other=None):
    """How many prompts of 2,000 tokens are in prefill, once the first has shown the speed."""
    now = 0
    admission = rank(clock=lambda: now)
    if other:
        prompt_tokens, now = other
        await offer(admission, "b", 1, prompt_tokens=prompt_tokens)
        now = 0
    flood = await offer(admission, "a", 10, prompt_tokens=2000)
    assert granted(flood) == 1
    now += 2000 / tokens_a_second
    admission.prefilled(flood[0])
    return granted(flood) - 1


@pytest.mark.parametrize(("tokens_a_second", "prompts"), [(400, 1), (10_000, 4), (20_000, 8)])
async def test_a_flood_is_sent_what_the_card_prefills_in_under_a_second(
    offer, tokens_a_second, prompts
):
    assert await flood_of_a_card(offer, tokens_a_second) == prompts


@pytest.mark.parametrize(
    ("prompt_tokens", "asked_at", "prompts"),
    [(100, -1, 1), (100, -61, 4), (0, -1, 4)],
    ids=["asking", "late", "reload"],
)
async def test_only_an_owner_that_asks_holds_a_flood_back(offer, prompt_tokens, asked_at, prompts):
    assert await flood_of_a_card(offer, 10_000, (prompt_tokens, asked_at)) == prompts


async def test_prompts_that_were_hung_up_on_do_not_make_a_card_seem_fast(offer):
    admission = rank()
    flood = await offer(admission, "a", 20, prompt_tokens=2000)
    for ticket in flood[:10]:
        end(admission, ticket)
    assert granted(flood) == 10 + 1


class Steps:
    """vLLM's prefill, in simulated time. A step takes prompts in order of arrival, up to a budget,
    and is put together while the one before it runs. The owner "heavy" always has more."""

    def __init__(self, offer, budget, tokens_a_second, least_seconds, is_shared=True):
        self.now = self.prefilled = 0
        self._offer, self._budget = offer, budget
        self._seconds = lambda tokens: max(least_seconds, tokens / tokens_a_second)
        self._admission = rank(10**9, is_shared=is_shared, clock=lambda: self.now)
        self._unsent, self._left, self._scheduled = [], {}, deque([{}, {}])

    async def flood(self, prompt_tokens, seconds):
        self._flood_tokens = prompt_tokens
        await self._ask("heavy", 64, prompt_tokens)
        while self.now < seconds:
            await self.step()
        return self.prefilled / self.now

    async def first_token_seconds(self, prompt_tokens):
        began, [ticket] = self.now, await self._ask("light", 1, prompt_tokens)
        while ticket.prompt_tokens:
            await self.step()
        return self.now - began

    async def _ask(self, owner, count, prompt_tokens):
        tickets = await self._offer(self._admission, owner, count, 0, prompt_tokens)
        self._unsent += tickets
        return tickets

    async def step(self):
        running = self._scheduled.popleft()
        if any([running, *self._scheduled]):
            self.now += self._seconds(sum(running.values()))
        self.prefilled += sum(running.values())
        self._left |= {each: each.prompt_tokens for each in self._unsent if each.granted.is_set()}
        self._unsent = [each for each in self._unsent if each not in self._left]
        self._scheduled.append(step := {})
        for ticket, left in list(self._left.items()):
            if tokens := min(left, self._budget - sum(step.values())):
                step[ticket], self._left[ticket] = tokens, left - tokens
        for ticket in running:
            if not (self._left[ticket] or any(ticket in each for each in self._scheduled)):
                del self._left[ticket]
                self._admission.prefilled(ticket)
                end(self._admission, ticket)
                if ticket.owner == "heavy":
                    await self._ask("heavy", 1, self._flood_tokens)


CARDS = {
    "processor": (2048, 400, 0.05),
    "small": (2048, 6000, 0.03),
    "large": (8192, 60_000, 0.008),
    "fastest": (16384, 2e5, 0.005),
}
"""Invented, and far apart: a step's budget, the tokens a second, and the shortest step."""


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("prompt_tokens", [200, 2200, 6000])
async def test_a_flood_fills_the_card_while_no_other_owner_asks(offer, card, prompt_tokens):
    seconds = 1000 * prompt_tokens / CARDS[card][1]
    lone = await Steps(offer, *CARDS[card], is_shared=False).flood(prompt_tokens, seconds)
    steps = Steps(offer, *CARDS[card])
    assert await steps.flood(prompt_tokens, seconds) > 0.95 * lone
    # On the slowest, that is one of the flood's prompts and its own.
    most = max(1.5, 1.1 * (max(prompt_tokens, 400) + 200) / CARDS[card][1])
    assert await steps.first_token_seconds(200) < most


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("prompt_tokens", [200, 2200])
async def test_a_first_token_beside_a_flood_of_like_prompts_is_within_3x(
    offer, card, prompt_tokens
):
    steps = Steps(offer, *CARDS[card])
    alone = await steps.first_token_seconds(prompt_tokens)
    await steps.flood(prompt_tokens, 1)
    for pause in range(8):
        for _ in range(pause):
            await steps.step()
        assert await steps.first_token_seconds(prompt_tokens) <= 3.01 * alone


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


@pytest.mark.parametrize(
    ("owners", "prompt_tokens", "max_tokens"), [(1, 10, 1500), (2, 10, 1500), (2, 900, 2)]
)
async def test_an_answer_does_not_keep_its_own_probe_out(
    server, attach, owners, prompt_tokens, max_tokens
):
    server.card["max_model_len"] = server.capacity
    scored = {"choices": [{"logprobs": {"top_logprobs": [{"token_id:7": -0.1}]}}]}
    server.rewrite = lambda events: [scored, *events]
    engine = await attach(probe_seconds=1000)
    engine.expect_owners(owners)
    prompt = [1] * prompt_tokens
    async with asyncio.timeout(20):
        events = [e async for e in engine.generate(HEAVY, prompt, Sampling(max_tokens), prompt)]
    assert events[0] == {7: -0.1}
    assert ["logprobs" in body for body in server.bodies] == [False, True]


async def test_a_probe_goes_with_its_answer_and_holds_up_no_prompt(offer, begin):
    admission, tickets = rank(), []
    for _ in range(10):
        tickets += await offer(admission, "a", 1, prompt_tokens=128)
        tickets.append(Ticket("a", is_companion=True))
        begin(admission.enter(tickets[-1]))
    await asyncio.sleep(0)
    assert granted(tickets) == granted(tickets[:6]) == 6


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
