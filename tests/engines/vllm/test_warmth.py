"""Warmth and admission, against a scripted cache that evicts as vLLM's does."""

import asyncio
import random
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from cagserver.engines.protocol import OutOfRoom, Prefix, Sampling
from cagserver.engines.vllm import rank
from cagserver.errors import ContextTooLong, Overloaded, Unavailable
from engines.conversations import answer, until
from engines.vllm.scripted import BLOCK, BlockCache

PREFIX = Prefix("owner", tuple(range(400)))
NEVER = 1000
"""As `probe_seconds`, this leaves replies as the only measure of warmth."""


async def test_one_prefill_serves_all_who_wait(server, attach):
    engine = await attach(probe_seconds=NEVER)
    server.answering.clear()
    warming = [asyncio.create_task(engine.warm(PREFIX)) for _ in range(3)]
    requests = [asyncio.create_task(answer(engine, PREFIX)) for _ in range(8)]
    await until(lambda: server.bodies)
    await asyncio.sleep(0.05)
    assert len(server.bodies) == 1
    requests.pop().cancel()
    server.answering.set()
    await asyncio.gather(*warming)
    assert min(finish.cached_tokens for _, finish in await asyncio.gather(*requests)) == 400
    assert engine.health(PREFIX).cold_starts == {"new": 1}


async def test_every_rank_is_warmed_and_warmed_again_unasked(server, attach):
    server.caches.append(BlockCache(server.capacity))
    engine = await attach()
    await engine.warm(PREFIX)
    assert server.prefills == {0: 1, 1: 1}
    await until(lambda: not server.running)
    server.caches[1].idle.clear()
    await until(lambda: engine.health(PREFIX).cold_starts == {"new": 2, "evicted": 1})
    assert server.prefills == {0: 1, 1: 2}

    server.proceed.clear()
    requests = asyncio.gather(answer(engine, PREFIX), answer(engine, PREFIX))
    await until(lambda: sum(body["max_tokens"] > 1 for body in server.bodies) == 2)
    await until(lambda: all(cache.users for cache in server.caches))
    server.proceed.set()
    await requests


@pytest.mark.parametrize(
    ("on_disk", "cold_starts"), [(400, {}), (208, {"new": 1}), (240, {"new": 1}), (0, {"new": 1})]
)
async def test_a_prefix_larger_than_staging_is_restored_in_pieces(
    server, attach, on_disk, cold_starts
):
    server.staging_tokens, server.on_disk = 150, on_disk
    engine, reports = await attach(probe_seconds=NEVER), []
    warmth = await engine.warm(PREFIX, lambda done, total: reports.append(done))
    assert (warmth.reused_tokens, warmth.cold_reason) == (on_disk, None)
    assert engine.health(PREFIX).cold_starts == cold_starts
    assert reports == [0, 64, 128, 192, 256, 320, 384, 400]

    server.bodies.clear()
    await engine.warm(PREFIX)
    assert len(server.bodies) == 1


async def test_pieces_that_vllm_does_not_keep_are_given_up(server, attach):
    server.staging_tokens = 150
    server.report = lambda body, cached: {"cached_tokens": cached * (cached == 400)}
    assert (await (await attach(probe_seconds=NEVER)).warm(PREFIX)).cold_reason is None
    assert [len(body["prompt"]) for body in server.bodies] == [65, 129, 401, 401]


async def test_cold_replies_count_one_eviction(server, attach):
    engine = await attach(probe_seconds=NEVER)
    await engine.warm(PREFIX)
    server.report = lambda body, cached: {"cached_tokens": cached * (body["max_tokens"] == 1)}
    await asyncio.gather(*(answer(engine, PREFIX) for _ in range(5)))
    assert engine.health(PREFIX).cold_starts == {"new": 1, "evicted": 1}


