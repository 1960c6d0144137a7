"""The shared store: plain Redis or Valkey. Each record is a key; a sorted set holds the ranks."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from typing import Any

from redis import RedisError, ResponseError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from cagserver.cache.stores.protocol import KINDS, Kind, Ranked, Record, StoreError
from cagserver.errors import CagError

FORMAT = "cag:2"
_EARLIER_FORMATS = "cag:1:*"
"""Erased at a start, as no purge would reach them."""
_DEADLINE = 0.4
"""How long a request waits on a silent Redis, which may cost hits but never much time."""
_PATIENT_DEADLINE = 3.0

# Times are Redis's own, so the servers' clocks need not agree.
_NOW = "local time = redis.call('TIME'); local now = time[1] + time[2] / 1e6\n"
_PUT = f"""{_NOW}
local record, ranks, purged = unpack(KEYS)
local key, value, life, age, tally, most = unpack(ARGV)
local rank = string.format('%.6f', now)
local purged_at = tonumber(redis.call('GET', purged) or 0)
-- The clock has stepped back. Nothing could be stored until it passed the purge again.
if purged_at > now then redis.call('SET', purged, rank, 'EX', 86400) end
if now - age <= purged_at then return end
if tally ~= '' then
    rank = tally + (redis.call('EXISTS', record) == 1 and redis.call('ZSCORE', ranks, key) or 0)
end
redis.call('SET', record, value, 'PX', life)
redis.call('ZADD', ranks, rank, key)
if redis.call('PTTL', ranks) < tonumber(life) then redis.call('PEXPIRE', ranks, life) end
local excess = math.min(redis.call('ZCARD', ranks) - most, 100)
if excess > 0 then
    local evicted = redis.call('ZPOPMIN', ranks, excess)
    for i = 1, #evicted, 2 do redis.call('DEL', string.sub(record, 1, -#key - 1) .. evicted[i]) end
end
"""
_TOUCH = f"""{_NOW}
for _, key in ipairs(ARGV) do redis.call('ZADD', KEYS[1], 'XX', string.format('%.6f', now), key) end
"""
# A script that has begun to write may go on past maxmemory, so the DEL lets a full Redis be purged.
_MARK_PURGED = f"""{_NOW}
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], string.format('%.6f', now), 'EX', 86400)
"""
_LEASE = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return 0 end
if ARGV[2] == '0' then redis.call('DEL', KEYS[1])
else redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2]) end
return 1
"""


def connection_pool(url: str) -> BlockingConnectionPool:
    try:
        return BlockingConnectionPool.from_url(
            # The last two spare each new connection a greeting of several round trips.
            url,
            max_connections=64,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
            driver_info=None,
        )
    except ValueError:
        raise CagError(
            "The Redis URL is not valid. It looks like redis://:password@host:6379/0, "
            "or rediss:// for TLS."
        ) from None


