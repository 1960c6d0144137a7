"""Keeps new requests from outdated text while its successor is read.

They wait, as a reading is usually quick. If it is not, they get the documents that are unchanged.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from cagserver.corpus.edition import Candidate, Edition
from cagserver.corpus.planning import WARMING
from cagserver.engines.protocol import Prefix
from cagserver.errors import Unavailable, explained

_QUICK_READING_SECONDS = 5
_LONGEST_WAIT_SECONDS = 30
"""For when no document is unchanged."""


class Interim:
    def __init__(self) -> None:
        self.edition: Edition | None = None
        """It is never published, so it takes no KV memory and none of its answers is stored."""
        self._may_answer = asyncio.Event()
        self._may_answer.set()
        self._preparing: asyncio.Task[None] | None = None
        self._quick_until = 0.0

    @property
    def seconds_left(self) -> float:
        """How much longer requests simply wait."""
        return 0 if self._may_answer.is_set() else max(0, self._quick_until - time.monotonic())

    def begin(self, kv_owner: str, unchanged: Callable[[], Awaitable[Candidate | None]]) -> None:
        async def prepare() -> None:
            await asyncio.sleep(_QUICK_READING_SECONDS)
            try:
                rest = await unchanged()
            except Exception as error:
                explained(error)  # which logs it. Requests go on waiting for the reading.
                return
            if rest:
                parts = rest.tokenized, rest.options, rest.index, WARMING, Prefix(kv_owner)
                self.edition = Edition(*parts, awaits_vectors=False)
                self._may_answer.set()

        self._may_answer.clear()
        self._quick_until = time.monotonic() + _QUICK_READING_SECONDS
        self._preparing = asyncio.create_task(prepare())

    def end(self) -> None:
        if self._preparing:
            self._preparing.cancel()
        self.edition = self._preparing = None
        self._may_answer.set()

    async def wait(self) -> None:
        if self._may_answer.is_set():
            return
        try:
            async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                while not self._may_answer.is_set():  # the next load may have begun at once
                    await self._may_answer.wait()
        except TimeoutError:
            raise Unavailable(
                "The documents have changed, and are being read. Try again shortly."
            ) from None
