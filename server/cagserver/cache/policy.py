"""What may be read from the caches and what may enter them. No clocks and no I/O here."""

import json
from enum import Enum, auto

from cagserver.prompt.events import Answer
from cagserver.prompt.question import CacheControl, Question
from cagserver.settings import GroundingChoice

_REFRESH_FROM = 0.8
"""The share of its life after which an entry may be refreshed early."""
_LONGEST_LOOP = 200


class Use(Enum):
    READ_AND_STORE = auto()
    STORE_ONLY = auto()
    BYPASS = auto()


def decide_use(control: CacheControl, ttl: float, passes_patterns: bool) -> Use:
    if control.no_store or not ttl or not passes_patterns:
        return Use.BYPASS
    return Use.STORE_ONLY if control.no_cache else Use.READ_AND_STORE


def is_private(question: Question, answer: Answer | None = None) -> bool:
    """A call, and what rests on a tool's result, is for the one who asked. It is kept nowhere."""
    return question.forces_a_call or question.has_used_tools or bool(answer and answer.calls)


def is_fresh(answer: Answer, age: float, ttl: float, max_age: float | None, final: bool) -> bool:
    """`final` says that retrieval has its vectors, which outdates what was answered without."""
    return age < (ttl if max_age is None else min(ttl, max_age)) and not (
        answer.provisional and final
    )


def refreshes_early(age: float, ttl: float, roll: float) -> bool:
    """The chance rises from 0 to 1 near the end, so the hotter an entry, the sooner it is due."""
    lateness = (age / ttl - _REFRESH_FROM) / (1 - _REFRESH_FROM)
    return lateness > 0 and roll < lateness**2


def is_worth_storing(question: Question, answer: Answer) -> bool:
    """An answer cut at the client's own limit is what it asked for; one cut at ours is not."""
    finish = answer.finish
    whole = finish.reason == "stop" or finish.completion_tokens == question.sampling.max_tokens
    if is_private(question, answer):
        return False
    if answer.verdict == "unsupported" or breaks_off_its_json(question, answer):
        return False
    return whole and bool(answer.text.strip()) and not _ends_in_a_loop(answer.text)


def may_serve_others(answer: Answer, grounding: GroundingChoice) -> bool:
    """Whether it may be given for another wording of its question."""
    return answer.verdict == "supported" or (answer.verdict, grounding) == ("unchecked", "off")


def breaks_off_its_json(question: Question, answer: Answer) -> bool:
    """Engines say `stop` too when their grammar gives up, or lets an end token through."""
    if not question.wants_json or answer.finish_reason != "stop":
        return False
    try:
        json.loads(answer.text, strict=False, parse_int=str)
    except (ValueError, RecursionError):
        return answer.text.lstrip()[:1] in ("", "{", "[", '"')
    return False


def _ends_in_a_loop(text: str) -> bool:
    tail = text[len(text) // 3 :]
    periods = range(1, min(len(tail) // 4, _LONGEST_LOOP) + 1)
    return len(tail) >= 5 and any(tail[period:] == tail[:-period] for period in periods)
