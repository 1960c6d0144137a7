"""A store may cost hits, never answers."""

import asyncio
import itertools
import random
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from redis import Redis as RedisClient

from cagserver.cache import exact
from cagserver.cache.stores.guarded import GuardedStore
from cagserver.cache.stores.redis import RedisStore
from cagserver.cache.stores.sqlite import FILE_NAME, SqliteStore
from support.records import record
from support.scripted import ScriptedEngine
from support.servers import eventually

_numbers = itertools.count()


def hits_work(server):
    question = f"Question {next(_numbers)}?"
    return (server.cache(question), server.cache(question)) == ("miss", "exact")


@pytest.mark.parametrize("fault", ["frozen", "killed", "absent"])
def test_redis_fails_and_hits_resume_unasked(serve, redis, fault):
    if fault == "absent":
        redis.stop()
    server = serve(redis_url=redis.url)
    if fault != "absent":
        assert hits_work(server)
        redis.process.send_signal(signal.SIGSTOP) if fault == "frozen" else redis.stop()
    assert not hits_work(server)
    assert "Redis" in server.status()["store"]["fault"]
    purge = server.admin("purge", {})
    assert (purge.status_code, "purge failed" in purge.text) == (503, True)
    redis.process.send_signal(signal.SIGCONT) if fault == "frozen" else redis.start()
    eventually(lambda: hits_work(server))
    assert server.status()["store"]["fault"] is None


def test_a_full_redis_still_serves_hits_and_can_be_purged(serve, redis):
    server = serve(redis_url=redis.url)
    server.cache("Kept?")
    with RedisClient.from_url(redis.url) as client:
        client.config_set("maxmemory", 1)
        assert not hits_work(server)
        assert server.cache("Kept?") == "exact"
        assert "memory" in server.status()["store"]["fault"]
        assert server.admin("purge", {}).json() == {"answers": 1}
        client.config_set("maxmemory", 0)
    assert hits_work(server)


async def test_cancelled_redis_calls_never_cross_replies(redis):
    store, rng = RedisStore(redis.url, 1000), random.Random(0)
    await store.put([record(f"k{number}") for number in range(20)])
    for _ in range(40):
        tasks = [asyncio.create_task(store.get("a", "answer", f"s:k{n}")) for n in range(20)]
        for doomed in rng.sample(tasks, 7):
            await asyncio.sleep(0)
            doomed.cancel()
        for number, result in enumerate(await asyncio.gather(*tasks, return_exceptions=True)):
            assert result == f"k{number}".encode() or isinstance(result, asyncio.CancelledError)
    await store.close()


def test_two_servers_on_one_redis_generate_once(serve, redis, tmp_path):
    servers = [serve(redis_url=redis.url, state_dir=tmp_path / name) for name in "ab"]
    for server in servers:
        server.engine.delay = 0.1
    with ThreadPoolExecutor(40) as pool:
        texts = set(pool.map(lambda n: servers[n % 2].text("How many?"), range(40)))
    assert (len(texts), sum(len(server.engine.calls) for server in servers)) == (1, 1)


def test_a_purge_on_one_server_ends_the_hits_on_another(serve, redis, tmp_path):
    first, second = (serve(redis_url=redis.url, state_dir=tmp_path / name) for name in "ab")
    assert [first.cache("Hi") for _ in range(3)] == ["miss", "exact", "exact"]
    second.admin("purge", {"question": "Hi"})
    assert first.cache("Hi") == "miss"


def test_a_purge_that_cannot_read_a_questions_matches_fails(serve, redis):
    server = serve(redis_url=redis.url)
    with RedisClient.from_url(redis.url) as client:
        client.execute_command("ACL", "SETUSER", "default", "-zrevrangebyscore")
    assert server.admin("purge", {"question": "Hi"}).status_code == 503


def test_a_lock_outlasts_a_slow_answer_but_not_its_holder(serve, redis, tmp_path, monkeypatch):
    monkeypatch.setattr(exact, "LEASE_SECONDS", 1.0)
    dying = ScriptedEngine()
    dying.script = lambda call: ["Half", thawed]
    thawed = threading.Event()
    holder = serve(engine=dying, redis_url=redis.url, state_dir=tmp_path / "a")
    other = serve(redis_url=redis.url, state_dir=tmp_path / "b")
    with ThreadPoolExecutor() as pool:
        pool.submit(holder.ask, "How many?")
        eventually(lambda: dying.running)
        waiting = pool.submit(other.cache, "How many?")
        with pytest.raises(TimeoutError):
            waiting.result(2)
        holder._loop.call_soon_threadsafe(thawed.wait)  # as good as dead: it renews nothing
        try:
            assert (waiting.result(20), len(other.engine.calls)) == ("miss", 1)
        finally:
            thawed.set()


@pytest.mark.parametrize("damage", ["all", "pages", "one value"])
def test_a_corrupt_sqlite_file_costs_only_its_hits(serve, damage):
    server = serve()
    server.cache("Kept?")
    server.stop()
    path = server.state / FILE_NAME
    data = path.read_bytes()
    damaged = {
        "all": b"junk" * 5000,
        "pages": data[:4096] + b"\xff" * (len(data) - 4096),
        "one value": data.replace(b"answer number 1", b"answer number 7"),
    }
    path.write_bytes(damaged[damage])
    server = serve()
    assert (server.text("Kept?"), len(server.engine.calls)) == ("This is answer number 1.", 1)
    eventually(lambda: hits_work(server))


async def test_a_full_disk_keeps_what_is_stored(tmp_path):
    sqlite = SqliteStore(tmp_path, 1000)
    store = GuardedStore(sqlite)
    await store.put([record("kept")])
    await sqlite._run(lambda db: db.execute("PRAGMA max_page_count = 1").fetchall())
    await store.put([record("x" * 100_000)])
    assert "full" in store.fault
    assert await store.get("a", "answer", "s:kept") == b"kept"
    await store.close()


WRITER = """
import asyncio, itertools, pathlib, sys, time
from cagserver.cache.stores.protocol import Record
from cagserver.cache.stores.sqlite import SqliteStore
async def write():
    store = SqliteStore(pathlib.Path(sys.argv[1]), 10**6)
    for n in itertools.count():
        await store.put([Record("a", "answer", f"s:{n}", b"v" * 3000, 1e10, time.time())])
        print(n, flush=True)
asyncio.run(write())
"""


async def test_sqlite_survives_kill_9(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as writer:
        confirmed = [int(line) for line in itertools.islice(writer.stdout, 300)]
        writer.kill()
    store = SqliteStore(tmp_path, 10**6)
    await store.upkeep()
    assert {await store.get("a", "answer", f"s:{n}") for n in confirmed} == {b"v" * 3000}
    await store.close()
    assert sqlite3.connect(tmp_path / FILE_NAME).execute("PRAGMA integrity_check").fetchone() == (
        "ok",
    )
