"""The loaded model, as everything that prepares or answers from a corpus needs it."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from cagserver.corpus.planning import PADDING
from cagserver.engines.protocol import Engine, Prefix
from cagserver.models.embedding import Embedder
from cagserver.models.reranker import Reranker
from cagserver.prompt import ChatTemplate


class Residency:
    """A prefix stays in the engine while an edition serves it or a request still holds it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._holds: Counter[str] = Counter()
        self._held: dict[str, Prefix] = {}

    @property
    def owners(self) -> set[str]:
        return {each.owner for each in self._held.values()}

    def window_for(self, prefix: Prefix) -> int:
        """The longest sequence that can run on a prefix, with the other corpora in KV memory."""
        # During a reload an owner holds two prefixes, but briefly, and a request can wait for that.
        sizes = {each.owner: len(each.token_ids) + PADDING for each in self._held.values()}
        free = self._engine.capacity - sum(sizes.values())
        return min(self._engine.window, len(prefix.token_ids) + free)

    def take(self, prefix: Prefix) -> None:
        self._holds[prefix.key] += 1
        if prefix.token_ids:
            self._held.setdefault(prefix.key, prefix)

    def drop(self, prefix: Prefix) -> None:
        self._holds[prefix.key] -= 1
        if not self._holds[prefix.key]:
            del self._holds[prefix.key]
            if self._held.pop(prefix.key, None):
                self._engine.release(prefix)

    @contextmanager
    def holding(self, prefix: Prefix) -> Iterator[None]:
        self.take(prefix)
        try:
            yield
        finally:
            self.drop(prefix)

    async def released(self, prefix: Prefix, seconds: float) -> None:
        """Wait, but no longer than `seconds`, until the last request on a prefix has ended."""
        for _ in range(int(seconds / 0.05)):
            if prefix.key not in self._holds:
                return
            await asyncio.sleep(0.05)


@dataclass(frozen=True)
class Runtime:
    model: str
    fingerprint: str
    template: ChatTemplate
    engine: Engine
    embedder: Embedder | None
    reranker: Reranker | None = None

    @cached_property
    def residency(self) -> Residency:
        return Residency(self.engine)

    @property
    def identity(self) -> tuple[str, ...]:
        names = (model.name if model else "" for model in (self.embedder, self.reranker))
        return self.fingerprint, self.engine.identity, *names