class RedisStore:
    name = "redis"

    def __init__(self, url: str, max_entries: int, admin_key: str) -> None:
        """Servers with one admin key are one deployment. Others see none of its records."""
        self._redis: Any = Redis.from_pool(connection_pool(url))
        self._max_entries = max_entries
        deployment = hmac.new(admin_key.encode(), b"redis keys", "sha256").hexdigest()[:16]
        self._prefix = f"{FORMAT}:{deployment}"
        self._calls: set[asyncio.Task[Any]] = set()
        self._replies = 0
        self._has_erased_earlier_formats = False

    async def get(self, tenant: str, kind: Kind, key: str) -> bytes | None:
        value: bytes | None = await self._call(self._redis.get(self._name(tenant, kind, key)))
        return value

    async def put(self, records: Sequence[Record]) -> None:
        for record in records:
            now, tenant, kind = time.time(), record.tenant, record.kind
            names = [
                self._name(tenant, kind, record.key),
                self._ranks(tenant, kind),
                self._name(tenant, "purged"),
            ]
            life = max(1, int((record.expires - now) * 1000))
            values: list[Any] = [
                record.key,
                record.value,
                life,
                time.monotonic() - record.began,
                record.tally or "",
            ]
            await self._call(self._script(_PUT, names, [*values, self._max_entries]))

    async def touch(self, tenant: str, kind: Kind, keys: Sequence[str]) -> None:
        await self._call(self._script(_TOUCH, [self._ranks(tenant, kind)], keys), _PATIENT_DEADLINE)

    async def ranked(
        self, tenant: str, kind: Kind, limit: int, above: float | None = None
    ) -> list[Ranked]:
        ranks = self._ranks(tenant, kind)
        found: list[Ranked] = []
        while len(found) < limit:
            page = {"start": len(found), "num": min(limit - len(found), 1000), "withscores": True}
            members = await self._call(
                self._redis.zrevrangebyscore(ranks, "+inf", "-inf", **page)
                if above is None
                else self._redis.zrangebyscore(ranks, f"({above!r}", "+inf", **page)
            )
            if not members:
                break
            keys = [member.decode() for member, _ in members]
            values = await self._call(
                self._redis.mget([self._name(tenant, kind, key) for key in keys])
            )
            rows = list(zip(keys, values, (rank for _, rank in members), strict=True))
            found += [Ranked(*row) for row in rows if row[1] is not None]
            if expired := [key for key, value, _ in rows if value is None]:
                await self._call(self._redis.zrem(ranks, *expired))
        return found

    async def erase(self, tenant: str, fragment: str, *, purge: bool) -> int:
        if purge:
            marking = self._script(_MARK_PURGED, [self._name(tenant, "purged")])
            await self._call(marking, _PATIENT_DEADLINE)
        answers = 0
        # The keys themselves are scanned: Redis may have evicted the sorted set that lists them.
        async for names in self._scan(self._name(tenant, f"*{fragment}*")):
            pipeline = self._redis.pipeline(transaction=False)
            for kind in KINDS:
                head = self._name(tenant, kind, "").encode()
                if matching := [name for name in names if name.startswith(head)]:
                    answers += len(matching) * (kind == "answer")
                    pipeline.unlink(*matching)
                    pipeline.zrem(self._ranks(tenant, kind), *(n[len(head) :] for n in matching))
            await self._call(pipeline.execute(), _PATIENT_DEADLINE)
        return answers

    async def lease(self, tenant: str, key: str, holder: str, seconds: float) -> bool:
        taken = self._script(
            _LEASE, [self._name(tenant, "lock", key)], [holder, int(seconds * 1000)]
        )
        return bool(await self._call(taken))

    async def upkeep(self) -> None:
        await self._call(self._redis.ping(), _PATIENT_DEADLINE)
        if not self._has_erased_earlier_formats:
            async for names in self._scan(_EARLIER_FORMATS):
                await self._call(self._redis.unlink(*names), _PATIENT_DEADLINE)
            self._has_erased_earlier_formats = True

    async def close(self) -> None:
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        await self._redis.aclose()

    async def _scan(self, pattern: str) -> AsyncIterator[list[bytes]]:
        cursor = None
        while cursor != 0:
            scan = self._redis.scan(cursor or 0, pattern, count=5000)
            cursor, names = await self._call(scan, _PATIENT_DEADLINE)
            if names:
                yield names

    def _name(self, *parts: str) -> str:
        return ":".join((self._prefix, *parts))

    def _ranks(self, tenant: str, kind: Kind) -> str:
        return self._name(tenant, "ranks", kind)

    def _script(self, script: str, keys: Sequence[str], values: Sequence[Any] = ()) -> Any:
        """Sent whole. By its hash, a script that Redis has forgotten takes three round trips."""
        return self._redis.eval(script, len(keys), *keys, *values)

    async def _call(self, command: Awaitable[Any], deadline: float = _DEADLINE) -> Any:
        """The command runs to its end even if its caller leaves, as stopping it would cost its
        connection. And while Redis answers others it is not down: this one may be connecting."""
        call = asyncio.create_task(self._complete(command))
        self._calls.add(call)
        call.add_done_callback(self._ended)
        while not call.done():
            replies = self._replies
            await asyncio.wait([call], timeout=deadline)
            if not call.done() and self._replies == replies:
                raise _silent(deadline)
        return call.result()

    async def _complete(self, command: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(_PATIENT_DEADLINE):
                reply = await command
        except TimeoutError:
            raise _silent(_PATIENT_DEADLINE) from None
        except (RedisError, OSError) as error:
            raise StoreError(f"Redis: {error}", down=not isinstance(error, ResponseError)) from None
        self._replies += 1
        return reply

    def _ended(self, call: asyncio.Task[Any]) -> None:
        self._calls.discard(call)
        if not call.cancelled():
            call.exception()  # or asyncio would log the failure of one whose caller has left


def _silent(seconds: float) -> StoreError:
    return StoreError(f"Redis did not answer within {seconds} s", down=True)
