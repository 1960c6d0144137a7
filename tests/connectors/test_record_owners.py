"""What becomes of uploads and recorded questions when a tenant's settings change."""

import asyncio
import shutil
import time

import pytest

from cagserver.records import removals
from connectors.sources import Reply, on_disk
from connectors.test_uploads import ZOO, call, configure, paths
from support.keys import entry, write_keys
from support.questions import answer, asked, everything, gaps, log, rate


def fill(server):
    assert (reply := call(server, "PUT", "zoo.md", ZOO)).is_success, reply.text
    answer(server, "Any giraffe?", says="One okapi.", key="key-a")
    assert "okapi" in everything(server)
    return server


def warnings(server):
    return " ".join(server.status()["warnings"])


def save_without_reload(server, *names, **more):
    """As the watcher of cag.toml would have it."""

    async def apply():
        server.service.apply_settings()
        await server.service.running().loaders.departures()
        await server.service.running().owners.upkeep()

    configure(server.folder, *names, **more)
    server.run(apply())


@pytest.fixture
def server(serve, tmp_path):
    configure(tmp_path, "b", "a")
    return fill(serve())


def test_rotating_a_key_and_a_token_together_loses_nothing(serve, site, tmp_path):
    site.pages["/a.txt"] = Reply("Words.", headers={"Content-Type": "text/plain"})
    url = site.url.replace("//", "//{}@") + "/a.txt"
    configure(tmp_path, "a", kb=url.format("old-token"))
    server = fill(serve())
    site.override = lambda request: 503
    configure(tmp_path, "a", kb=url.format("new-token"), keys="-new")
    server.admin("reload", {})
    assert paths(server, "key-a-new") == ["a.txt", "uploads/zoo.md"]
    assert asked(server) == ["Any giraffe?"] and "okapi" in everything(server)


@pytest.mark.parametrize("while_stopped", [True, False])
def test_with_new_keys_and_folders_they_stay_and_status_says_so(server, serve, kb, while_stopped):
    if while_stopped:
        server.stop()
    shutil.copytree(kb, kb.with_name("moved"))
    configure(server.folder, "b", "a", kb="moved", keys="-new")
    if not while_stopped:
        server.reload()
        assert "uploads/zoo.md" in paths(server, "key-a-new")
        assert "Tenant a has other keys" in warnings(server)
        server.stop()
    server = serve()
    assert "uploads/zoo.md" in paths(server, "key-a-new") and asked(server) == ["Any giraffe?"]
    assert "Tenant a has other keys" in warnings(server) and "Tenant b" not in warnings(server)
    server.reload(tenant="a", adopt_records=True)
    server.reload()
    assert not warnings(server)


def test_the_first_keys_of_an_open_server_bring_no_warning(serve, tmp_path, kb):
    server = serve()
    answer(server, "Any giraffe?")
    assert asked(server)
    server.stop()
    write_keys(tmp_path, entry("k"))
    assert not warnings(serve(kb=shutil.copytree(kb, kb.with_name("moved"))))


def test_a_half_saved_file_shuts_a_tenant_out_and_erases_no_record(server):
    save_without_reload(server, "b")
    assert server.ask("?", key="key-a").status_code == 401
    assert "Tenant a is gone" in warnings(server)
    (server.folder / "cag.toml").write_text("[tenants.b")
    assert server.admin("reload", {}).status_code == 409
    save_without_reload(server, "b", "a")
    server.reload()
    assert "uploads/zoo.md" in paths(server) and asked(server) == ["Any giraffe?"]
    assert not warnings(server)


def test_upkeep_waits_for_one_that_is_under_way(server):
    async def twice():
        server.service.apply_settings()
        owners = server.service.running().owners
        first = asyncio.create_task(owners.upkeep())
        await asyncio.sleep(0)
        await owners.upkeep()
        said = owners.warnings
        await first
        return said

    configure(server.folder, "b")
    assert "Tenant a is gone" in " ".join(server.run(twice()))


