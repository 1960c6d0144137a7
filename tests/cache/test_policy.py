import pytest

from cagserver.cache.policy import is_worth_storing, refreshes_early
from cagserver.engines.protocol import Finish, Sampling
from cagserver.prompt.events import Answer
from cagserver.prompt.question import Question


def test_the_chance_of_an_early_refresh_rises_towards_expiry():
    chances = [
        sum(refreshes_early(age, 100, roll / 100) for roll in range(100))
        for age in range(0, 101, 5)
    ]
    assert chances == sorted(chances)
    assert (chances[15], chances[-1]) == (0, 100)
    assert 0 < chances[18] < 100


@pytest.mark.parametrize(
    ("text", "reason", "asked_for", "stored"),
    [
        ("25 days.", "stop", 0, True),
        ("It costs $1,000,000.", "stop", 0, True),
        ("1111", "stop", 0, True),
        ("You get 25", "length", 16, True),
        ("You get 25", "length", 0, False),
        ("You get 25", "length", 4000, False),
        (" \n", "stop", 0, False),
        ("!" * 16, "length", 16, False),
        ("Well the" + " the" * 15, "length", 16, False),
    ],
)
def test_only_a_whole_good_answer_is_stored(text, reason, asked_for, stored):
    answer = Answer(text, "", Finish(reason, 1, 0, 16), "full", "v", (), 1.0)
    assert is_worth_storing(Question("?", sampling=Sampling(asked_for)), answer) is stored
