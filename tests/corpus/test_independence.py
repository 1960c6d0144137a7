"""Each tenant has a loader of its own, and they share only the KV plan."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cagserver.documents import folders
from cagserver.keys import key_hash
from cagserver.models.embedding import DEFAULT_EMBEDDER
from support.scripted import ScriptedEngine, quoting
from support.servers import eventually, write_files, write_tenants

LONG = "".join(f"Rule {number} is about parking space {number}.\n\n" for number in range(300))
TENANTS = {"a": {"kb": "a"}, "b": {"kb": "b"}}


@pytest.fixture
def start(serve, tmp_path):
    def start(files, tenants=TENANTS, **settings):
        write_files(tmp_path, files)
        write_tenants(tmp_path, tenants)
        engine = ScriptedEngine(capacity=8000)
        engine.script = quoting(r"Code (\w\d)")
        return serve(engine=engine, **settings)

    return start


@pytest.fixture
def stall_a(monkeypatch):
    """Once called, reading `a` waits for the event that is returned."""
    began, go_on, read = threading.Event(), threading.Event(), folders.read

    def stalled(selection, *more):
        if selection.folders[0].name == "a":
            began.set()
            go_on.wait(60)
        return read(selection, *more)

    def stall():
        monkeypatch.setattr(folders, "read", stalled)
        return began, go_on

    yield stall
    go_on.set()


def modes(server):
    return [tenant["mode"] for tenant in server.status()["tenants"]]


@pytest.mark.parametrize("watch", [True, False])
def test_one_tenants_load_holds_up_no_others_deletion_or_revocation(
    start, tmp_path, stall_a, watch
):
    files = {"a/a.md": "Code A1.", "b/b.md": "Code B1.", "b/gone.md": "Code B2."}
    server = start(files, watch=watch, settle_seconds=0.1)
    began, go_on = stall_a()
    (tmp_path / "a/more.md").write_text("Code A2.")
    with ThreadPoolExecutor() as pool:
        if not watch:
            pool.submit(server.reload, tenant="a")
        assert began.wait(20)
        (tmp_path / "b/gone.md").unlink()
        write_tenants(tmp_path, TENANTS | {"b": {"kb": "b", "keys": [key_hash("new")]}})
        if not watch:
            server.reload(tenant="b")
        eventually(lambda: server.ask("?", key="key-b").status_code == 401)
        eventually(lambda: server.text("?", key="new") == "B1")
        assert server.text("?", key="key-a") == "A1"
        go_on.set()
    eventually(lambda: server.text("?", key="key-a") == "A1 A2")


def test_a_tenant_gives_way_even_while_it_is_loading(start, tmp_path, stall_a):
    server = start({"a/a.md": LONG + "More.", "b/b.md": "Short."})
    began, go_on = stall_a()
    with ThreadPoolExecutor() as pool:
        pool.submit(server.reload, tenant="a")
        assert began.wait(20)
        (tmp_path / "b/b.md").write_text(LONG)
        server.reload(tenant="b")
        assert modes(server) == ["retrieval", "full"]
        go_on.set()
    assert (modes(server), len(server.engine.resident)) == (["retrieval", "full"], 1)


def test_a_corpus_that_loses_its_place_while_it_is_warmed_is_not_kept(start, tmp_path):
    server = start({"a/a.md": "Short.", "b/b.md": "Short too."})
    server.engine.may_warm.clear()
    server.engine.capacity = 10_000
    write_files(tmp_path, {"a/a.md": LONG + "More.", "b/b.md": LONG})
    with ThreadPoolExecutor() as pool:
        for count, tenant in enumerate("ab", 3):
            pool.submit(server.reload, tenant=tenant)
            eventually(lambda count=count: len(server.engine.warmed) == count)
        server.engine.may_warm.set()
    assert (modes(server), len(server.engine.resident)) == (["retrieval", "full"], 1)


def test_no_corpus_is_prefilled_at_a_start_only_to_give_way(start):
    server = start({"a/a.md": LONG + "More.", "b/b.md": LONG})
    assert (modes(server), len(server.engine.warmed)) == (["retrieval", "full"], 1)


def test_a_refused_corpus_is_loaded_once_another_makes_room(start, tmp_path):
    both = {name: table | {"mode": "full"} for name, table in TENANTS.items()}
    server = start({"a/a.md": LONG, "b/b.md": "Code B1."}, both)
    (tmp_path / "b/b.md").write_text(LONG + "Code B2.")
    assert server.admin("reload", {"tenant": "b"}).status_code == 409
    (tmp_path / "a/a.md").write_text("Short.")
    server.reload(tenant="a")
    server.mend()
    assert (server.text("?", key="key-b"), server.status()["warnings"]) == ("B2", [])


def test_a_tenant_that_is_removed_while_it_loads_leaves_nothing(start, tmp_path, stall_a):
    server = start({"a/a.html": "<p>Code A1.</p>", "b/b.md": "Code B1."})
    began, go_on = stall_a()
    (tmp_path / "a/a.html").write_text("<p>Code A2.</p>")
    with ThreadPoolExecutor() as pool:
        pool.submit(server.reload, tenant="a")
        assert began.wait(20)
        write_tenants(tmp_path, {"b": TENANTS["b"]})
        server.reload(tenant="b")
        assert (server.ask("?", key="key-a").status_code, len(server.engine.resident)) == (401, 1)
        go_on.set()
    eventually(lambda: not (server.state / "tenants/a").exists())
    assert len(server.engine.resident) == 1


def test_a_removal_does_not_wait_for_other_tenants_vectors(start, tmp_path, monkeypatch):
    may_embed = threading.Event()
    monkeypatch.setattr(
        "cagserver.tasks.traffic.Traffic.wait_for_lull", lambda _: not may_embed.wait(60)
    )
    files = {"a/a.md": "A.", "b/b.md": "B.", "c/c.md": "The longest, and so the last."}
    server = start(files, TENANTS | {"c": {"kb": "c"}}, embedder=DEFAULT_EMBEDDER)
    write_tenants(tmp_path, TENANTS)
    with ThreadPoolExecutor() as pool:
        pool.submit(server.reload)
        try:
            eventually(lambda: not (server.state / "tenants/c").exists())
        finally:
            may_embed.set()
