"""A prefix stays in the engine while an edition serves it or a request still holds it."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from cagserver.engines.protocol import Engine, Prefix


class Residency:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._holds: Counter[str] = Counter()

    def take(self, prefix: Prefix) -> None:
        self._holds[prefix.key] += 1

    def drop(self, prefix: Prefix) -> None:
        self._holds[prefix.key] -= 1
        if not self._holds[prefix.key]:
            del self._holds[prefix.key]
            if prefix.token_ids:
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
