"""One suite for both stores."""

import asyncio
import random
import subprocess
import time

import pytest
from redis import Redis as RedisClient

from cagserver.cache.stores.guarded import GuardedStore
from cagserver.cache.stores.redis import RedisStore
from cagserver.cache.stores.sqlite import SqliteStore
from support.programs import needs
from support.records import record
from support.servers import Redis, free_port

MOST = 50


@pytest.fixture(params=["sqlite", "redis"])
async def store(request, tmp_path):
    if request.param == "redis":
        store = GuardedStore(RedisStore(request.getfixturevalue("redis").url, MOST, "key"))
    else:
        store = GuardedStore(SqliteStore(tmp_path, MOST))
    await store.upkeep()
    yield store
    assert store.errors == 0, store.fault
    await store.close()


async def keys(store, kind="answer", tenant="a", above=None):
    return [row.value.decode() for row in await store.ranked(tenant, kind, 1000, above)]


async def test_it_behaves_as_a_dictionary(store):
    rng, expected = random.Random(0), {}
    for _ in range(300):
        tenant, key = rng.choice(["a", "ab"]), f"k{rng.randrange(10)}"
        if (roll := rng.random()) < 0.5:
            await store.put([record(key, tenant)])
            expected[tenant, key] = key.encode()
        elif roll < 0.6:
            gone = expected.pop((tenant, key), None) is not None
            assert await store.erase(tenant, key, purge=False) == gone
        assert await store.get(tenant, "answer", f"s:{key}") == expected.get((tenant, key))


async def test_records_expire_and_their_tallies_with_them(store):
    await store.put([record("x", life=0.05), record("x", kind="asked", life=0.05, tally=7)])
    await store.put([record("y", kind="asked", tally=2), record("y", kind="asked", tally=3)])
    await asyncio.sleep(0.1)
    assert await store.get("a", "answer", "s:x") is None
    assert await keys(store) == []
    await store.put([record("x", kind="asked", tally=1)])
    assert [(r.value, r.rank) for r in await store.ranked("a", "asked", 5)] == [
        (b"y", 5),
        (b"x", 1),
    ]


async def test_the_least_recently_used_are_evicted_within_their_tenant(store):
    await store.put([record("other", "b")])
    for number in range(MOST + 20):
        await store.put([record(f"k{number}")])
        await store.touch("a", "answer", ["s:k0"])
    await store.upkeep()
    assert set(await keys(store)) == {"k0", *(f"k{n}" for n in range(21, MOST + 20))}
    assert await store.get("a", "answer", "s:k1") is None
    assert await keys(store, tenant="b") == ["other"]


async def test_a_reader_can_catch_up_from_a_rank(store):
    for key in "xyz":
        await store.put([record(key, kind="vector")])
    (first,) = await store.ranked("a", "vector", 1, above=0)
    assert await keys(store, "vector", above=first.rank) == ["y", "z"]


async def test_a_purge_bars_work_that_began_before_it(store):
    began = time.monotonic() - 1
    await store.put([record("x"), record("x", kind="shadow")])
    assert await store.erase("a", "", purge=True) == 1
    await asyncio.sleep(0.01)
    await store.put([record("old", began=began), record("new"), record("old", "b", began=began)])
    assert (await keys(store), await keys(store, "shadow")) == (["new"], [])
    assert await keys(store, tenant="b") == ["old"]


async def test_a_clock_that_steps_back_neither_lifts_nor_prolongs_a_purge(store, monkeypatch):
    began, earlier = time.monotonic() - 1, time.time() - 3600
    await store.erase("a", "", purge=True)
    monkeypatch.setattr(time, "time", lambda: earlier)
    await asyncio.sleep(0.01)
    await store.put([record("old", began=began), record("new")])
    assert await keys(store) == ["new"]


async def test_nor_does_the_clock_of_redis(redis):
    store, began = GuardedStore(RedisStore(redis.url, MOST, "key")), time.monotonic() - 1
    await store.erase("a", "", purge=True)
    with RedisClient.from_url(redis.url) as client:
        (mark,) = client.keys("*:purged")
        client.incrbyfloat(mark, 3600)
    await store.put([record("old", began=began)])
    await asyncio.sleep(0.01)
    await store.put([record("old", began=began), record("new")])
    assert await keys(store) == ["new"]
    await store.close()


async def test_redis_with_a_password_over_tls(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    request = [
        needs("openssl"),
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
    ]
    request += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(request, check=True, capture_output=True)
    tls = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key]
    server = Redis(tmp_path, "--requirepass", "s3cret", "--tls-auth-clients", "no", *tls)
    try:
        for password, expected in [("s3cret", b"x"), ("wrong1", None)]:
            url = f"rediss://:{password}@127.0.0.1:{port}/0?ssl_ca_certs={certificate}"
            store = GuardedStore(RedisStore(url, MOST, "key"))
            await store.upkeep()
            await store.put([record("x")])
            assert await store.get("a", "answer", "s:x") == expected
            assert (store.fault is None) == bool(expected)
            assert password not in (store.fault or "")
            await store.close()
    finally:
        server.stop()
