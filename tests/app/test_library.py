"""The list of files, their history and the problems, as the API and the commands give them."""

import shutil

import pytest

from cagserver.app.library import fate_of
from cagserver.cli.operate import _show_reload, _show_status
from cagserver.documents.corpus import FileReport
from cagserver.documents.ocr.scans import Scan, notes_on
from support.keys import entry, write_keys
from support.servers import eventually, write_files, write_tenants


def get(server, route, key):
    return server.http.get(f"/v1/{route}", headers={"Authorization": f"Bearer {key}"})


@pytest.mark.parametrize(
    ("outcomes", "fate"),
    [(["read"], "ocr"), (["read", "empty", "read"], "ocr"), (["read", "waiting"], "pending")]
    + [(["read", loss], "doubtful") for loss in ("partly", "illegible", "slow", "too many")],
)
def test_ocr_alone_is_no_loss(outcomes, fate):
    reason = "; ".join(notes_on(dict(enumerate(map(Scan, outcomes), 1))))
    assert fate_of(FileReport("scan.pdf", "loaded", reason)) == fate


def test_the_files_are_sent_only_when_they_have_changed(serve, kb):
    server = serve()
    known = server.http.get("/v1/library").json()["revision"]
    (kb / ".hidden.md").write_text("Withheld.")
    server.reload()
    assert server.http.get(f"/v1/library?known={known}").json()["documents"] is None
    (kb / "broken.md").write_bytes(bytes(range(256)))
    server.reload()
    files = server.http.get(f"/v1/library?known={known}").json()["documents"]
    assert [file["fate"] for file in files] == ["failed", "loaded", "loaded"]


def test_a_tenant_learns_of_trouble_but_of_no_path(serve, kb, tmp_path):
    write_keys(
        tmp_path, entry("key-e", role="editor"), entry("key-r"), entry("key-l", rate="9/day")
    )
    server = serve()
    shutil.rmtree(kb)
    server.admin("reload", {})
    replies = [get(server, "library", "key-r"), get(server, "changes", "key-e")]
    assert all("missing or empty" in r.text and str(tmp_path) not in r.text for r in replies)
    assert all(str(kb) in server.admin(r).text for r in ("library?tenant=default", "changes"))
    assert get(server, "changes", "key-r").status_code == 403
    polls = [get(server, "library", key).json()["poll_seconds"] for key in ("key-r", "key-l")]
    assert polls == [2, 30]


def test_a_reload_tells_what_the_watcher_did_before_it(serve, kb, capsys):
    (kb / "old.md").write_bytes(bytes(range(256)))
    server = serve(watch=True, settle_seconds=0.1)
    (kb / "travel.md").write_bytes(bytes(range(256)))
    eventually(lambda: len(server.admin("changes").json()) == 2)
    report = server.admin("reload", {}).json()
    latest, first = server.admin("changes").json()
    assert (latest["cause"], latest["removed"], first["cause"]) == ("watcher", [], "start")
    assert [file["path"] for file in latest["newly_failed"]] == ["travel.md"]
    _show_reload(report)
    lines = capsys.readouterr().out.splitlines()
    assert "unchanged" in lines[0] and "automatically" in lines[1] and "travel.md" in lines[2]


def test_a_tenant_that_is_down_comes_first_with_its_refusals(serve, kb, tmp_path, capsys):
    write_files(kb, {f"{number}.doc": "x" for number in range(15)})
    write_tenants(tmp_path, {"a": {}, "z": {"kb": "missing"}})
    server = serve()
    for key in ("key-z", "key-z", "key-z", "key-wrong"):
        server.ask("?", key=key)
    eventually(lambda: len(server.status()["refusals"]) == 2)
    status = server.status()
    refusals = [(each["tenant"], each["status"], each["count"]) for each in status["refusals"]]
    assert refusals == [(None, 401, 1), ("z", 503, 3)]
    assert (status["problems"][0]["severity"], status["problems"][0]["tenant"]) == ("error", "z")
    _show_status(status, server.url)
    lines = capsys.readouterr().out.splitlines()
    assert "1 tenant DOWN" in lines[0] and any(line.startswith("error: z: ") for line in lines)
    assert next(line for line in lines if line.startswith("z ")).split()[-1] == "3"
