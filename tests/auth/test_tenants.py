import logging
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import APIRouter

from cagserver.errors import CagError
from cagserver.keys import key_hash
from support.scripted import ScriptedEngine, quoting
from support.servers import eventually, write_files, write_tenants


def test_identical_tenants_share_neither_answers_nor_kv(serve, tmp_path):
    write_tenants(tmp_path, {"a": {}, "b": {}})
    server = serve()
    server.engine.delay = 0.05
    assert [server.cache("In turn?", key=key) for key in ("key-a", "key-b")] == ["miss", "miss"]
    with ThreadPoolExecutor() as pool:
        served = pool.map(lambda key: server.cache("At once?", key=key), ["key-a", "key-b"])
    assert list(served) == ["miss", "miss"]
    assert len({call.prefix.owner for call in server.engine.calls}) == 2


def test_the_key_alone_selects_the_documents(serve, tmp_path):
    write_files(tmp_path, {"x/x.md": "Code X1.", "y/y.md": "Code Y2.", "all/z.md": "Code Z3."})
    write_tenants(
        tmp_path, {"a": {"kb": ["x", "all"], "instructions": "Code A0."}, "b": {"kb": "y"}}
    )
    server = serve()
    server.engine.script = quoting(r"Code (\w\d)")
    assert server.text("?", key="key-a", model="b", headers={"X-Tenant": "b"}) == "A0 Z3 X1"
    assert server.text("?", key="key-b") == "Y2"
    as_b = {"Authorization": "Bearer key-b"}
    assert "x.md" not in server.http.get("/v1/documents", headers=as_b).text
    assert server.http.get("/v1/documents/x/x.md", headers=as_b).status_code == 404
    assert "X1" not in server.http.post("/v1/search", json={"query": "X1"}, headers=as_b).text


def test_a_key_learns_no_name_that_was_kept_out(serve, kb, tmp_path):
    secrets = ["drafts/zebra rise.md", "hr/zebra.md", ".zebra.md", "~$zebra.docx", "zebra.txt"]
    write_files(kb, dict.fromkeys(secrets, "x") | {"empty.md": "", "broken.pdf": "%PDF-1.4"})
    (kb / "zebra.md").symlink_to(tmp_path / "outside.md")
    server = serve(api_key="key", exclude=["*rise*", "hr/"], include=["*.md", "*.pdf"])
    listed = server.http.get("/v1/documents", headers={"Authorization": "Bearer key"}).json()
    paths = [file["path"] for file in listed["documents"]]
    assert paths == ["broken.pdf", "empty.md", "leave.md", "travel.md"]


def test_a_key_learns_no_path_of_the_servers(serve, tmp_path, monkeypatch):
    async def warm(*args, **options):
        raise CagError(f"Cannot write to {tmp_path}.")

    monkeypatch.setattr(ScriptedEngine, "warm", warm)
    monkeypatch.setattr("support.servers.TINY_MODEL", str(tmp_path / "chat"))
    write_tenants(tmp_path, {"a": {}, "b": {"kb": "missing"}})
    server, as_a = serve(), {"Authorization": "Bearer key-a"}
    replies = [server.http.get(f"/v1/{route}", headers=as_a) for route in ("documents", "models")]
    replies += [server.ask("?", key=key) for key in ("key-a", "key-b")]
    replies.append(server.ask("?", key="key-a", cag={"mode": "full"}))
    with server.service.progress.step(f"Reading {tmp_path}"), monkeypatch.context() as starting:
        starting.setattr(server.service, "parts", None)
        replies.append(server.ask("?", key="key-a"))
    assert [reply.status_code for reply in replies] == [200, 200, 200, 503, 503, 503]
    assert [reply.text for reply in replies if str(tmp_path) in reply.text] == []
    assert sum(str(tmp_path) in warning for warning in server.status()["warnings"]) == 2


