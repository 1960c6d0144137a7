import random
from itertools import accumulate
from operator import mul

import pytest

from cagserver.engines.embedded.decoding.drafts import Drafter, NgramIndex
from cagserver.engines.embedded.scheduling.costs import StepCosts
from cagserver.engines.protocol import Prefix
from engines.embedded.toy_models import Steps, ask


def drafted(drafter, index, tokens, least=0.1):
    return [guess.token for guess in drafter.guess(index, tokens, least) if guess.chance >= least]


def test_a_draft_continues_the_longest_match():
    index = NgramIndex([9, 3, 50, 51, 1, 2, 3, 60, 61, 62, 8, 3, 70])
    assert drafted(Drafter(), index, [1, 2, 3])[:3] == [60, 61, 62]
    assert drafted(Drafter(), index, [99]) == []
    assert drafted(Drafter(), None, [4, 5, 6, 7, 4, 5])[:2] == [6, 7]


def test_the_index_finds_what_a_scan_would():
    chance = random.Random(0)
    for _ in range(2000):
        vocabulary = chance.sample([0, 1, 255, 256, 65536, 200_000], chance.randint(1, 4))
        text = chance.choices(vocabulary, k=chance.randint(1, 33))
        tokens = chance.choices([*vocabulary, 7], k=chance.randint(1, 12))
        expected = [], 0
        for length in range(1, min(8, len(tokens)) + 1):
            ends = range(length, len(text))
            if places := [end - 1 for end in ends if text[end - length : end] == tokens[-length:]]:
                expected = places, length
        found = NgramIndex(text).matches(tokens)
        assert (sorted(found.places), found.length) == expected


def test_drafting_stops_when_it_fails_and_resumes_when_it_would_work():
    drafter, index, tokens = Drafter(), NgramIndex(range(50)), [1, 2, 3]
    for outcome, drafts in ((99, False), (4, True)):
        for _ in range(100):
            drafter.learn(drafter.guess(index, tokens, 0.1), [outcome])
        assert bool(drafted(drafter, index, tokens)) == drafts


def costs_with(free_rows):
    costs = StepCosts()
    for rows in (200, 1, 30):
        for slowed in (3, 1):
            costs.note(rows, slowed * 0.01 * max(rows, free_rows))
    return costs


def test_a_fuller_batch_or_a_slower_processor_gets_shorter_drafts():
    chances = [0.5 * 0.8**at for at in range(12)]
    slow, fast = costs_with(4), costs_with(100)
    assert (slow.free_rows, fast.free_rows) == pytest.approx((4, 100))
    assert 1 < slow.paying_drafts(chances, 1, 1) < 6 < fast.paying_drafts(chances, 1, 1)
    assert slow.paying_drafts(chances, 16, 16) == 0 < fast.paying_drafts(chances, 16, 16)
    assert slow.paying_drafts(chances, 1 + 25, 1) == 0, "beside a prompt"


def test_guessing_stops_only_at_drafts_that_cannot_pay():
    chance = random.Random(0)
    for _ in range(500):
        costs, requests = costs_with(chance.uniform(1, 150)), chance.randint(1, 64)
        chances = list(accumulate((chance.random() ** 0.3 for _ in range(12)), mul))
        rows = requests + chance.choice([0, 0, 40])
        paying = chances[: costs.paying_drafts(chances, rows, requests)]
        assert all(each >= costs.least_chance(rows) for each in paying)


async def test_one_answer_is_never_drafted_from_another(start):
    engine = start()
    steps, counts = Steps(engine), []
    for _ in range(2):
        steps.spans.clear()
        await ask(engine, Prefix("a"), [1, 2, 3], 40)
        counts.append(len(steps.spans))
    assert counts[1] > 0.8 * counts[0]
