"""Whether an answer says what was expected. No model takes part, so every run grades alike."""

import re
from collections.abc import Sequence
from itertools import pairwise

from cagserver.answer.grounding.phrases import without_warning
from cagserver.answer.grounding.terms import (
    figures,
    has_other_currency,
    in_digits,
    is_negated,
    labels,
    terms,
)
from cagserver.retrieval.words import Stems, sentences, words

_LEAST_SHARE = 0.75
"""Of the expected words. All of up to three."""
_HYPHEN = re.compile(r"(?<=[^\W\d]{2})-(?=[^\W\d])")
_TO_THE_CLAUSE_END = r"\b(?:(?! but | and | because )[^,;.]|[,.](?=\d))*"
_DENIED = re.compile(
    r"(?:(?:\bnot(?! only| more| less| later)|n['’]t)(?! exceed)|\brather than|\binstead of)"
    + _TO_THE_CLAUSE_END,
    re.IGNORECASE,
)
_ITEM_NUMBER = re.compile(r"^ *\d{1,2}[.)] (?=.*\n)|(?<=\n) *\d{1,2}[.)] ", re.MULTILINE)
_ZERO = re.compile(r"(?<![\d.,:])0(?:[.,]0+)?(?![.,]?\d)")
_COMPARED = re.compile(rf"\bthan{_TO_THE_CLAUSE_END}", re.IGNORECASE)
_NOT = re.compile(r"(?:(?<!, )\bnot|n['’]t) (\w+)", re.IGNORECASE)


def is_right(answer: str, expected: Sequence[str], question: str = "") -> bool:
    """Whether one sentence asserts any expected answer: its words, in any form, and its figures."""
    answer = _ITEM_NUMBER.sub("", without_warning(answer))
    answer, *expected = (_HYPHEN.sub(" ", text) for text in (answer, *expected))
    direct = _without_echo(answer, question)
    return any(_asserts(answer if is_negated(each) else direct, each) for each in expected)


def _without_echo(answer: str, question: str) -> str:
    """After "What is not covered?", "The plan does not cover glasses" asserts "glasses"."""
    stems = Stems()
    asked = set(stems.of(question)) if is_negated(question) else set()
    return _NOT.sub(lambda m: f" {m[1]}" if asked & set(stems.of(m[1])) else m[0], answer)


def _asserts(answer: str, expected: str) -> bool:
    parts = [answer[start:end] for start, end in sentences(answer)]
    if words(expected) in (["yes"], ["no"]):
        return words(answer)[:1] == words(expected)
    stems, numbers = Stems(), _numbers(in_digits(expected, least=0))
    wanted = {term for term in terms(in_digits(expected, least=0), stems) if not term[0].isdigit()}
    if not wanted and not numbers:
        return bool(words(expected)) and any(set(words(expected)) <= {*words(p)} for p in parts)
    # The items of a list are lines of their own.
    for text in [answer] if len(wanted) > 3 else parts:
        # "More than 25" still gives the figure, and "bigger than the bonus" rules the bonus out.
        for ruled_out in (_DENIED,) if numbers else (_DENIED, _COMPARED):
            if not ruled_out.search(expected) and not is_negated(expected):
                text = ruled_out.sub(" ", text)
        text = in_digits(text, least=0)
        shared = wanted & set(stems.of(text))
        is_complete = numbers <= _numbers(text) and len(shared) >= _LEAST_SHARE * len(wanted)
        agrees = is_negated(text) >= is_negated(expected) and not has_other_currency(expected, text)
        named = labels(text) | {b for a, b in pairwise(stems.of(text)) if a in wanted}
        if is_complete and agrees and labels(expected) <= named:
            return True
    return False


def _numbers(text: str) -> set[str]:
    return figures(text) | ({"0"} if _ZERO.search(text) else set())