async def test_prefixes_are_warmed_after_an_outage(server, attach):
    engine = await attach()
    await engine.warm(PREFIX)
    server.healthy = False
    await until(lambda: engine.fault)
    assert engine.health(PREFIX).warm_share == 0
    await until(lambda: not server.running)
    server.reset()
    added = Prefix("other", PREFIX.token_ids)
    assert (await engine.warm(added)).cold_reason
    server.healthy = True
    await until(lambda: engine.health(PREFIX).warm_share == engine.health(added).warm_share == 1)
    assert engine.health(PREFIX).cold_starts == {"new": 1, "restart": 1}


async def test_a_hybrid_model_is_shown_prompts_that_part_ways(server, attach):
    def once_it_has_branched(body, cached):
        endings = {each["prompt"][-1] for each in server.bodies[:-1]}
        return {"cached_tokens": cached if len(endings) >= 2 else 0}

    server.report = once_it_has_branched
    assert (await (await attach()).warm(PREFIX)).cold_reason is None


@pytest.mark.parametrize(
    ("details", "reason"),
    [({"cached_tokens": 0}, "did not keep it"), (None, "--enable-prompt-tokens-details")],
)
async def test_a_prefix_that_never_warms_is_reported_and_left_alone(
    server, attach, caplog, details, reason
):
    engine = await attach(probe_seconds=0.005)
    honest, server.report = server.report, lambda body, cached: details
    assert reason in (await engine.warm(PREFIX)).cold_reason
    assert reason in caplog.text
    await until(lambda: len(server.bodies) >= 12)
    await asyncio.sleep(0.6)
    await answer(engine, PREFIX)
    assert len(server.bodies) == 13
    assert engine.health(PREFIX).warm_share == 0

    server.report = honest
    await answer(engine, PREFIX)
    assert engine.health(PREFIX).cold_reason is None


async def test_a_probe_that_keeps_failing_is_sent_ever_more_rarely(monkeypatch):
    now, probes = 0, []
    monkeypatch.setattr(rank, "time", SimpleNamespace(monotonic=lambda: now))

    async def probe(prefix, token_id):
        probes.append(now)
        raise Unavailable("vLLM returned 500")

    cache = rank.Rank(BLOCK, probe, str)
    cache.add(PREFIX)
    while now < 3000:
        await cache.patrol(9.99)
        now += 10
    assert probes == [0, 20, 60, 140, 300, 620, 1260, 1900, 2540]


async def test_nothing_is_prefilled_for_a_cache_that_is_off(server, attach):
    server.caching = False
    assert "--enable-prefix-caching" in (await (await attach()).warm(PREFIX)).cold_reason
    assert server.bodies == []


@pytest.mark.parametrize("tokens", [0, BLOCK - 1])
async def test_a_prefix_shorter_than_a_block_needs_no_warming(server, attach, tokens):
    engine, prefix = await attach(), Prefix("owner", (1,) * tokens)
    assert (await engine.warm(prefix)).cold_reason is None
    await answer(engine, prefix)
    assert (len(server.bodies), engine.health(prefix).warm_share) == (1, 1)


async def test_room_counts_shared_blocks_once_and_returns_on_release(server, attach):
    engine = await attach(probe_seconds=NEVER)
    old = Prefix("owner", tuple(range(900)))
    new, other = Prefix("owner", (*range(800), *range(100))), Prefix("other", old.token_ids)
    await engine.warm(old)
    assert (await engine.warm(new)).reused_tokens == 800
    with pytest.raises(OutOfRoom, match="900 tokens do not fit"):
        await engine.warm(other)

    events = engine.generate(old, [1], Sampling(5))
    await anext(events)
    engine.release(old)
    engine.release(new)
    with pytest.raises(OutOfRoom):
        await engine.warm(other)
    await events.aclose()
    assert (await engine.warm(other)).cold_reason is None


async def test_a_prompt_that_would_evict_a_resident_is_refused(attach):
    engine = await attach()
    await engine.warm(Prefix("owner", tuple(range(900))))
    with pytest.raises(ContextTooLong, match="left beside the documents"):
        await answer(engine, Prefix("other"), [1] * 900)


