import random
from itertools import pairwise

import pytest

from cagserver.answer.reasoning import ReasoningSplitter


@pytest.mark.parametrize(
    ("already_open", "output", "reasoning", "text"),
    [
        (False, "<think>a < b</think>\n\nSo a.", "a < b", "So a."),
        (True, "hm </thin</think> Yes </think>", "hm </thin", "Yes </think>"),
        (False, " Use <think> tags.", "", " Use <think> tags."),
        (False, "<thi", "", "<thi"),
        (False, "\n<think>cut short </", "cut short </", ""),
    ],
)
def test_any_way_of_cutting_the_stream_gives_the_same_parts(already_open, output, reasoning, text):
    rng = random.Random(0)
    for _ in range(100):
        cuts = [0, *sorted(rng.choices(range(len(output)), k=rng.randint(0, 8))), len(output)]
        splitter = ReasoningSplitter(already_open)
        deltas = [d for a, b in pairwise(cuts) for d in splitter.feed(output[a:b])]
        deltas += splitter.flush()
        assert "".join(delta.reasoning for delta in deltas) == reasoning
        assert "".join(delta.text for delta in deltas) == text
