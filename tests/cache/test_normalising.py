import random
import unicodedata

import pytest

from cagserver.cache.normalising import normalise


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("How do I reset it?", "how do i reset it?"),
        ("  How  do\tI\u00a0reset\nit? ", "How do I reset it?"),
        ("How Do I Reset It?", "how do i reset it?"),
        ("Hello. What's PTO? I'm new", "hello. what's PTO? i'm new"),
        ("Café?", unicodedata.normalize("NFD", "café?")),
        ("¿Cómo pido vacaciones?", "¿cómo pido vacaciones?"),
        ("What does `ls  -l` do?", "what  does `ls  -l`   do?"),
    ],
)
def test_the_same_question(a, b):
    assert normalise(a) == normalise(b)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("What does git branch -d do?", "What does git branch -D do?"),
        ("What does grep -i do?", "What does grep -I do?"),
        ("Is it 5 MB?", "Is it 5 Mb?"),
        ("Mb means what?", "mb means what?"),
        ("Can you tell US staff?", "Can you tell us staff?"),
        ("US holidays", "us holidays"),
        ("Do we polish it?", "Do we Polish it?"),
        ("Why does `a  b` fail?", "Why does `a b` fail?"),
        ("Why does `x` Fail", "Why does `x` fail"),
        ('Is "Admin" a role?', 'Is "admin" a role?'),
        ("Fix:\n```\nif a:\n  b\n```", "Fix:\n```\nif a:\nb\n```"),
        ("Fix: if a:\n    b\nc", "Fix: if a:\n    b\n    c"),
        ("Config.yaml is where?", "config.yaml is where?"),
        ("What is x²?", "What is x2?"),
    ],
)
def test_a_difference_that_can_matter(a, b):
    assert normalise(a) != normalise(b)


def test_only_spacing_and_case_ever_change():
    rng = random.Random(0)
    parts = ["How", "I", " ", "\n", "`", '"', "'", ".", "-D", "é", "語", "x", "?", "```", "("]
    for _ in range(2000):
        text = "".join(rng.choices(parts, k=rng.randint(0, 14)))
        assert normalise(text).lower().split() == text.lower().split()
