"""Whose tokens a step runs, and how many. A row is one token in a step.

A first token waits for the step in hand and then for its own. So while several owners ask, steps
take fewer prompt rows, and an owner that has lately had far more rows than one whose prompt waits
sits a step out.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cagserver.engines.embedded.scheduling.request import Request
from cagserver.engines.embedded.step import Span
from cagserver.engines.fairness import RecentOwners

_DECAY = 0.8
"""Of an owner's usage, at each step."""


@dataclass(frozen=True)
class SchedulerConfig:
    running: int
    queue: int
    prompt_rows: int
    """Prompt tokens in one step."""
    enough_rows: int
    """Beyond these, one more prompt in a step gains no speed and only delays the others."""
    warming_rows: int
    """Tokens of a prefix in a step that also serves requests."""
    shared_rows: int
    """The size of a step while several owners ask. Prompts get at least half of it."""
    drafts: bool


class BatchPolicy:
    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._usage: dict[str, float] = {}
        """The rows that each owner has had lately."""
        self._recent = RecentOwners()

    def note_request(self, owner: str, now: float) -> None:
        self._recent.note(owner, now)

    def note_step(self, spans: Iterable[Span]) -> None:
        self._usage = {owner: rows * _DECAY for owner, rows in self._usage.items() if rows >= 1}
        for span in spans:
            self._usage[span.owner] = self._usage.get(span.owner, 0) + len(span.tokens)

    def sitting_out(self, running: Sequence[Request]) -> set[str]:
        unanswered = {request.prefix.owner for request in running if not request.answer}
        least = min((self._usage.get(owner, 0) for owner in unanswered), default=math.inf)
        most = least + self._config.shared_rows
        return {owner for owner, rows in self._usage.items() if rows > most}

    def request_rows(self, running: Sequence[Request], now: float) -> dict[Request, int]:
        """How many of its pending tokens each request runs."""
        counts = {request: 1 for request in running if request.pending == 1}
        prompts: defaultdict[str, list[Request]] = defaultdict(list)
        for request in running:
            if request.pending > 1:
                prompts[request.prefix.owner].append(request)
        config = self._config
        rows = config.prompt_rows
        if any(self._recent.has_company(owner, now) for owner in prompts):
            rows = max(config.shared_rows - len(counts), config.shared_rows // 2)
        enough = min(rows, config.enough_rows)
        for owner in sorted(prompts, key=lambda owner: self._usage.get(owner, 0)):
            chunks = _prompt_chunks(prompts[owner], rows, enough)
            counts |= chunks
            taken = sum(chunks.values())
            rows, enough = rows - taken, enough - taken
            if enough <= 0:
                break
        return counts

    def warming_rows(self, owner: str, now: float, *, alone: bool) -> int:
        if self._recent.has_company(owner, now):
            return self._config.shared_rows // (1 if alone else 2)
        return self._config.prompt_rows if alone else self._config.warming_rows


def _prompt_chunks(prompts: list[Request], rows: int, enough: int) -> dict[Request, int]:
    """Short prompts go first, but a quarter of the rows are the oldest one's, so none starves."""
    counts = {prompts[0]: min(prompts[0].pending, max(rows // 4, 1))}
    taken = counts[prompts[0]]
    for request in sorted(prompts, key=lambda request: request.pending):
        if more := min(rows - taken, request.pending - counts.get(request, 0)):
            counts[request] = counts.get(request, 0) + more
            taken += more
        if taken >= enough:
            break
    return counts
