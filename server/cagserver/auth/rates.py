"""How often a key may be used, counted by the `limits` library in memory or in Redis.

A window opens with the first request in it. A server takes a hundredth of a window's allowance at a
time and hands that out by itself, so that a busy key does not cost a round trip for each request.
"""

import asyncio
import hmac
import logging
import math
import time
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from redis import RedisError

from cagserver.cache.stores.redis import connection_pool
from cagserver.errors import Overloaded, first_line
from cagserver.keys import KeyEntry

if TYPE_CHECKING:
    from limits.aio.storage import Storage

log = logging.getLogger(__name__)

FORMAT = "cag:rate:1"
VISITOR_RATE = "20/minute"
PUBLIC_DAILY = 5000
_DAY = 86_400
_DEADLINE = 0.4
_MEMORY_STORAGES = 256
"""Each count makes one look through all that it holds, so visitors are spread over many."""


class Limit(NamedTuple):
    requests: int
    seconds: int
    is_per_visitor: bool = False


@lru_cache(4096)
def limits_of(is_public: bool, rate: str | None, daily: int | None) -> tuple[Limit, ...]:
    if is_public:
        rate, daily = rate or VISITOR_RATE, daily or PUBLIC_DAILY
    found = []
    if rate:
        from limits import parse_many

        found = [Limit(each.amount, each.get_expiry(), is_public) for each in parse_many(rate)]
    if daily and is_public and all(limit.seconds < _DAY for limit in found):
        # Or one visitor, within the rate, could use up the day for all the others.
        found.append(Limit(max(100, daily // 10), _DAY, is_per_visitor=True))
    if daily:
        found.append(Limit(daily, _DAY))
    return tuple(sorted(dict.fromkeys(found), key=lambda limit: limit.seconds))


@dataclass(slots=True)
class _Window:
    ends: float = math.inf
    """By `time.monotonic`. Up to a second early, if another server opened it."""
    taken: int = 0
    """By all servers, as far as this one knows."""
    in_hand: int = 0
    """Taken by this server, and not yet used."""
    unreported: int = 0
    """Taken while Redis was failing."""
    waiting: int = 0
    taking: asyncio.Lock = field(default_factory=asyncio.Lock)

    def is_spent(self, limit: Limit) -> bool:
        return not self.in_hand and self.taken >= limit.requests


class RateLimits:
    def __init__(self, redis_url: str | None, admin_key: str) -> None:
        """Servers with one admin key count together."""
        self.fault: str | None = None
        self._redis_url = redis_url
        self._admin_key = admin_key.encode()
        self._windows: dict[tuple[str, str, Limit], _Window] = {}
        self._storages: dict[int, Storage] = {}
        self._pool: Any = None

    async def count(self, key: KeyEntry, visitor: str = "") -> None:
        """Raises `Overloaded` for a request beyond a limit. That one then counts against none."""
        limits = limits_of(key.role == "public", key.rate, key.daily)
        names = [(key.hash, visitor if limit.is_per_visitor else "", limit) for limit in limits]
        now = time.monotonic()
        ready = [w for w in map(self._windows.get, names) if w and w.in_hand and now < w.ends]
        if len(ready) < len(names):
            return await self._count_slowly(names, now)
        for window in ready:
            window.in_hand -= 1

    async def _count_slowly(self, names: list[tuple[str, str, Limit]], now: float) -> None:
        # Longest first, as that is the wait to report. A flood gets no further, and leaves nothing.
        for name in reversed(names):
            window = self._windows.get(name)
            if window and now < window.ends and window.is_spent(name[2]):
                raise _refusal(name[2], window)
        used: list[_Window] = []
        for name in names:
            window = self._windows.get(name)
            if window is None or window.ends <= now:
                window = self._windows[name] = _Window()
            if not window.in_hand:
                await self._take_more(name, window)
            if not window.in_hand:
                for each in used:
                    each.in_hand += 1
                raise _refusal(name[2], window)
            window.in_hand -= 1
            used.append(window)

    async def upkeep(self) -> None:
        """While Redis is failing no request waits on it. Only this tries it again."""
        now = time.monotonic()
        for name in [name for name, window in self._windows.items() if window.ends <= now]:
            del self._windows[name]
        if self.fault and await self._add("probe", 1, 1):
            log.info("Rate limits are counted in Redis again.")
            self.fault = None

    async def close(self) -> None:
        if self._pool:
            await self._pool.aclose()

    async def _take_more(self, name: tuple[str, str, Limit], window: _Window) -> None:
        limit = name[2]
        window.waiting += 1
        try:
            async with window.taking:
                if window.in_hand or window.is_spent(limit):
                    return
                wanted, began = max(limit.requests // 100, window.waiting), time.monotonic()
                # Redis learns no visitor's address.
                counter = hmac.new(self._admin_key, ascii(name).encode(), "sha256").hexdigest()[:32]
                adding = wanted + window.unreported
                reply = None if self.fault else await self._add(counter, adding, limit.seconds)
                total, seconds_left = reply or (0, limit.seconds)
                window.unreported = 0 if reply else adding
                if not window.taken:
                    window.ends = began + seconds_left
                # Our own count stands where Redis is silent, or has restarted and forgotten.
                before = max(window.taken, total - wanted)
                window.in_hand += max(0, min(wanted, limit.requests - before))
                window.taken = before + wanted
        finally:
            window.waiting -= 1

    async def _add(self, counter: str, amount: int, seconds: int) -> tuple[int, float] | None:
        """The new total, and the seconds until its window ends. None if Redis fails."""
        storage = self._storage(counter)
        try:
            async with asyncio.timeout(_DEADLINE if self._redis_url else None):
                total = await storage.incr(counter, seconds, amount)
                if total == amount:
                    return total, seconds
                # Redis rounds to the nearest second. To ask again too soon does no harm.
                return total, max(0.05, await storage.get_expiry(counter) - time.time() - 0.5)
        except (RedisError, OSError) as error:
            cause = first_line(error) or f"it did not answer within {_DEADLINE} s"
            fault = f"Redis is failing, so each server counts rate limits by itself: {cause}"
            if not self.fault:
                log.warning("%s", fault)
            self.fault = fault
            return None

    def _storage(self, counter: str) -> "Storage":
        number = 0 if self._redis_url else hash(counter) % _MEMORY_STORAGES
        if number not in self._storages:
            self._storages[number] = self._new_storage()
        return self._storages[number]

    def _new_storage(self) -> "Storage":
        from limits.aio.storage import MemoryStorage, RedisStorage

        if self._redis_url is None:
            return MemoryStorage()
        self._pool = connection_pool(self._redis_url)
        return RedisStorage(
            "redis://", implementation="redispy", key_prefix=FORMAT, connection_pool=self._pool
        )


def _refusal(limit: Limit, window: _Window) -> Overloaded:
    periods = {1: "a second", 60: "a minute", 3600: "an hour", _DAY: "a day"}
    period = periods.get(limit.seconds, f"in {limit.seconds:,} seconds")
    who = "Each visitor" if limit.is_per_visitor else "This key"
    wait = max(1, min(limit.seconds, math.ceil(window.ends - time.monotonic()) + 1))
    error = Overloaded(
        f"{who} may send {limit.requests:,} requests {period}. Try again in {wait:,} s."
    )
    error.retry_after = wait
    return error
