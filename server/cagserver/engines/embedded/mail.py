"""Events from the step loop's thread to the coroutines that wait for them."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cagserver.errors import Unavailable


class Inbox:
    def __init__(self, letters: list[tuple["Inbox", Any]]) -> None:
        self.loop = asyncio.get_running_loop()
        self.events: asyncio.Queue[Any] = asyncio.Queue()
        self._letters = letters

    def post(self, event: object) -> None:
        """From the step loop's thread. It arrives with the next delivery."""
        self._letters.append((self, event))


class Mail:
    """Wakes the event loop once a step, however many requests the step served."""

    def __init__(self) -> None:
        self._letters: list[tuple[Inbox, Any]] = []
        self._open: set[Inbox] = set()
        self._fault: str | None = None
        self._lock = threading.Lock()

    @contextmanager
    def inbox(self) -> Iterator[Inbox]:
        inbox = Inbox(self._letters)
        with self._lock:
            if self._fault:
                raise Unavailable(self._fault)
            self._open.add(inbox)
        try:
            yield inbox
        finally:
            self._open.discard(inbox)

    def deliver(self) -> None:
        by_loop = defaultdict(list)
        for inbox, event in self._letters:
            by_loop[inbox.loop].append((inbox, event))
        self._letters.clear()
        for loop, letters in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed, so nobody waits
                loop.call_soon_threadsafe(_hand_over, letters)

    def close(self, fault: str) -> None:
        """Fail all who wait, and all who come later."""
        with self._lock:
            self._fault = fault
        for inbox in self._open.copy():
            inbox.post(Unavailable(fault))
        self.deliver()


def _hand_over(letters: list[tuple[Inbox, Any]]) -> None:
    for inbox, event in letters:
        inbox.events.put_nowait(event)
