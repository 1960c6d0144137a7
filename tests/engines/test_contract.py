"""What the engine protocol promises, held against every real engine."""

import asyncio
import json
import math

import pytest
import pytest_asyncio

from cagserver.engines.protocol import TOP_LOGPROBS, OutOfRoom, Prefix, Sampling
from cagserver.errors import BadRequest, CagError
from engines.conversations import answer, corpus, encode, question, tokenizer

pytestmark = pytest.mark.asyncio(loop_scope="session")

BLOCK = 128
"""An engine may reuse KV in whole blocks of up to this many tokens."""
COUNTING = question("Count to a hundred.", "1, 2, 3, 4,")
SHARED = Prefix("contract")


@pytest.fixture
def engine(any_engine):
    return any_engine


@pytest_asyncio.fixture(loop_scope="session")
async def warmed(engine):
    """Warms prefixes, and releases them after the test, on the engine's own loop."""
    prefixes = []

    async def warm(prefix, **options):
        prefixes.append(prefix)
        return await engine.warm(prefix, **options)

    yield warm
    for prefix in prefixes:
        engine.release(prefix)


def nearly_all(tokens, prefix):
    return tokens > max(len(prefix.token_ids) - BLOCK, 0)


async def test_it_states_its_limits(engine):
    assert engine.window == 8192
    assert engine.window <= engine.capacity <= 12_288
    assert engine.fault is None
    assert engine.identity.startswith(engine.name)


async def test_a_warmed_prefix_is_answered_from_and_reused(engine, warmed):
    prefix, reports = corpus(), []
    size = len(prefix.token_ids)
    warmth = await warmed(prefix, progress=lambda *report: reports.append(report))
    assert (warmth.reused_tokens, warmth.cold_reason) == (0, None)
    assert reports[-1] == (size, size)

    text, finish = await answer(engine, prefix)
    assert "4721" in text
    assert finish.prompt_tokens == size + len(question())
    assert nearly_all(finish.cached_tokens, prefix)
    health = engine.health(prefix)
    assert (health.warm_share, health.cold_reason) == (1, None)
    assert sum(health.cold_starts.values()) == 1


async def test_warming_again_reuses_the_kv_unless_fresh(engine, warmed):
    prefix = corpus()
    await warmed(prefix)
    assert nearly_all((await warmed(prefix)).reused_tokens, prefix)
    assert (await warmed(prefix, fresh=True)).reused_tokens == 0
    text, finish = await answer(engine, prefix)
    assert "4721" in text
    assert nearly_all(finish.cached_tokens, prefix)


async def test_an_edit_at_the_end_reuses_the_beginning(engine, warmed):
    old = corpus("4721")
    new = corpus("8305", old.owner)
    await warmed(old)
    assert BLOCK <= (await warmed(new)).reused_tokens < len(new.token_ids)
    assert "8305" in (await answer(engine, new))[0]
    assert "4721" in (await answer(engine, old))[0]


async def test_owners_share_nothing_and_a_cold_prefix_is_answered_rightly(engine, warmed):
    await warmed(corpus())
    stranger = corpus()
    text, finish = await answer(engine, stranger)
    assert "4721" in text
    assert finish.cached_tokens == 0
    assert engine.health(stranger).warm_share == 0


async def test_concurrent_requests_keep_to_their_own_prefix(engine, warmed):
    prefixes = {code: corpus(code, rooms=10) for code in ("4721", "8305")}
    for prefix in prefixes.values():
        await warmed(prefix)
    codes = [*prefixes] * 3
    answers = await asyncio.gather(*(answer(engine, prefixes[code]) for code in codes))
    assert [text.strip(" .") for text, _ in answers] == codes


async def test_a_request_outlives_the_release_of_its_prefix(engine, warmed):
    prefix = corpus(rooms=10)
    await warmed(prefix)
    events = engine.generate(prefix, question(), Sampling(6))
    first = await anext(events)
    engine.release(prefix)
    *pieces, _ = [event async for event in events]
    assert "4721" in first + "".join(pieces)


async def test_length_and_end_of_turn(engine):
    text, finish = await answer(engine, SHARED, COUNTING, max_tokens=6)
    assert (text, finish.reason, finish.completion_tokens) == (" 5, 6,", "length", 6)
    end_of_turn = tokenizer().token_to_id("<|im_end|>")
    text, finish = await answer(engine, SHARED, COUNTING, logit_bias=((end_of_turn, 100),))
    assert (text, finish.reason) == ("", "stop")


async def test_special_tokens_are_spelt_on_request_but_never_the_last(engine):
    async def forced(token, **more):
        bias = ((tokenizer().token_to_id(token), 100),)
        return (await answer(engine, SHARED, COUNTING, 2, logit_bias=bias, **more))[0]

    assert await forced("<repo_name>") == ""
    assert await forced("<repo_name>", spells_special_tokens=True) == "<repo_name><repo_name>"
    assert await forced("<|im_end|>", spells_special_tokens=True) == ""


async def test_no_part_of_a_stop_string_is_shown(engine):
    text, finish = await answer(engine, SHARED, COUNTING, max_tokens=20, stop=("6, 7",))
    assert (text, finish.reason) == (" 5, ", "stop")


