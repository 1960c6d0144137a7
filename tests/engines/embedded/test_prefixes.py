import asyncio
import gc
import weakref

import pytest

from cagserver.engines.protocol import OutOfRoom, Prefix, Warmth
from cagserver.errors import CagError, Overloaded
from engines.embedded.toy_models import Steps, ask, assert_greedy, random_tokens, when_idle

TOKENS = tuple(random_tokens(700, 0))
PREFIX = Prefix("a", TOKENS)
EDITED = Prefix("a", (*TOKENS[:500], (TOKENS[500] + 1) % 96, *TOKENS[501:], 1, 2))
QUESTION = [5, 6, 7]


def held(engine):
    return when_idle(engine, lambda: engine.capacity - engine.loop.pool.size)


async def test_a_prefix_is_prefilled_once_however_many_warm_it(start):
    engine = start()
    steps, progress = Steps(engine), []
    assert engine.health(PREFIX).cold_reason
    await asyncio.gather(
        engine.warm(PREFIX, lambda *done: progress.append(done)), engine.warm(Prefix("a", TOKENS))
    )
    assert await engine.warm(PREFIX) == Warmth(700)
    assert steps.rows == 700
    assert len(progress) > 2 and progress == sorted(progress) and progress[-1] == (700, 700)
    health = engine.health(PREFIX)
    assert (health.warm_share, health.cold_reason, health.cold_starts) == (1, None, {"start": 1})


async def test_an_edit_is_prefilled_from_its_first_change(start, model):
    engine = start()
    await engine.warm(PREFIX)
    steps = Steps(engine)
    assert await engine.warm(EDITED) == Warmth(500)
    assert steps.rows == 202
    shortened = Prefix("a", TOKENS[:100])
    assert await engine.warm(shortened) == Warmth(100)
    for prefix in (PREFIX, EDITED, shortened):
        answer = await ask(engine, prefix, QUESTION)
        assert answer.finish.cached_tokens == len(prefix.token_ids)
        assert_greedy(model, prefix, QUESTION, answer.tokens)


async def test_owners_share_nothing(start):
    engine = start()
    await engine.warm(PREFIX)
    await ask(engine, PREFIX, QUESTION)
    await ask(engine, Prefix("a"), QUESTION)
    assert (await ask(engine, Prefix("b"), QUESTION)).finish.cached_tokens == 0
    assert (await ask(engine, Prefix("b", TOKENS), QUESTION)).finish.cached_tokens == 0
    assert await engine.warm(Prefix("b", TOKENS)) == Warmth(0)
    assert (await ask(engine, Prefix("b", TOKENS), QUESTION)).finish.cached_tokens == 700


async def test_requests_go_on_while_a_prefix_fills(start):
    engine = start(drafts=False)
    steps = Steps(engine)
    await asyncio.gather(ask(engine, Prefix("b"), QUESTION, 200), engine.warm(PREFIX))
    filling = [spans for spans in steps.spans if any(span.slots is None for span in spans)]
    assert len(filling) > 3 and all(len(spans) == 2 for spans in filling)


async def test_prompts_that_are_not_resident_are_answered_rightly(start, model):
    engine = start()
    cold = await ask(engine, PREFIX, QUESTION)
    await engine.warm(PREFIX)
    partly, bare = await ask(engine, EDITED, QUESTION), await ask(engine, PREFIX, [])
    assert [a.finish.cached_tokens for a in (cold, partly, bare)] == [0, 500, 699]
    assert_greedy(model, PREFIX, QUESTION, cold.tokens)
    assert_greedy(model, EDITED, QUESTION, partly.tokens)
    assert_greedy(model, PREFIX, [], bare.tokens)


async def test_a_prefix_that_does_not_fit_is_refused_until_room_is_made(start):
    engine = start(capacity=1500)
    await engine.warm(PREFIX)
    with pytest.raises(OutOfRoom, match="702 tokens"):
        await engine.warm(EDITED)
    running = asyncio.ensure_future(ask(engine, PREFIX, QUESTION, 60))
    await asyncio.sleep(0)
    engine.release(PREFIX)
    await engine.warm(EDITED)
    assert (await running).finish.cached_tokens == 700
    assert await held(engine) < 1000


async def test_a_request_that_only_a_reload_crowds_out_is_told_to_try_again(start):
    engine, long = start(capacity=2000), random_tokens(900, 5)
    await engine.warm(PREFIX)
    await engine.warm(EDITED)
    with pytest.raises(Overloaded):
        await ask(engine, PREFIX, long, 1)
    engine.release(PREFIX)
    assert (await ask(engine, EDITED, long, 1)).finish.reason == "length"


async def test_a_cancelled_warm_leaks_nothing_and_strands_nobody(start, model):
    engine = start()
    steps = Steps(engine)
    steps.hold()
    warming = asyncio.ensure_future(engine.warm(PREFIX))
    first = await steps.next()
    asking = asyncio.ensure_future(ask(engine, PREFIX, QUESTION))
    await asyncio.sleep(0)
    warming.cancel()
    await asyncio.wait([warming])
    steps.let_go(first)
    assert_greedy(model, PREFIX, QUESTION, (await asking).tokens)
    assert await held(engine) == 0


async def test_one_cancelled_warm_leaves_the_other_running(start):
    engine = start()
    steps = Steps(engine)
    steps.hold()
    first, second = (asyncio.ensure_future(engine.warm(PREFIX)) for _ in range(2))
    step = await steps.next()
    first.cancel()
    await asyncio.wait([first])
    steps.let_go(step)
    assert await second == Warmth(0)
    assert steps.rows == 700


@pytest.mark.parametrize("capacity", [4096, 1100])
async def test_a_fresh_warm_replaces_corrupt_kv(start, model, capacity):
    engine = start(capacity=capacity)
    await engine.warm(PREFIX)
    await when_idle(engine, lambda: engine.loop.prefixes.residents[0].block.fill_(float("nan")))
    with pytest.raises(CagError, match="overflowed"):
        await ask(engine, PREFIX, QUESTION)
    assert await engine.warm(PREFIX, fresh=True) == Warmth(0)
    assert_greedy(model, PREFIX, QUESTION, (await ask(engine, PREFIX, QUESTION)).tokens)
    assert engine.health(PREFIX).cold_starts == {"start": 1, "forced": 1}
    assert await held(engine) < 1000


async def test_reloads_free_each_old_block_without_the_garbage_collector(start):
    engine = start()
    blocks, old = [], Prefix("a")
    gc.disable()
    try:
        for edit in range(20):
            new = Prefix("a", (*TOKENS[:200], edit))
            await engine.warm(new)
            engine.release(old)
            await ask(engine, old := new, QUESTION, 2)
            blocks.append(weakref.ref(engine.loop.prefixes.residents[-1].block))
        assert await held(engine) < 500
        assert sum(block() is not None for block in blocks) == 1
    finally:
        gc.enable()
