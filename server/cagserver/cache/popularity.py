"""Which questions are asked most. Counted in memory and written later, off the request's path."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from pydantic import TypeAdapter

from cagserver.cache.key import Key
from cagserver.cache.stores.protocol import Record, Store
from cagserver.prompt.question import Question

_LONGEST_KEPT = 16_000
"""Characters in a request. Longer ones are not asked twice."""


@dataclass(frozen=True)
class Asked:
    question: Question
    scope: str
    """The scope that it was last asked in."""


_ASKED = TypeAdapter(Asked)


@dataclass
class _Tally:
    asked: Asked
    first: float
    expires: float
    count: int = 0


class Popularity:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._pending: dict[Key, _Tally] = {}

    def note(self, key: Key, question: Question, ttl: float) -> None:
        if (tally := self._pending.get(key)) is None:
            # A follow-up would keep the question before it, beyond that one's purge or expiry.
            follows_up = any(message.role == "user" for message in question.before)
            if follows_up or not question.text or _characters(question) > _LONGEST_KEPT:
                return
            tally = _Tally(Asked(question, key.scope), time.monotonic(), time.time() + ttl)
            self._pending[key] = tally
        tally.count += 1

    async def was_asked_of_another_corpus(self, key: Key) -> bool:
        stored = await self._store.get(key.tenant, "asked", key.asked)
        return stored is not None and _ASKED.validate_json(stored).scope != key.scope

    async def flush(self) -> None:
        pending, self._pending = self._pending, {}
        if not pending:
            return
        await self._store.put(
            [
                Record(
                    key.tenant,
                    "asked",
                    key.asked,
                    _ASKED.dump_json(tally.asked),
                    tally.expires,
                    tally.first,
                    tally.count,
                )
                for key, tally in pending.items()
            ]
        )
        used = defaultdict(list)
        for key in pending:
            used[key.tenant].append(key.entry)
        for tenant, entries in used.items():
            await self._store.touch(tenant, "answer", entries)

    async def top_requests(self, tenant: str, limit: int) -> list[tuple[Question, int]]:
        """Whole requests, with their settings, as they are to be answered again."""
        await self.flush()
        rows = await self._store.ranked(tenant, "asked", limit)
        return [(_ASKED.validate_json(row.value).question, int(row.rank)) for row in rows]

    async def top_questions(self, tenant: str, limit: int) -> list[tuple[str, int]]:
        """The same question counts as one, whoever asked it and however."""
        await self.flush()
        counts: Counter[str] = Counter()
        spelling: dict[str, bytes] = {}
        for row in await self._store.ranked(tenant, "asked", max(2000, limit)):
            question = row.key.rpartition(":")[2]
            counts[question] += int(row.rank)
            spelling.setdefault(question, row.value)
        return [
            (_ASKED.validate_json(spelling[question]).question.text, count)
            for question, count in counts.most_common(limit)
        ]


def _characters(question: Question) -> int:
    return len(question.sampling.json_schema or "") + sum(
        len(message.text) + len(message.call_id) + sum(len(call.id) for call in message.calls)
        for message in question.messages()
    )
