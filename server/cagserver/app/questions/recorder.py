"""Collects replies in memory, and writes them to the records off the request's path."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial

from cagserver.answer.grounding.intent import intent_of
from cagserver.cache.key import digest, question_digest
from cagserver.errors import Unavailable
from cagserver.prompt.events import Answer, CacheResult
from cagserver.prompt.question import Question
from cagserver.records.database import Records
from cagserver.records.questions import writing
from cagserver.records.questions.writing import Exchange

log = logging.getLogger(__name__)

WRITE_SECONDS = 0.5
LONGEST_QUESTION = 4000
LONGEST_ANSWER = 8000

_RETRY_SECONDS = 5
_BATCH_REPLIES = 5000
_BATCH_EXCHANGES = 1000
_MOST_BATCHES = 10
_MOST_RECENT = 5000
_RECENT_SECONDS = 60
"""So that memory holds no text for long after its record has ended."""
_PATIENCE_SECONDS = 900
"""Then a batch is given up, in case it is the very thing that the database refuses."""
_WARN_SECONDS = 3600


def passage_digest(path: str, text: str) -> str:
    return digest(path, text)[:16]


@dataclass
class _Batch:
    """What one transaction writes."""

    began: float = field(default_factory=time.monotonic)
    exchanges: dict[str, Exchange] = field(default_factory=dict)
    replies: dict[str, str] = field(default_factory=dict)

    @property
    def is_full(self) -> bool:
        return len(self.replies) >= _BATCH_REPLIES or len(self.exchanges) >= _BATCH_EXCHANGES


class Recorder:
    def __init__(self, records: Records) -> None:
        self.lost = 0
        """Replies that could not be recorded."""
        self._records = records
        self._recent: dict[Hashable, Exchange] = {}
        """Spares a repeated answer all work but one look-up."""
        self._filling = _Batch()
        self._waiting: deque[_Batch] = deque()
        self._writing = asyncio.Lock()
        self._fault: str | None = None
        self._failed_at = self._lost_at = self._forgot_at = 0.0

    @property
    def faults(self) -> list[str]:
        faults = [f"Questions are not being recorded. {self._fault}"] if self._fault else []
        if self.lost and time.monotonic() - self._lost_at < _WARN_SECONDS:
            faults.append(f"{self.lost:,} questions were answered, but their records are lost.")
        return faults

    def note(
        self,
        reply_id: str,
        tenant: str,
        question: Question,
        answer: Answer,
        cache: CacheResult,
        is_public: bool,
        is_outdated: bool,
    ) -> None:
        """An outdated answer is left out, as what it quotes may have been erased already."""
        is_follow_up = any(each.role == "user" for each in question.before)
        # `hash` is salted anew in each process, so an erased answer cannot be guessed from its id.
        said = hash((question.text, answer.text)), answer.corpus, answer.verdict
        key = tenant, said, cache, is_public, is_follow_up, is_outdated
        if (exchange := self._recent.get(key)) is None:
            if not question.text or _is_a_task(question, answer):
                return
            if len(self._recent) >= _MOST_RECENT:
                self.forget()
            exchange = self._recent[key] = Exchange(
                digest(key),
                tenant,
                question_digest(question.text),
                _cut(question.text, LONGEST_QUESTION),
                None if is_outdated else _cut(answer.text, LONGEST_ANSWER),
                list(dict.fromkeys(each.path for each in answer.sources)),
                [passage_digest(each.path, each.text) for each in answer.sources],
                answer.verdict,
                cache,
                answer.corpus,
                is_public,
                is_follow_up,
            )
        batch = self._filling
        batch.exchanges[exchange.id], batch.replies[reply_id] = exchange, exchange.id
        if batch.is_full:
            self._seal()

    def forget(self) -> None:
        """The texts that are kept only to save work."""
        self._recent, self._forgot_at = {}, time.monotonic()

    async def flush(self) -> None:
        """Returns once all that was noted before is written."""
        async with self._writing:
            await self._write_waiting()  # first, so that an outage fills batches before sealing
            self._seal()
            await self._write_waiting()
            self._fault = None

    def erase_answers(self, tenant: str, is_gone: Callable[[str, list[str] | None], bool]) -> None:
        """Of those not yet written. `is_gone` takes what `erasing.quoted` would give."""
        self.forget()
        for batch in (*self._waiting, self._filling):
            for id, each in batch.exchanges.items():
                sources = each.sources if each.keeps_to_its_passages else None
                if each.tenant == tenant and any(is_gone(one, sources) for one in each.quoted):
                    batch.exchanges[id] = replace(each, answer=None)

    async def upkeep(self) -> None:
        if time.monotonic() - self._forgot_at > _RECENT_SECONDS:
            self.forget()
        if not self._fault or time.monotonic() - self._failed_at > _RETRY_SECONDS:
            with contextlib.suppress(Unavailable):
                await self.flush()

    async def close(self) -> None:
        await self.upkeep()
        self._seal()
        if unwritten := sum(len(batch.replies) for batch in self._waiting):
            log.warning("The records of %d questions are lost. %s", unwritten, self._fault)

    async def _write_waiting(self) -> None:
        for _ in range(len(self._waiting)):
            batch = self._waiting[0]
            try:
                await self._records.transact(
                    partial(writing.add, said=batch.exchanges, by_id=batch.replies)
                )
            except Unavailable as error:
                self._failed(error)
                raise
            self._waiting.popleft()

    def _seal(self) -> None:
        if not self._filling.replies:
            self._filling.began = time.monotonic()
            return
        batch, self._filling = self._filling, _Batch()
        if len(self._waiting) < _MOST_BATCHES:
            self._waiting.append(batch)
        else:
            self._lose(batch)

    def _failed(self, error: Unavailable) -> None:
        if self._fault is None:
            log.warning("Questions are not being recorded. %s", error)
        self._fault, self._failed_at = str(error), time.monotonic()
        if self._failed_at - self._waiting[0].began > _PATIENCE_SECONDS:
            self._lose(self._waiting.popleft())

    def _lose(self, batch: _Batch) -> None:
        self.lost += len(batch.replies)
        self._lost_at = time.monotonic()


def _is_a_task(question: Question, answer: Answer) -> bool:
    """A chat window's request for a title is nobody's question, and holds a whole conversation."""
    return answer.verdict in ("chat", "unchecked") and intent_of(question) == "task"


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"
