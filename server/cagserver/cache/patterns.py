"""Matches `cache_allow` and `cache_never` against a client's text, in bounded time."""

import asyncio
import re
import time
import unicodedata
from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import suppress
from functools import lru_cache

import regex

from cagserver.prompt.question import Question
from cagserver.settings import TenantOptions

DEADLINE_SECONDS = 1.0
_INLINE_SECONDS = 0.001
_INLINE_CHARACTERS = 4000
"""`regex` looks at the clock only now and then, so it overruns by more on a longer text."""
_NO_PART_OF_A_WORD = re.compile(r"[^\w\x00-\x7f]")
"""To `re`. `regex` counts marks and joiners, as in an emoji, and would see no word begin there."""
_LITERAL_BRACE = re.compile(r"(\\N\{[^}]*\}|\\.)|\{(?!\d*,?\d*\})", re.DOTALL)


async def may_cache(options: TenantOptions, question: Question, threads: Executor) -> bool:
    """A match that is not decided by the deadline counts against caching."""
    if not options.cache_allow and not options.cache_never:
        return True
    if sum(len(message.text) for message in question.messages()) <= _INLINE_CHARACTERS:
        with suppress(TimeoutError):
            return _passes(options, question, time.monotonic() + _INLINE_SECONDS, False)
    deadline = time.monotonic() + DEADLINE_SECONDS
    with suppress(TimeoutError):
        async with asyncio.timeout(DEADLINE_SECONDS):
            matching = threads.submit(_passes, options, question, deadline, True)
            return await asyncio.wrap_future(matching)
    return False


def _passes(options: TenantOptions, question: Question, deadline: float, frees_gil: bool) -> bool:
    def found(patterns: Iterable[re.Pattern[str]], text: str) -> bool:
        for pattern in map(_interruptible, patterns):
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            if pattern.search(text, timeout=left, concurrent=frees_gil):
                return True
        return False

    if options.cache_allow and not found(options.cache_allow, question.text):
        return False
    # A barred word in an earlier turn can come back in the answer.
    return not options.cache_never or not any(
        found(options.cache_never, text)
        for message in question.messages()
        for text in _spellings(message.text)
    )


def _spellings(text: str) -> set[str]:
    """Pasted text may wrap a phrase, or spell its spaces and accents in another way."""
    plain = unicodedata.normalize("NFKC", " ".join(text.split()))
    return {text, plain} if text.isascii() else {text, plain, _NO_PART_OF_A_WORD.sub(" ", text)}


@lru_cache(1024)
def _interruptible(pattern: re.Pattern[str]) -> regex.Pattern[str]:
    """Settings use the syntax of `re`, which has no timeout and holds the GIL while it searches.

    `regex` reads the same syntax, but would take the braces of `user{id}` for a fuzzy match.
    """
    source = _LITERAL_BRACE.sub(lambda found: found[1] or r"\{", pattern.pattern)
    return regex.compile(source, regex.VERSION0)
