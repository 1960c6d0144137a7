"""The shadow report: what the semantic cache would have served, beside the fresh answer."""

from dataclasses import dataclass

from pydantic import TypeAdapter

from cagserver.cache.exact import Entry
from cagserver.cache.key import Key, digest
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


@dataclass(frozen=True)
class Saving:
    tokens: int
    seconds: float


_HIT, _SAVING = TypeAdapter(WouldBeHit), TypeAdapter(Saving)
MOST_SUMMED = 10_000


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
        # The pair quotes the corpus, and is erased with it. Its numbers are named so as to stay.
        lasting = f"{digest(key.scope)}:{key.question}:{matched_key.question}"
        saving = _SAVING.dump_json(Saving(hit.tokens, hit.seconds))
        await self._store.put(
            [
                Record(key.tenant, "shadow", name, _HIT.dump_json(hit), expires, began),
                Record(key.tenant, "saving", lasting, saving, expires, began),
            ]
        )

    async def latest(self, tenant: str, limit: int) -> list[WouldBeHit]:
        rows = await self._store.ranked(tenant, "shadow", limit)
        return [_HIT.validate_json(row.value) for row in rows]

    async def savings(self, tenant: str) -> list[Saving]:
        """Of the latest would-be hits, on this corpus and on earlier ones."""
        rows = await self._store.ranked(tenant, "saving", MOST_SUMMED)
        return [_SAVING.validate_json(row.value) for row in rows]