def test_each_key_opens_only_its_own_routes(serve, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    write_tenants(tmp_path, {"a": {}})
    server = serve(metrics_key="key-m")
    keys = {"none": "", "wrong": "key-x", "hash": key_hash("key-a"), "tenant": "key-a"}
    keys |= {"metrics": "key-m", "admin": server.admin_key}
    openers = {"/v1": {"tenant"}, "/admin": {"admin"}, "/metrics": {"metrics", "admin"}}
    openers |= {"/healthz": set(keys), "/readyz": set(keys)}
    for path, operations in server.http.get("/openapi.json").json()["paths"].items():
        for method in operations:
            opened = {
                who
                for who, key in keys.items()
                if server.http.request(
                    method, path, headers={"Authorization": f"Bearer {key}".strip()}
                ).status_code
                != 401
            }
            assert opened == openers["/" + path.split("/")[1]], path
    logged = str([vars(record) for record in caplog.records])
    assert not [key for key in keys.values() if key and key in logged]


@pytest.mark.parametrize("path", ["/leak", "/static", "/healthz/x", "/v1x/documents", "/adminx"])
def test_a_route_that_nobody_declared_is_closed(serve, monkeypatch, path):
    router = APIRouter()
    router.get(path)(lambda: "A secret.")
    monkeypatch.setattr("cagserver.api.page.router", router)
    server = serve(api_key="key")
    replies = [
        server.http.get(path, headers={"Authorization": f"Bearer {key}".strip()})
        for key in ("", "key", server.admin_key)
    ]
    assert [reply.status_code for reply in replies] == [401, 404, 401]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/search", "/admin/reload"])
def test_authentication_comes_before_the_body(serve, path):
    server = serve(api_key="key")
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as connection:
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n".encode()
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 401")


def test_one_tenant_cannot_starve_another(serve, tmp_path):
    write_tenants(tmp_path, {"a": {"max_concurrent": 2, "max_queue": 1}, "b": {}})
    server, go_on = serve(), threading.Event()
    server.cache("Known?", key="key-a")
    server.engine.script = lambda call: [go_on, "Late."] if "Slow" in call.own_text else ["Now."]
    with ThreadPoolExecutor() as pool:
        slow = [pool.submit(server.text, f"Slow {n}", key="key-a") for n in range(3)]
        eventually(lambda: server.status()["tenants"][0]["waiting"] == 1)
        refused = server.ask("Slow 4", key="key-a", stream=True)
        assert (refused.status_code, "retry-after" in refused.headers) == (429, True)
        assert (server.text("Quick?", key="key-b"), server.engine.running) == ("Now.", 2)
        assert server.cache("Known?", key="key-a") == "exact"
        go_on.set()
    assert [each.result() for each in slow] == ["Late."] * 3


def test_keys_and_tenants_change_on_reload(serve, tmp_path):
    write_tenants(tmp_path, {"a": {}, "b": {}})
    server = serve()
    for key in ("key-a", "key-b"):
        server.cache("Kept?", key=key)
    write_tenants(tmp_path, {"a": {"keys": [key_hash("new")]}, "c": {}})
    server.reload()
    assert [server.ask("?", key=key).status_code for key in ("key-a", "key-b")] == [401, 401]
    assert [server.cache("Kept?", key=key) for key in ("new", "key-c")] == ["exact", "miss"]
    assert sorted(path.name for path in (server.state / "tenants").iterdir()) == ["a", "c"]
    assert (len(server.engine.resident), server.engine.expected_owners) == (2, 2)


def test_new_keys_never_open_the_folder_that_a_tenant_had_before(serve, tmp_path):
    write_tenants(tmp_path, {"a": {}})
    server = serve(watch=True, settle_seconds=0.1)
    write_tenants(tmp_path, {"a": {"kb": "not-there-yet", "keys": [key_hash("new")]}})
    eventually(lambda: server.ask("?", key="new").status_code != 401)
    assert server.ask("?", key="new").status_code == 503


@pytest.mark.parametrize("text", ["", "[tenants.a", '[tenants.a]\nkb = "kb"\nkes = []'])
def test_a_lost_or_broken_config_changes_nothing(serve, tmp_path, text):
    write_tenants(tmp_path, {"a": {}})
    server = serve()
    (tmp_path / "cag.toml").write_text(text)
    assert server.admin("reload", {}).status_code == 409
    assert [server.ask("?", key=key).status_code for key in ("key-a", None)] == [200, 401]
    assert "last good settings" in server.status()["warnings"][0]


def test_a_state_folder_that_served_tenants_refuses_to_start_with_none(serve, tmp_path):
    write_tenants(tmp_path, {"a": {}})
    serve().stop()
    (tmp_path / "cag.toml").unlink()
    with pytest.raises(CagError, match="has served tenants"):
        serve()


def test_two_tenants_cannot_have_one_key(serve, tmp_path):
    write_tenants(tmp_path, {"a": {}, "b": {"keys": [key_hash("key-a")]}})
    with pytest.raises(CagError, match="b has the same key as tenant a"):
        serve()


def test_a_missing_folder_fails_only_its_tenant(serve, tmp_path):
    write_tenants(tmp_path, {"a": {}, "b": {"kb": "missing"}})
    server = serve()
    assert [server.ask("?", key=key).status_code for key in ("key-a", "key-b")] == [200, 503]
    assert "missing" in server.status()["warnings"][0]


def test_the_state_is_private_and_never_a_document(serve, kb):
    server = serve(state_dir=kb / "state")
    server.cache("Anything?")
    assert server.reload()["added"] == []
    server.stop()  # after which no journal comes or goes
    files = [server.state, *(path for path in server.state.rglob("*") if path.is_file())]
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in files} == {0}


def test_one_tenant_cannot_take_every_connection(serve, tmp_path):
    write_tenants(tmp_path, {"a": {}, "b": {}})
    server, go_on = serve(max_connections=4), threading.Event()
    server.engine.script = lambda call: [go_on, "Late."] if "Slow" in call.own_text else ["Now."]
    with ThreadPoolExecutor() as pool:
        for _ in range(2):
            pool.submit(server.text, "Slow", key="key-a")
        eventually(lambda: server.service.activity.in_progress["a"] == 2)
        assert [server.ask("Quick", key=key).status_code for key in ("key-a", "key-b")] == [
            429,
            200,
        ]
        go_on.set()


def test_a_list_of_questions_is_no_tenants_document(serve, tmp_path, kb):
    (kb / "warm.txt").write_text("A private question?")
    write_tenants(tmp_path, {"a": {"warm_file": "kb/warm.txt"}, "b": {}})
    server = serve()
    server.ask("Hi", key="key-b")
    assert "private" not in next(c for c in server.engine.calls if "Hi" in c.own_text).prompt
