"""The shadow report: what the semantic cache would have served, beside the fresh answer."""

from dataclasses import dataclass

from pydantic import TypeAdapter

from cagserver.cache.exact import Entry
from cagserver.cache.key import Key
from cagserver.cache.stores.protocol import Record, Store


@dataclass(frozen=True)
class WouldBeHit:
    question: str
    fresh_answer: str
    matched_question: str
    cached_answer: str
    tokens: int
    seconds: float
    at: float


_HIT = TypeAdapter(WouldBeHit)


class ShadowReport:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def add(
        self, key: Key, fresh: Entry, match: tuple[Key, Entry], ttl: float, began: float
    ) -> None:
        matched_key, cached = match
        hit = WouldBeHit(
            fresh.question,
            fresh.answer.text,
            cached.question,
            cached.answer.text,
            fresh.answer.finish.completion_tokens,
            fresh.answer.seconds,
            fresh.created,
        )
        # Named after both questions and gone with the older, so that it outlives neither.
        name = f"{key.entry}:{matched_key.question}"
        expires = min(fresh.created, cached.created) + ttl
        record = Record(key.tenant, "shadow", name, _HIT.dump_json(hit), expires, began)
        await self._store.put([record])

    async def latest(self, tenant: str, limit: int) -> list[WouldBeHit]:
        rows = await self._store.ranked(tenant, "shadow", limit)
        return [_HIT.validate_json(row.value) for row in rows]
