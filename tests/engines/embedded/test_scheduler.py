import asyncio

import pytest

from cagserver.engines.protocol import Prefix, Sampling
from cagserver.errors import BadRequest, CagError, ContextTooLong, Overloaded, Unavailable
from engines.embedded.toy_models import Steps, ask, assert_greedy, random_tokens, text_of, when_idle

NONE = Prefix("a")
PREFIX = Prefix("a", tuple(random_tokens(100, 0)))


async def test_a_generous_limit_reserves_no_memory(start):
    engine = start(capacity=1200, drafts=False)
    steps = Steps(engine)
    stop = text_of((await ask(engine, NONE, [1], 30)).tokens[-4:])
    await asyncio.gather(*(ask(engine, NONE, [1], 1024, stop=(stop,)) for _ in range(16)))
    assert max(map(len, steps.spans)) == 16


async def test_answers_that_outgrow_memory_take_turns_and_do_not_change(start):
    roomy, tight = start(drafts=False), start(capacity=256, drafts=False)
    steps = Steps(tight)

    def all_on(engine):
        asks = (ask(engine, NONE, [n], 150, temperature=1, seed=n) for n in range(4))
        return asyncio.gather(*asks)

    assert await all_on(tight) == await all_on(roomy)
    assert steps.rows > 4 * 150


async def test_in_a_burst_no_question_waits_for_all_the_others(start):
    engine = start()
    steps = Steps(engine)
    steps.hold()
    burst = asyncio.gather(*(ask(engine, NONE, random_tokens(20, n), 1) for n in range(6)))
    steps.let_go(await steps.next())
    await burst
    assert max(map(len, steps.spans)) == 2


async def test_a_full_queue_refuses_at_once_and_the_rest_are_served(start):
    engine = start(capacity=256, max_queue=2)
    steps = Steps(engine)
    steps.hold()
    asks = [asyncio.ensure_future(ask(engine, NONE, random_tokens(200, n))) for n in range(5)]
    steps.let_go(await steps.next())
    outcomes = await asyncio.gather(*asks, return_exceptions=True)
    assert [isinstance(outcome, Overloaded) for outcome in outcomes] == [False] * 3 + [True] * 2


@pytest.mark.parametrize(("prompt", "answer"), [(500, 1), (370, 40)])
async def test_what_can_never_fit_is_an_error_and_not_a_cut(start, prompt, answer):
    engine = start(capacity=640)
    await engine.warm(Prefix("b", tuple(random_tokens(250, 0))))
    with pytest.raises(ContextTooLong, match="KV memory"):
        await ask(engine, NONE, random_tokens(prompt, 1), answer)
    assert (await ask(engine, NONE, [1])).finish.completion_tokens == 8


async def test_what_does_not_fit_only_during_a_warm_up_may_be_retried(start):
    engine = start(capacity=1200)
    steps = Steps(engine)
    steps.hold()
    warming = asyncio.ensure_future(engine.warm(Prefix("b", tuple(random_tokens(800, 0)))))
    first = await steps.next()
    asking = asyncio.ensure_future(ask(engine, NONE, random_tokens(500, 1)))
    await asyncio.sleep(0)
    steps.let_go(first)
    with pytest.raises(Overloaded):
        await asking
    await warming


async def test_closing_the_generator_stops_the_work_within_a_step(start):
    engine = start()
    steps = Steps(engine)
    steps.hold()
    stream = engine.generate(NONE, [1], Sampling(3000))
    first = asyncio.ensure_future(anext(stream))
    (await steps.next()).set()
    await first
    second = await steps.next()
    await stream.aclose()
    steps.let_go(second)
    assert await when_idle(engine, lambda: len(steps.spans)) == 2


async def test_a_short_prompt_does_not_wait_for_a_long_one(start):
    engine = start()
    long = asyncio.ensure_future(ask(engine, NONE, random_tokens(2000, 1), 1))
    steps = Steps(engine)
    await asyncio.sleep(0)
    await ask(engine, NONE, random_tokens(20, 2), 1)
    await long
    short = [at for at, spans in enumerate(steps.spans) if any(s.end == 20 for s in spans)]
    assert short[0] < len(steps.spans) - 3
    assert steps.rows == 2020