async def test_requests_queue_for_room_up_to_a_limit(server, attach):
    engine = await attach(max_queue=2)
    server.proceed.clear()
    requests = [asyncio.create_task(answer(engine, PREFIX, max_tokens=400)) for _ in range(3)]
    await until(lambda: server.running)
    with pytest.raises(Overloaded):
        await answer(engine, PREFIX)
    assert len(server.bodies) == 1
    requests.pop(1).cancel()
    server.proceed.set()
    assert len(await asyncio.gather(*requests)) == 2


async def test_a_request_that_is_hung_up_on_counts_until_vllm_has_let_go_of_it(server, attach):
    engine = await attach(probe_seconds=NEVER)
    await engine.warm(PREFIX)
    server.proceed.clear()
    events = engine.generate(Prefix("other"), [1] * 700, Sampling(5))
    await anext(events)
    await events.aclose()
    server.proceed.set()
    await answer(engine, Prefix("other"), [2] * 700)
    await engine.warm(PREFIX)
    assert engine.health(PREFIX).cold_starts == {"new": 1}


async def test_a_probe_of_a_released_prefix_counts_until_vllm_has_let_go_of_it(server, attach):
    engine, old = await attach(probe_seconds=NEVER), Prefix("other", tuple(range(700)))
    await engine.warm(PREFIX)
    await engine.warm(old)
    stalled, stream = asyncio.Event(), server.stream
    server.stream = lambda *_: stalled.wait()
    probing = asyncio.create_task(engine.warm(old))
    await until(lambda: server.running)
    server.stream = stream
    engine.release(old)
    await probing
    await until(lambda: not server.running)
    await engine.warm(PREFIX)
    await answer(engine, Prefix("other"), [2] * 700)
    await engine.warm(PREFIX)
    assert engine.health(PREFIX).cold_starts == {"new": 1}


async def test_an_answer_that_is_read_slowly_does_not_keep_its_prefix_safe(server, attach):
    engine = await attach(probe_seconds=NEVER)
    await engine.warm(PREFIX)
    async with aclosing(engine.generate(PREFIX, [1], Sampling(5))) as events:
        await anext(events)
        await until(lambda: not server.running)
        for token in range(4):
            await answer(engine, Prefix("other"), [token] * 500)
    await engine.warm(PREFIX)
    assert engine.health(PREFIX).cold_starts == {"new": 1}


@pytest.mark.parametrize("seed", range(6))
async def test_no_mix_of_traffic_and_reloads_evicts_a_resident(server, attach, seed):
    rng = random.Random(seed)
    server.caches += [BlockCache(server.capacity)] * (seed % 2)
    engine = await attach(probe_seconds=NEVER)

    def tokens(least, most):
        return [rng.randrange(40_000) for _ in range(rng.randint(least, most))]

    live = {owner: Prefix(owner, tuple(tokens(100, 250))) for owner in "abc"}
    for prefix in live.values():
        await engine.warm(prefix)

    async def client():
        for _ in range(25):
            # "c" is never asked about, so only the engine can keep it warm.
            prefix = live[rng.choice("aab")] if rng.random() < 0.3 else Prefix("retrieval")
            request = answer(engine, prefix, tokens(1, 250), rng.randint(2, 60))
            if rng.random() < 0.15:
                hung_up = asyncio.create_task(request)
                await asyncio.sleep(rng.random() / 200)
                hung_up.cancel()
                await asyncio.wait([hung_up])
            else:
                _, finish = await request
                assert finish.cached_tokens == len(prefix.token_ids) // BLOCK * BLOCK

    async def reloads():
        for _ in range(4):
            await asyncio.sleep(0.02)
            old, new = live["b"], Prefix("b", tuple(tokens(100, 250)))
            await engine.warm(new)
            live["b"] = new
            engine.release(old)

    await asyncio.gather(reloads(), *(client() for _ in range(6)))
    for prefix in live.values():
        await engine.warm(prefix)
        assert engine.health(prefix).cold_starts == {"new": len(server.caches)}
