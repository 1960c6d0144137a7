"""The semantic cache: a stored answer to another wording of the same question, in one scope."""

import asyncio
import logging
import struct
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from cagserver.cache.exact import Entry, ExactCache
from cagserver.cache.key import Key, digest
from cagserver.cache.lookup import Lookup
from cagserver.cache.policy import may_serve_others
from cagserver.cache.semantic import Glossary, Matcher, Neighbours
from cagserver.cache.stores.guarded import GuardedStore
from cagserver.errors import CagError
from cagserver.models.embedding import Vectors

T = TypeVar("T")
log = logging.getLogger(__name__)

_PAGE = 2000
_RETRY_SECONDS = 300
_EXPIRY = struct.Struct("<d")
"""A stored vector is its expiry, then little-endian half floats."""


class _VectorIndex:
    """One tenant's vectors for the corpus it now serves: a copy of the store's, for searching."""

    def __init__(self, key_prefix: str, most: int) -> None:
        self.key_prefix = key_prefix
        self.copied_up_to = 0.0
        self._most = most
        self._scopes: defaultdict[str, Neighbours] = defaultdict(Neighbours)
        self._expiry: OrderedDict[tuple[str, str], float] = OrderedDict()

    def add(self, scope: str, question: str, stored: bytes) -> None:
        vector = np.frombuffer(stored, "<f2", offset=_EXPIRY.size).astype(np.float32)
        self._scopes[scope].add(question, vector)
        (self._expiry[scope, question],) = _EXPIRY.unpack_from(stored)
        self._expiry.move_to_end((scope, question))

    def nearest(self, scope: str, vector: Vectors) -> list[str]:
        return self._scopes[scope].nearest(vector) if scope in self._scopes else []

    def discard(self, scope: str, question: str) -> None:
        if self._expiry.pop((scope, question), None) is not None:
            self._scopes[scope].discard(question)
            if not self._scopes[scope]:
                del self._scopes[scope]

    def trim(self, now: float) -> None:
        while self._expiry:
            oldest, expires = next(iter(self._expiry.items()))
            if expires > now and len(self._expiry) <= self._most:
                return
            self.discard(*oldest)


class SemanticCache:
    """The models and the indexes are only ever used on one thread, away from the event loop."""

    def __init__(self, store: GuardedStore, exact: ExactCache, matcher: Matcher, most: int) -> None:
        self._store = store
        self._exact = exact
        self._matcher = matcher
        self._most = most
        self._embedder = digest(matcher.embedder.name)[:8]
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="semantic")
        self._indexes: dict[str, _VectorIndex] = {}
        self._failed_at = 0.0
        self.fault: str | None = None

    async def load_models(self) -> None:
        pair = ["How do I book a room?", "What is the way to reserve a room?"]
        await self._run(lambda: self._matcher.choose(pair[0], pair[1:], Glossary()))

    async def find(self, lookup: Lookup) -> tuple[Key, Entry] | None:
        """Only the best match is asked whether it may serve. A question that is closest to one
        that was declined must not get the answer of the next closest."""
        key, question, glossary = lookup.key, lookup.question, lookup.glossary
        index = await self._up_to_date(key)

        def nearest() -> list[str]:
            vector = self._matcher.embed(question, glossary())
            return [] if vector is None else index.nearest(key.scope, vector)

        candidates = []
        for other in await self._run(nearest) or ():
            other_key = key._replace(question=other)
            if (entry := await self._exact.get(other_key)) is None:
                self._thread.submit(index.discard, key.scope, other)
            elif other != key.question and lookup.usable(entry):
                candidates.append((other_key, entry))
        if not candidates:
            return None

        def choose() -> tuple[Key, Entry] | None:
            texts = [entry.question for _, entry in candidates]
            if (chosen := self._matcher.choose(question, texts, glossary())) is None:
                return None
            _, entry = best = candidates[chosen]
            is_sound = may_serve_others(entry.answer, lookup.options.grounding)
            return best if is_sound and lookup.bears_on_question(entry) else None

        return await self._run(choose)

    async def learn(self, lookup: Lookup, entry: Entry) -> None:
        """Let later questions find this one, whose answer is in the exact cache."""
        key, index = lookup.key, self._current(lookup.key)

        def embed() -> bytes | None:
            if (vector := self._matcher.embed(lookup.question, lookup.glossary())) is None:
                return None
            stored = _EXPIRY.pack(lookup.expiry(entry)) + vector.astype("<f2").tobytes()
            index.add(key.scope, key.question, stored)
            return stored

        if stored := await self._run(embed):
            name = f"{key.scope}:{self._embedder}:{key.question}"
            await self._store.put([lookup.record("vector", name, stored, entry)])

    async def note_served(self, lookup: Lookup, other: Key, entry: Entry) -> None:
        """So that a purge of this question, on any server, reaches the answer that it was given."""
        name = f"{lookup.key.entry}:{other.question}"
        await self._store.put([lookup.record("match", name, other.question.encode(), entry)])

    async def served_for(self, tenant: str, question: str) -> set[str]:
        """The questions whose answers this one was given. All are digests."""
        rows = await self._store.to_purge(tenant, "match")
        return {row.value.decode() for row in rows if f":{question}:" in row.key}

    def forget(self, tenant: str) -> None:
        """What is left in the store is copied again on the next lookup."""
        self._indexes.pop(tenant, None)

    def upkeep(self) -> None:
        for index in self._indexes.values():
            self._thread.submit(index.trim, time.time())

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _current(self, key: Key) -> _VectorIndex:
        key_prefix = f"{key.corpus}:{key.serving}:"
        index = self._indexes.get(key.tenant)
        if index is None or index.key_prefix != key_prefix:
            index = self._indexes[key.tenant] = _VectorIndex(key_prefix, self._most)
        return index

    async def _up_to_date(self, key: Key) -> _VectorIndex:
        """The tenant's vectors, with those that earlier runs and other servers have stored."""
        index = self._current(key)
        while rows := await self._store.ranked(key.tenant, "vector", _PAGE, index.copied_up_to):
            index.copied_up_to = max(index.copied_up_to, rows[-1].rank)
            self._thread.submit(self._copy, index, [(row.key, row.value) for row in rows])
        return index

    def _copy(self, index: _VectorIndex, rows: list[tuple[str, bytes]]) -> None:
        for name, stored in rows:
            scope, embedder, question = name.rsplit(":", 2)
            if embedder == self._embedder and scope.startswith(index.key_prefix):
                index.add(scope, question, stored)

    async def _run(self, work: Callable[[], T]) -> T | None:
        """None while a model cannot be loaded."""
        if self.fault and time.monotonic() < self._failed_at + _RETRY_SECONDS:
            return None
        try:
            result = await asyncio.wrap_future(self._thread.submit(work))
        except CagError as error:
            log.warning("The semantic cache is off for now. %s", error)
            self.fault, self._failed_at = str(error), time.monotonic()
            return None
        self.fault = None
        return result
