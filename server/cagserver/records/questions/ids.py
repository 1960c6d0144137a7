"""A reply's id: when it began, so that ids sort by time, then bits that nobody can guess."""

import os
import re
import time

AFTER_ALL = "g"
_TIME_DIGITS = 12
_WITH_A_PREFIX = re.compile(r"(?:[a-z]+[-_])?([0-9a-f]{32})")


def new_reply_id() -> str:
    """Cache hits come faster than one a millisecond, so two digits tell how far that had gone."""
    milliseconds, part = divmod(time.time_ns() * 256 // 1_000_000, 256)
    return f"{milliseconds:012x}{part:02x}{os.urandom(9).hex()}"


def bare_id(given: str) -> str | None:
    """Without what a wire format puts before it, such as `chatcmpl-`. None if it is no id."""
    match = _WITH_A_PREFIX.fullmatch(given)
    return match[1] if match else None


def time_of(reply_id: str) -> float:
    return int(reply_id[:_TIME_DIGITS], 16) / 1000


def id_after(moment: float) -> str:
    """Sorts after the id of every reply that had begun by then, and before later milliseconds'."""
    return f"{max(0, int(moment * 1000) + 1):012x}"


def id_after_now() -> str:
    return id_after(time.time())