@pytest.mark.parametrize("fault", ["exception", "overflow"])
async def test_a_failing_request_does_not_take_the_batch_with_it(start, model, fault):
    engine = start()
    await engine.warm(PREFIX)
    runner = engine.loop.runner

    def faulty(spans):
        for span in spans:
            if span.end > 150:
                if fault == "exception":
                    raise RuntimeError("forced")
                engine.loop.pool.layers[0][span.slots[0]] = float("nan")
        return runner(spans)

    engine.loop.runner = faulty
    suffixes = [[1, 2], random_tokens(48, 9), [3, 4]]
    before, failed, after = await asyncio.gather(
        *(ask(engine, PREFIX, suffix, 20) for suffix in suffixes), return_exceptions=True
    )
    assert isinstance(failed, CagError) and engine.fault is None
    assert_greedy(model, PREFIX, suffixes[0], before.tokens)
    assert_greedy(model, PREFIX, suffixes[2], after.tokens)


async def test_a_turn_reuses_the_one_before(start, model):
    engine = start()
    await engine.warm(PREFIX)
    history, known = [], 0
    for turn in range(5):
        history += random_tokens(12, turn + 1)
        answer = await ask(engine, PREFIX, history)
        assert answer.finish.cached_tokens == 100 + known
        assert_greedy(model, PREFIX, history, answer.tokens)
        history += answer.tokens
        known = len(history) - 1


async def test_a_prompt_cannot_be_spelled_out_from_what_is_reused(start, model):
    end = 95
    engine = start(end_tokens=[end])
    await engine.warm(PREFIX)
    first, secret = [1, 2, 3, end], [10, 11, 12, 13, 14, 15, end]
    await ask(engine, PREFIX, [*first, *secret, 7, 8], 1)
    for known in range(len(secret) + 1):
        guess = [*first, *secret[:known], 50, 51]
        answer = await ask(engine, PREFIX, guess, 1)
        whole_messages = len(first) + (len(secret) if known == len(secret) else 0)
        assert answer.finish.cached_tokens == 100 + whole_messages
        assert_greedy(model, PREFIX, guess, answer.tokens)


async def test_kept_turns_take_a_bounded_share_of_memory(start):
    engine = start(capacity=1000)
    for n in range(20):
        await ask(engine, NONE, random_tokens(60, n), 1)
    assert 830 <= await when_idle(engine, lambda: engine.loop.pool.free) < 1000


async def test_an_end_token_stops_the_answer_and_is_counted_but_not_shown(start):
    whole = (await ask(start(), NONE, [1], 12)).tokens
    answer = await ask(start(end_tokens=[whole[5]]), NONE, [1], 12)
    assert answer.tokens == whole[: whole.index(whole[5])]
    assert answer.finish.reason == "stop"
    assert answer.finish.completion_tokens == len(answer.tokens) + 1


@pytest.mark.parametrize(
    ("prefix", "suffix", "options"),
    [
        (NONE, [], {}),
        (NONE, [96], {}),
        (NONE, [-1], {}),
        (Prefix("a", (96,)), [1], {}),
        (NONE, [1], {"max_tokens": 0}),
        (NONE, [1], {"max_tokens": 4096}),
        (NONE, [1], {"logit_bias": ((96, 1.0),)}),
    ],
)
async def test_bad_requests(start, prefix, suffix, options):
    with pytest.raises(BadRequest):
        await ask(start(), prefix, suffix, **options)


async def test_closing_the_engine_fails_those_who_wait_and_those_who_come(start):
    engine = start()
    running = asyncio.ensure_future(ask(engine, NONE, [1], 4000))
    await asyncio.sleep(0)
    await engine.close()
    assert engine.fault
    for late in (running, ask(engine, NONE, [1]), engine.warm(PREFIX)):
        with pytest.raises(Unavailable):
            await late


async def test_a_broken_loop_is_reported_and_nobody_hangs(start):
    engine = start()
    engine.loop.scheduler.schedule = lambda: 1 / 0
    with pytest.raises(Unavailable):
        await ask(engine, NONE, [1])
    assert "ZeroDivisionError" in engine.fault


async def test_erasing_forgets_the_owners_turns_but_not_its_corpus(start):
    engine, prompt = start(), random_tokens(40, 1)
    await engine.warm(PREFIX)
    await ask(engine, PREFIX, prompt)
    assert (await ask(engine, PREFIX, prompt)).finish.cached_tokens == 139
    await engine.erase("a")
    assert (await ask(engine, PREFIX, prompt)).finish.cached_tokens == 100


async def test_an_answer_that_runs_through_an_erasure_is_not_kept(start):
    engine, prompt = start(), random_tokens(40, 1)
    await asyncio.gather(ask(engine, NONE, prompt, 300), engine.erase("a"))
    assert (await ask(engine, NONE, prompt)).finish.cached_tokens == 0
