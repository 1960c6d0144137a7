"""What is deleted leaves every place, through outages and restarts."""

import os
import shutil
import signal

import pytest
import redis as redis_client

from cagserver.corpus import reading
from cagserver.errors import CagError
from support.keys import bearer, entry, write_keys
from support.scripted import ScriptedEngine, quoting
from support.servers import eventually, write_files, write_tenants

ZOO = {"zoo.html": "<p>The zebra ticket costs $99.</p>"}


def on_disk(server, word=b"zebra"):
    return [path.name for path, content in server.stored().items() if word in content]


def in_redis(redis, word=b"zebra"):
    with redis_client.Redis.from_url(redis.url) as client:
        client.config_set("rdbcompression", "no")
        return [key for key in client.scan_iter() if word in (client.dump(key) or b"")]


def ask_about_the_zoo(server, **more):
    server.engine.script = quoting("zebra ticket")
    assert [server.cache("Any zebra?", **more) for _ in range(2)] == ["miss", "exact"]


def erasing_fails(server):
    return any("not yet erased" in warning for warning in server.status()["warnings"])


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_a_tenant_removed_while_the_server_is_stopped_is_erased(serve, tmp_path, redis, store):
    write_files(tmp_path / "zoo", ZOO)
    write_tenants(tmp_path, {"a": {"kb": "zoo"}, "b": {}})
    settings = {"redis_url": redis.url} if store == "redis" else {}
    server = serve(**settings)
    ask_about_the_zoo(server, key="key-a")
    owner = server.engine.calls[0].prefix.owner
    server.cache("Kept?", key="key-b")
    server.stop()
    assert bool(in_redis(redis)) == (store == "redis")
    write_tenants(tmp_path, {"b": {}})
    server = serve(**settings)
    caches = [name for name in on_disk(server) if not name.startswith("records.")]
    assert (caches, in_redis(redis), set(server.engine.erased)) == ([], [], {owner})
    assert server.cache("Kept?", key="key-b") == "exact"
    server.admin("purge", {"tenant": "a"})  # its records would wait seven days
    assert on_disk(server) == []


@pytest.mark.parametrize("restarts", [True, False])
def test_a_document_deleted_while_redis_is_paused_is_erased_later(serve, kb, redis, restarts):
    write_files(kb, ZOO)
    server = serve(redis_url=redis.url)
    ask_about_the_zoo(server)
    assert in_redis(redis, b"$99")
    redis.process.send_signal(signal.SIGSTOP)
    eventually(lambda: server.status()["store"]["fault"])
    (kb / "zoo.html").unlink()
    assert server.reload()["removed"] == ["zoo.html"]
    assert erasing_fails(server)
    if restarts:
        server.stop()
    redis.process.send_signal(signal.SIGCONT)
    if restarts:
        assert in_redis(redis, b"$99")
        server = serve(redis_url=redis.url)
    eventually(lambda: not in_redis(redis, b"$99") and not server.status()["warnings"])


@pytest.mark.parametrize("while_stopped", [True, False])
def test_a_removed_folder_leaves_no_text(serve, tmp_path, monkeypatch, while_stopped):
    write_files(tmp_path / "zoo", ZOO)
    write_tenants(tmp_path, {"a": {"kb": "zoo"}, "b": {}})
    server = serve()
    ask_about_the_zoo(server, key="key-a")
    assert len(on_disk(server, b"$99")) >= 2
    shutil.rmtree(tmp_path / "zoo")
    if while_stopped:
        server.stop()
        server = serve()
        monkeypatch.setattr(reading, "GRACE_SECONDS", 0)
        server.mend()
    else:
        assert server.admin("reload", {}).status_code == 409
    assert on_disk(server, b"$99") == []
    assert len(set(server.engine.erased)) == 1


@pytest.mark.parametrize("has_mount_point", [True, False])
def test_a_mount_that_is_late_at_a_start_keeps_its_caches(serve, tmp_path, has_mount_point):
    zoo = write_files(tmp_path / "zoo", ZOO)
    write_tenants(tmp_path, {"a": {"kb": "zoo"}, "b": {}})
    server = serve()
    ask_about_the_zoo(server, key="key-a")
    server.stop()
    stored = on_disk(server, b"$99")
    away = zoo.rename(tmp_path / "away")
    if has_mount_point:
        zoo.mkdir()
    server = serve()
    server.mend()
    assert server.ask("Any zebra?", key="key-a").status_code == 503
    assert (set(on_disk(server, b"$99")) >= set(stored), server.engine.erased) == (True, [])
    away.rename(zoo)
    server.reload(tenant="a")
    assert server.cache("Any zebra?", key="key-a") == "exact"