@pytest.mark.parametrize("while_stopped", [True, False])
def test_a_file_that_was_cut_short_loses_nothing(server, serve, while_stopped):
    whole = (config := server.folder / "cag.toml").read_text()
    for text in (whole[: whole.rindex("keys")], whole[: whole.index("[tenants.a]")], whole):
        if while_stopped:
            server.stop()
        config.write_text(text)
        server = serve() if while_stopped else server
        server.admin("reload", {})
        assert ("Tenant a is gone" in warnings(server)) == ("tenants.a" not in text)
    assert "uploads/zoo.md" in paths(server) and not warnings(server)
    assert [entry["answer"] for entry in log(server)] == ["One okapi."]


@pytest.mark.parametrize("how", ["purge", "grace", "grace, while stopped"])
def test_removing_a_tenant_erases_them(server, serve, monkeypatch, how):
    call(server, "PUT", "b.md", b"Stays.", "editor-b").raise_for_status()
    if "grace" in how:
        monkeypatch.setattr(removals, "GRACE_SECONDS", 0)
    if "stopped" in how:
        server.stop()
    configure(server.folder, "b")
    server = serve() if "stopped" in how else server
    server.reload()
    if how == "purge":
        assert server.admin("purge", {}).is_success and "zebra" in everything(server)
        assert server.admin("purge", {"tenant": "a"}).is_success
    assert not on_disk(server, b"zebra") and "giraffe" not in everything(server)
    configure(server.folder, "b", "a", keys="-new")
    server.reload()
    assert paths(server, "key-a-new") == ["leave.md", "travel.md"]
    assert "uploads/b.md" in paths(server, "key-b-new") and "Tenant a" not in warnings(server)


@pytest.mark.parametrize("ending", ["adopt", "purge", "grace"])
def test_a_new_tenant_sees_nothing_of_an_old_one_with_its_name(
    serve, tmp_path, postgres, monkeypatch, ending
):
    configure(tmp_path, "b", "a")
    url = postgres.new_database() if ending == "adopt" else None
    server = fill(serve(database_url=url))
    rate(server, old := answer(server, "Any lion?", key="key-a"), key="key-a")
    save_without_reload(server, "b")
    save_without_reload(server, "b", "a", keys="-new")
    if url:  # it holds for a server that never saw the old one
        server.stop()
        server = serve(database_url=url, state_dir=tmp_path / "fresh")
    server.reload()
    assert call(server, "PUT", "new.md", b"New.", "editor-a-new").is_success
    rate(server, answer(server, "Any lion?", key="key-a-new"), key="key-a-new")
    assert paths(server, "key-a-new") == ["leave.md", "travel.md", "uploads/new.md"]
    assert (asked(server), asked(server, "search=giraffe")) == (["Any lion?"], [])
    assert rate(server, old, key="key-a-new").status_code == 404
    assert call(server, "DELETE", "zoo.md", key="editor-a-new").status_code == 404
    assert "Tenant a was removed, and is back" in warnings(server)

    if ending == "grace":
        assert gaps(server) == [("Any lion?", 1)]
        later = removals.GRACE_SECONDS + time.time()
        monkeypatch.setattr("time.time", lambda: later)
    elif ending == "purge":
        server.admin("purge", {"tenant": "a"})
    server.reload(tenant="a", force=True, adopt_records=ending == "adopt")
    assert "uploads/new.md" in paths(server, "key-a-new") and "Tenant a" not in warnings(server)
    assert ("uploads/zoo.md" in paths(server, "key-a-new")) == (ending == "adopt")
    assert ("zebra" in everything(server)) == (ending == "adopt")
    assert len(asked(server)) == {"adopt": 3, "purge": 0, "grace": 1}[ending]


@pytest.mark.parametrize("is_reused", [True, False])
def test_records_that_a_fresh_state_folder_does_not_know_are_named(
    serve, tmp_path, kb, postgres, is_reused
):
    configure(tmp_path, "b", "a")
    url = postgres.new_database()
    fill(serve(database_url=url)).stop()
    configure(tmp_path, "b")
    server = serve(database_url=url, state_dir=tmp_path / "fresh")
    assert "cag cache purge --tenant a" in warnings(server)
    if is_reused:
        configure(tmp_path, "b", "a", keys="-new")
        server.reload()
        assert "Tenant a has other keys" in warnings(server)
    else:
        assert server.cag("cache", "purge", "--tenant", "a").returncode == 0
        assert not warnings(server) and "zebra" not in everything(server)
