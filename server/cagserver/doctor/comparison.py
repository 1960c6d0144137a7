"""Shared and stock attention side by side: the same prompts, their answers and their speed."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from cagserver.api.client import Reply
from cagserver.app.choice import Choice
from cagserver.doctor.report import Finding
from cagserver.doctor.scratch import ScratchServer

_QUESTIONS = 16
_ROUNDS = 3
_MOST_DISAGREEING = 4
"""Two right kernels round differently, which can tip a close choice of word."""
_MOST_LOST = 2
_NOISE = 0.9
"""A speed above this share of stock's is not called slower."""
_USE_STOCK = 'Set attention = "stock", and report this.'


@dataclass(frozen=True)
class Load:
    """What the operator asked for. None suits the hardware."""

    corpus_tokens: int | None = None
    clients: int | None = None


@dataclass(frozen=True)
class Workload:
    document: str
    facts: dict[str, str]
    """Each question's right answer."""
    clients: int
    answer_limit: int
    timed_tokens: int

    @classmethod
    def make(cls, choice: Choice, load: Load, room: int) -> Self:
        """`room` is the most tokens of one sequence. Half is left for the clients."""
        tokens = min(load.corpus_tokens or (32_000 if choice.card else 4000), room // 2)
        draw = random.Random(0)
        codes = [str(draw.randrange(1000, 10_000)) for _ in range(tokens // 8)]
        lines = [f"The code of locker {n} is {code}.\n" for n, code in enumerate(codes, 1)]
        each = choice.template.count_tokens(lines)
        while sum(each) > tokens:
            each.pop()
        asked = draw.sample(range(len(each)), min(_QUESTIONS, len(each)))
        return cls(
            "".join(lines[: len(each)]),
            {f"What is the code of locker {n + 1}?": codes[n] for n in asked},
            load.clients or (64 if choice.card else 16),
            1024 if choice.template.output.thinks else 24,
            128 if choice.card else 24,
        )


@dataclass(frozen=True)
class Measurement:
    corpus_tokens: int
    answers: list[str]
    speeds: dict[int, float]
    """Tokens a second, by the number of clients."""


def measure(server: ScratchServer, workload: Workload) -> Measurement:
    """The server must be serving the workload's document."""
    replies = _ask_at_once(server, list(workload.facts), workload.answer_limit)
    return Measurement(
        server.status()["tenants"][0]["tokens"],
        [reply.answer for reply in replies],
        {count: _speed(server, count, workload.timed_tokens) for count in (1, workload.clients)},
    )


def compare(shared: Measurement, stock: Measurement, right: Sequence[str]) -> list[Finding]:
    speeds = [_compare_speed(n, speed, stock.speeds[n]) for n, speed in shared.speeds.items()]
    return [_compare_answers(shared, stock, right), *speeds]


def _compare_answers(shared: Measurement, stock: Measurement, right: Sequence[str]) -> Finding:
    rows = list(zip(shared.answers, stock.answers, right, strict=True))
    same = sum(ours == theirs for ours, theirs, _ in rows)
    agreeing = sum(
        ours == theirs or (code in ours and code in theirs) for ours, theirs, code in rows
    )
    ours_right = sum(code in ours for ours, _, code in rows)
    theirs_right = sum(code in theirs for _, theirs, code in rows)
    seen = (
        f"{same} of {len(rows)} answers are the same word for word, on {shared.corpus_tokens:,} "
        f"tokens. Right: {ours_right} with shared attention, {theirs_right} with stock."
    )
    if theirs_right - ours_right > _MOST_LOST:
        return Finding("FAIL", "agreement", f"{seen} {_USE_STOCK}")
    if len(rows) - agreeing > _MOST_DISAGREEING:
        # A model that cannot find the answers guesses, and rounding tips a guess easily.
        fix = "Compare again with a larger --model or fewer --corpus-tokens."
        return Finding("warn", "agreement", f"{seen} Many wrong answers differ. {fix}")
    return Finding("ok", "agreement", seen)


def _compare_speed(clients: int, shared: float, stock: float) -> Finding:
    name = f"{clients} client{'s' * (clients > 1)}"
    seen = f"{shared:,.0f} tokens a second shared, {stock:,.0f} stock"
    seen += f": {shared / stock:.2f}x." if stock else "."
    if shared >= _NOISE * stock:
        return Finding("ok", name, seen)
    fix = 'If that repeats on an idle machine and is your usual load, set attention = "stock".'
    return Finding("warn", name, f"{seen} Shared attention was slower. {fix}")


def _speed(server: ScratchServer, clients: int, tokens: int) -> float:
    """The best round, as the first may compile a kernel and any may be disturbed."""
    speeds = []
    for attempt in range(_ROUNDS):
        numbers = range(attempt * clients + 1, (attempt + 1) * clients + 1)
        questions = [f"Write a long story about the owner of locker {n}." for n in numbers]
        began = time.perf_counter()
        replies = _ask_at_once(server, questions, tokens)
        written = sum(reply.usage["completion_tokens"] for reply in replies)
        speeds.append(written / (time.perf_counter() - began))
    return float(max(speeds))


def _ask_at_once(server: ScratchServer, questions: Sequence[str], limit: int) -> list[Reply]:
    def ask(question: str) -> Reply:
        # A passage beside the question would give the answer without the shared prefix.
        options = {"focus_tokens": 0, "mode": "full"}
        return server.ask(question, "no-store", max_tokens=limit, temperature=0, cag=options)

    pool = ThreadPoolExecutor(len(questions))
    try:
        return list(pool.map(ask, questions))
    finally:
        pool.shutdown(wait=False)  # after a signal, stopping the server ends them