async def test_characters_are_never_split(engine):
    suffix = encode("休假 休假 休假 休假 休假 休假")
    events = engine.generate(SHARED, suffix, Sampling(2 * len(encode(" 休假"))))
    *pieces, _ = [event async for event in events]
    assert "".join(pieces) == " 休假 休假"


async def test_a_seed_repeats_a_sample(engine):
    suffix = question("Tell me a story.", "")
    texts = [
        (await answer(engine, SHARED, suffix, 8, temperature=1.5, seed=seed))[0]
        for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]


async def test_penalties_count_the_answer_and_not_the_prompt(engine):
    [a], [b] = encode("a"), encode("b")
    # Only these two letters are likely, and the first leads until it has been used often.
    request = {"suffix": [a] * 40, "max_tokens": 20, "logit_bias": ((a, 100), (b, 85))}
    plain, _ = await answer(engine, SHARED, **request)
    penalised, _ = await answer(engine, SHARED, **request, frequency_penalty=2, presence_penalty=2)
    assert plain == "a" * 20
    assert penalised.startswith("aaa")
    assert "b" in penalised


async def test_output_follows_a_json_schema(engine):
    colour = {"colour": {"enum": ["teal", "ochre"]}}
    schema = {"type": "object", "properties": colour, "required": ["colour"]}
    schema["additionalProperties"] = False
    suffix = question("Name a colour, in JSON.", "")
    text, finish = await answer(engine, SHARED, suffix, 60, json_schema=json.dumps(schema))
    assert json.loads(text) in ({"colour": "teal"}, {"colour": "ochre"})
    assert finish.reason == "stop"


@pytest.mark.parametrize("constant", ["<|im_end|>", "a <|im_start|> b", 12])
async def test_a_constant_is_written_whole_even_if_it_spells_a_control_token(engine, constant):
    options = {"json_schema": json.dumps({"const": constant}), "spells_special_tokens": True}
    text, finish = await answer(engine, SHARED, question("Say it, in JSON.", ""), 40, **options)
    assert (json.loads(text), finish.reason) == (constant, "stop")


@pytest.mark.parametrize(
    "bad", [{"json_schema": '{"type": "nonsense"}'}, {"logit_bias": ((10**6, 1),)}], ids=str
)
async def test_a_bad_request_fails_alone(engine, bad):
    failure, (text, _) = await asyncio.gather(
        answer(engine, SHARED, COUNTING, **bad),
        answer(engine, SHARED, COUNTING),
        return_exceptions=True,
    )
    assert isinstance(failure, BadRequest)
    assert "\n" not in str(failure)
    assert text == " 5, 6,"


async def test_a_prefix_beyond_the_window_is_refused(engine):
    with pytest.raises(CagError, match=r"do not fit"):
        await engine.warm(Prefix("large", (100,) * (engine.window + 1)))


async def test_a_prefix_that_does_not_fit_beside_the_others_is_refused(engine):
    size = engine.capacity // 2 + BLOCK
    first, second = Prefix("first", (100,) * size), Prefix("second", (200,) * size)
    warming = asyncio.create_task(engine.warm(first))
    await asyncio.sleep(0)
    try:
        with pytest.raises(OutOfRoom):
            await engine.warm(second)
    finally:
        warming.cancel()
        await asyncio.wait([warming])
        engine.release(first)


async def test_closing_the_generator_frees_the_memory_it_held(engine):
    letter = tokenizer().token_to_id("a")
    endless = Sampling(engine.window - 100, logit_bias=((letter, 100),))
    # No two of these fit at once, and any one would run for many minutes.
    async with asyncio.timeout(60):
        for _ in range(3):
            events = engine.generate(SHARED, COUNTING, endless)
            assert set(await anext(events)) == {"a"}
            await events.aclose()


def likeliest(logprobs):
    return tokenizer().decode([max(logprobs, key=logprobs.get)])


async def test_it_scores_the_next_token(engine):
    logprobs = await engine.score(SHARED, encode("The capital of France is"))
    assert len(logprobs) == TOP_LOGPROBS
    text, _ = await answer(engine, SHARED, encode("The capital of France is"), max_tokens=1)
    assert likeliest(logprobs) == text
    assert 0.3 < sum(map(math.exp, logprobs.values())) <= 1


@pytest.mark.parametrize("filler", [0, 30], ids=["one step", "several steps"])
async def test_a_probe_beside_an_answer_changes_neither(engine, warmed, filler):
    prefix = corpus()
    await warmed(prefix)
    shared = "The weather is fine today, as it was before. " * filler
    asked, probe = question(shared + "What is the code?"), question(shared + "Is there a code?")
    scores, *pieces, finish = [e async for e in engine.generate(prefix, asked, Sampling(12), probe)]
    assert finish.prompt_tokens == len(prefix.token_ids) + len(asked)

    stranger = Prefix("shares nothing " + prefix.owner, prefix.token_ids)
    assert "".join(pieces) == (await answer(engine, stranger, asked, max_tokens=12))[0]
    alone = await engine.score(stranger, probe)
    for token in sorted(alone, key=alone.get)[-3:]:
        assert scores[token] == pytest.approx(alone[token], abs=0.3)


async def test_it_says_which_stop_string_ended_the_answer(engine):
    stopped = [(await answer(engine, SHARED, COUNTING, stop=(stop,)))[1] for stop in ("6", "never")]
    assert [finish.stop_string for finish in stopped] == ["6", None]
