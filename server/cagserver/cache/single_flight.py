"""Identical requests in flight share one generation, and each hears it from the first word."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from weakref import WeakSet

from cagserver.cache.key import Key
from cagserver.errors import Unavailable
from cagserver.prompt.events import Event, Start


class _Flight:
    """Runs in its own task, so that no client's slowness or hang-up reaches the others."""

    def __init__(self, source: AsyncGenerator[Event, None]) -> None:
        self._events: list[Event] = []
        self._news = asyncio.Event()
        self._listeners = 0
        self._error: Exception | None = Unavailable("The answer was cut short. Ask again.")
        self.task = asyncio.create_task(self._run(source))
        self.task.add_done_callback(lambda _: self._news.set())

    @property
    def joinable(self) -> bool:
        return not self.task.done() and not self.task.cancelling()

    async def _run(self, source: AsyncGenerator[Event, None]) -> None:
        try:
            async with aclosing(source):
                async for event in source:
                    self._events.append(event)
                    self._news.set()
                    self._news.clear()
            self._error = None
        except Exception as error:
            self._error = error

    async def listen(self, *, joining: bool) -> AsyncGenerator[Event, None]:
        self._listeners += 1
        heard = 0
        try:
            while heard < len(self._events) or not self.task.done():
                if heard == len(self._events):
                    await self._news.wait()
                    continue
                event = self._events[heard]
                heard += 1
                if joining and isinstance(event, Start):
                    event = replace(event, cache="coalesced")
                yield event
            if self._error:
                raise self._error
        finally:
            self._listeners -= 1
            if not self._listeners:
                self.task.cancel()


class Flights:
    def __init__(self) -> None:
        self._by_key: dict[Key, _Flight] = {}
        self._all: WeakSet[_Flight] = WeakSet()

    def join(self, key: Key) -> AsyncGenerator[Event, None] | None:
        flight = self._by_key.get(key)
        return flight.listen(joining=True) if flight and flight.joinable else None

    def lead(self, key: Key, source: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
        flight = self._by_key[key] = _Flight(source)
        self._all.add(flight)

        def forget(_: object) -> None:
            if self._by_key.get(key) is flight:
                del self._by_key[key]

        flight.task.add_done_callback(forget)
        return flight.listen(joining=False)

    def alone(self, source: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
        """A flight that nobody can join."""
        self._all.add(flight := _Flight(source))
        return flight.listen(joining=False)

    def cut_short(self) -> None:
        """End them all, with an error that their clients can read."""
        for flight in self._all:
            flight.task.cancel()

    def close_to_newcomers(self, tenant: str) -> None:
        """After a purge, nobody may be handed an answer that began before it."""
        self._by_key = {key: f for key, f in self._by_key.items() if key.tenant != tenant}
