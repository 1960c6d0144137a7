"""The shared store: plain Redis or Valkey. Each record is a key; a sorted set holds the ranks."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from itertools import chain
from typing import Any

from redis import RedisError, ResponseError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from cagserver.cache.stores.protocol import KINDS, Kind, Ranked, Record, StoreError
from cagserver.errors import CagError

FORMAT = "cag:1"
_DEADLINE = 0.4
"""For a call that a request waits on. Redis may cost hits, never much time."""
_PATIENT_DEADLINE = 3.0

# Times are Redis's own, so the servers' clocks need not agree.
_NOW = "local time = redis.call('TIME'); local now = time[1] + time[2] / 1e6\n"
_PUT = f"""{_NOW}
local record, ranks, purged = unpack(KEYS)
local key, value, life, age, tally, most = unpack(ARGV)
if now - age <= tonumber(redis.call('GET', purged) or 0) then return end
local rank = string.format('%.6f', now)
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


class RedisStore:
    name = "redis"

    def __init__(self, url: str, max_entries: int) -> None:
        try:
            pool = BlockingConnectionPool.from_url(
                url, max_connections=64, retry=Retry(NoBackoff(), 0)
            )
        except ValueError:
            raise CagError(
                "The Redis URL is not valid. It looks like redis://:password@host:6379/0, "
                "or rediss:// for TLS."
            ) from None
        self._redis: Any = Redis.from_pool(pool)
        self._max_entries = max_entries
        self._put, self._touch, self._mark_purged, self._lease = map(
            self._redis.register_script, (_PUT, _TOUCH, _MARK_PURGED, _LEASE)
        )

    async def get(self, tenant: str, kind: Kind, key: str) -> bytes | None:
        value: bytes | None = await _call(self._redis.get(_name(tenant, kind, key)))
        return value

    async def put(self, records: Sequence[Record]) -> None:
        for record in records:
            now, tenant, kind = time.time(), record.tenant, record.kind
            names = [_name(tenant, kind, record.key), _ranks(tenant, kind), _name(tenant, "purged")]
            life = max(1, int((record.expires - now) * 1000))
            values: list[Any] = [
                record.key,
                record.value,
                life,
                now - record.began,
                record.tally or "",
            ]
            await _call(self._put(names, [*values, self._max_entries]))

    async def touch(self, tenant: str, kind: Kind, keys: Sequence[str]) -> None:
        await _call(self._touch([_ranks(tenant, kind)], keys), _PATIENT_DEADLINE)

    async def ranked(
        self, tenant: str, kind: Kind, limit: int, above: float | None = None
    ) -> list[Ranked]:
        ranks = _ranks(tenant, kind)
        found: list[Ranked] = []
        while len(found) < limit:
            page = {"start": len(found), "num": min(limit - len(found), 1000), "withscores": True}
            members = await _call(
                self._redis.zrevrangebyscore(ranks, "+inf", "-inf", **page)
                if above is None
                else self._redis.zrangebyscore(ranks, f"({above!r}", "+inf", **page)
            )
            if not members:
                break
            keys = [member.decode() for member, _ in members]
            values = await _call(self._redis.mget([_name(tenant, kind, key) for key in keys]))
            rows = list(zip(keys, values, (rank for _, rank in members), strict=True))
            found += [Ranked(*row) for row in rows if row[1] is not None]
            if expired := [key for key, value, _ in rows if value is None]:
                await _call(self._redis.zrem(ranks, *expired))
        return found

    async def erase(self, tenant: str, fragment: str, *, purge: bool) -> int:
        if purge:
            await _call(self._mark_purged([_name(tenant, "purged")]), _PATIENT_DEADLINE)
        answers, cursor = 0, None
        # The keys themselves are scanned: Redis may have evicted the sorted set that lists them.
        while cursor != 0:
            scan = self._redis.scan(cursor or 0, _name(tenant, f"*{fragment}*"), count=5000)
            cursor, names = await _call(scan, _PATIENT_DEADLINE)
            async with self._redis.pipeline(transaction=False) as pipeline:
                for kind in KINDS:
                    head = _name(tenant, kind, "").encode()
                    if matching := [name for name in names if name.startswith(head)]:
                        answers += len(matching) * (kind == "answer")
                        pipeline.unlink(*matching)
                        pipeline.zrem(_ranks(tenant, kind), *(n[len(head) :] for n in matching))
                await _call(pipeline.execute(), _PATIENT_DEADLINE)
        return answers

    async def lease(self, tenant: str, key: str, holder: str, seconds: float) -> bool:
        taken = self._lease([_name(tenant, "lock", key)], [holder, int(seconds * 1000)])
        return bool(await _call(taken))

    async def upkeep(self) -> None:
        await _call(self._redis.ping(), _PATIENT_DEADLINE)

    async def close(self) -> None:
        await self._redis.aclose()


def _name(*parts: str) -> str:
    return ":".join(chain([FORMAT], parts))


def _ranks(tenant: str, kind: Kind) -> str:
    return _name(tenant, "ranks", kind)


async def _call(command: Awaitable[Any], deadline: float = _DEADLINE) -> Any:
    try:
        async with asyncio.timeout(deadline):
            return await command
    except TimeoutError:
        raise StoreError(f"Redis did not answer within {deadline} s", down=True) from None
    except (RedisError, OSError) as error:
        raise StoreError(f"Redis: {error}", down=not isinstance(error, ResponseError)) from None