@pytest.mark.parametrize("returns", [True, False])
def test_uploads_do_not_hide_a_late_mount(serve, tmp_path, kb, monkeypatch, returns):
    write_keys(tmp_path, entry("key-e", role="editor"))
    write_files(kb, ZOO)
    server = serve()
    server.http.put("/v1/documents/uploads/a.md", content="Hello.", headers=bearer("key-e"))
    ask_about_the_zoo(server, key="key-e")
    server.stop()
    away = kb.rename(tmp_path / "away")
    kb.mkdir()
    server = serve()
    server.engine.script = lambda call: ["A stopgap."]
    assert server.cache("Anything?", key="key-e") == "miss"
    assert len(on_disk(server, b"$99")) >= 2
    if returns:
        away.rename(kb)
        server.reload()
        assert server.cache("Any zebra?", key="key-e") == "exact"
        store = server.service.running().caches.store
        assert len(server.run(store.ranked("default", "answer", 9))) == 1
    else:
        monkeypatch.setattr(reading, "GRACE_SECONDS", 0)
        server.mend()
        assert on_disk(server, b"$99") == []


def test_a_mount_point_that_turns_empty_keeps_its_conversions(serve, kb):
    write_files(kb, ZOO)
    server = serve(watch=True, settle_seconds=0.1)
    stored = on_disk(server)
    kb.rename(kb.with_name("away"))
    kb.mkdir()
    eventually(lambda: server.status()["warnings"])
    assert on_disk(server) == stored != []


def test_a_deletion_during_a_failed_reload_leaves_no_text(serve, kb):
    write_files(kb, ZOO)
    server = serve(max_files=3)
    write_files(kb, {f"{number}.md": "More." for number in range(3)})
    (kb / "zoo.html").unlink()
    assert server.admin("reload", {}).json()["tenants"][0]["removed"] == ["zoo.html"]
    assert on_disk(server) == []


def test_a_conversion_that_cannot_be_deleted_is_erased_once_it_can(serve, kb, monkeypatch):
    def read_only(*args, **options):
        raise PermissionError(13, "Permission denied")

    write_files(kb, ZOO)
    server = serve()
    (kb / "zoo.html").unlink()
    with monkeypatch.context() as broken:
        broken.setattr(os, "unlink", read_only)
        assert server.reload()["removed"] == ["zoo.html"]
        assert on_disk(server) and erasing_fails(server)
    eventually(lambda: not on_disk(server) and not server.status()["warnings"])


def test_a_purge_that_fails_says_so_and_is_finished_after_a_restart(serve, monkeypatch):
    async def read_only(self, owner):
        raise CagError("The disk is read-only.")

    server = serve()
    ask_about_the_zoo(server)
    with monkeypatch.context() as broken:
        broken.setattr(ScriptedEngine, "erase", read_only)
        refused = server.admin("purge", {"question": "Any zebra?"})
        assert (refused.status_code, "read-only" in refused.text) == (503, True)
        assert erasing_fails(server)
        server.stop()
    assert on_disk(server) == []
    server = serve()
    eventually(lambda: server.engine.erased and not server.status()["warnings"])
    server.stop()
    server = serve()
    server.run(server.service.running().eraser.retry())
    assert server.engine.erased == []


def test_erasing_goes_on_while_the_records_are_down(serve, kb):
    write_files(kb, ZOO)
    server = serve()
    server.stop()
    (server.state / "records.sqlite").write_bytes(b"damaged" * 1000)
    server = serve()
    ask_about_the_zoo(server)
    assert "records" in eventually(lambda: server.status()["warnings"])[0]
    assert "records.sqlite" in server.admin("purge", {}).json()["error"]["message"]
    assert server.cache("Any zebra?") == "miss"
    assert (server.state / "records.sqlite").read_bytes() == b"damaged" * 1000


def test_a_start_that_is_refused_erases_nothing(serve, kb):
    server = serve()
    ask_about_the_zoo(server)
    server.stop()
    with pytest.raises(CagError, match="too large for full mode"):
        serve(engine=ScriptedEngine(capacity=100), mode="full")
    assert serve().cache("Any zebra?") == "exact"


def test_a_folder_that_was_read_and_never_served_leaves_no_text(serve, tmp_path):
    write_files(tmp_path / "zoo", ZOO | {"long.md": "word " * 9000})
    write_tenants(tmp_path, {"a": {"kb": "zoo", "mode": "full"}, "b": {}})
    server = serve()
    assert on_disk(server)
    shutil.rmtree(tmp_path / "zoo")
    server.admin("reload", {})
    assert on_disk(server) == []


def test_an_erasure_that_never_succeeds_holds_up_no_other(serve, tmp_path, monkeypatch):
    write_tenants(tmp_path, {"a": {}, "b": {}})
    server, failing = serve(), set()
    failing |= {each.kv_owner for each in server.service.tenants}

    async def erase(owner):
        if owner in failing:
            raise CagError("The disk is read-only.")
        server.engine.erased.append(owner)

    monkeypatch.setattr(server.engine, "erase", erase)
    assert server.admin("purge", {}).status_code == 503
    failing.remove(second := server.service.tenants.get("b").kv_owner)
    eventually(lambda: server.engine.erased == [second])
