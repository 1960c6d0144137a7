import io
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from PIL import Image, ImageDraw

from cagserver.app import uploads
from cagserver.documents.ocr.jobs import OcrQueue
from cagserver.keys import key_hash
from connectors.sources import on_disk
from support.scripted import ScriptedEngine, quoting
from support.servers import eventually, write_files

ZOO = b"The zebra ticket costs $99."


def configure(folder, *names, kb="kb", keys="", more=""):
    def table(name):
        editor = f'{{hash = "{key_hash(f"editor-{name}{keys}")}", role = "editor"}}'
        reader = key_hash(f"key-{name}{keys}")
        return f'[tenants.{name}]\nkb = "{kb}"\nkeys = ["{reader}", {editor}]\n{more}\n'

    (folder / "cag.toml").write_text("".join(map(table, names)))


def call(server, method, name, content=None, key="editor-a", **more):
    path, headers = f"/v1/documents/uploads/{name}", {"Authorization": f"Bearer {key}"}
    return server.http.request(method, path, content=content, headers=headers, **more)


def price(server, key="key-a"):
    server.engine.script = quoting(r"ticket costs \$\d+")
    return server.text("What does the ticket cost?", key=key)


def paths(server, key="key-a"):
    listed = server.http.get("/v1/documents", headers={"Authorization": f"Bearer {key}"})
    return [each["path"] for each in listed.json().get("documents", ())]


@pytest.fixture
def server(serve, tmp_path):
    configure(tmp_path, "a", "b", more='exclude = ["draft*"]')
    return serve(max_upload_bytes=1000, max_source_bytes=1500)


def test_an_upload_is_live_at_the_reply_for_its_tenant_alone(server, serve):
    assert price(server) == "None."
    reply = call(server, "PUT", "zoo.md", ZOO).json()
    assert (reply["path"], reply["status"], reply["replaced"]) == (
        "uploads/zoo.md",
        "loaded",
        False,
    )
    assert reply["tokens"] > 0 and reply["corpus"] == server.status()["tenants"][0]["corpus"]
    assert (price(server), price(server, "key-b")) == ("ticket costs $99", "None.")
    assert paths(server) == ["leave.md", "travel.md", "uploads/zoo.md"]
    assert call(server, "GET", "zoo.md", key="key-a").json()["text"] == ZOO.decode()
    assert call(server, "DELETE", "zoo.md", key="editor-b").status_code == 404
    assert call(server, "PUT", "zoo.md", ZOO.replace(b"99", b"12")).json()["replaced"]
    assert price(server) == "ticket costs $12"
    eventually(lambda: not on_disk(server, b"$99"))
    server.stop()
    server = serve()
    assert price(server) == "ticket costs $12"
    assert call(server, "DELETE", "zoo.md").json()["deleted"]
    assert price(server) == "None." and not on_disk(server, b"$12")
    assert server.status()["warnings"] == []


def test_what_is_refused_changes_nothing(server):
    call(server, "PUT", "zoo.md", ZOO + b" " * 900)
    before = server.status()["tenants"][0]["corpus"]
    names = ["..%2Fa.md", "%2e%2e", "a/b.md", "%2Ftmp%2Fa.md", "a%5Cb.md", "a%00.md", "a%1Bb.md"]
    names += ["a%FF.md", ".hidden.md", "", "%20a.md", "é" * 100 + ".md"]
    attempts = [(400, name, b"Text") for name in names]
    attempts += [(422, name, b"Text") for name in ("a.doc", "a.exe", "draft.md", "a.md~", "a.pdf")]
    attempts += [(422, "zoo.md", b""), (422, "zoo.md", b"\xff\xfe\x00\xd8\x00\x00\x81")]
    attempts += [(413, "zoo.md", b"x" * 1001), (413, "other.md", b"x" * 900)]
    for status, name, content in attempts:
        reply = call(server, "PUT", name, content)
        assert reply.status_code == status, (name, reply.text)
        assert str(server.state) not in reply.text
    assert call(server, "PUT", "zoo.md", files={"file": b"Text"}).status_code == 400
    for method in ("PUT", "DELETE"):
        assert call(server, method, "zoo.md", b"Text", key="key-a").status_code == 403
    assert call(server, "DELETE", "..%2Fleave.md").status_code == 400
    server.reload()
    assert server.status()["tenants"][0]["corpus"] == before and not on_disk(server, b"Text")


def test_uploads_at_once_all_arrive_and_an_accent_has_one_spelling(server):
    names = [f"{number}.md" for number in range(6)] + [unicodedata.normalize("NFD", "é.md")]
    with ThreadPoolExecutor(7) as pool:
        replies = pool.map(lambda name: call(server, "PUT", quote(name), name.encode()), names)
        assert {reply.json()["status"] for reply in replies} == {"loaded"}
    assert len(paths(server)) == 9 and call(server, "DELETE", "%C3%A9.md").status_code == 200


def scan():
    image, file = Image.new("L", (640, 90), 255), io.BytesIO()
    words = "The zebra ticket costs $99 for each visitor.\nChildren under six go in for free."
    ImageDraw.Draw(image).multiline_text((20, 10), words, font_size=26)
    image.save(file, "PNG")
    return file.getvalue()


def test_scans_that_wait_for_ocr_hold_up_no_other_upload(serve, tmp_path, monkeypatch):
    began, go_on = threading.Event(), threading.Event()

    def find_nothing_slowly(*_):
        began.set()
        assert go_on.wait(60)

    monkeypatch.setattr(uploads, "_AT_ONCE", 1)
    monkeypatch.setattr(OcrQueue, "work", find_nothing_slowly)
    configure(tmp_path, "a")
    server = serve()
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(call, server, "PUT", "scan.png", scan())
        assert began.wait(60)
        status = call(server, "PUT", "zoo.md", ZOO).status_code
        was_waiting = not slow.done()
        go_on.set()
    assert (status, was_waiting, slow.result().status_code) == (200, True, 422)


def test_a_scan_is_read_before_the_reply(serve, tmp_path):
    configure(tmp_path, "a")
    server = serve()
    assert call(server, "PUT", "scan.png", scan()).json()["status"] == "loaded"
    call(server, "PUT", "other.md", b"A later sync links the scan anew.")
    assert price(server) == "ticket costs $99"


def test_a_folder_named_uploads_keeps_its_documents(serve, tmp_path, kb):
    write_files(kb, {"uploads/zoo.md": "Ours."})
    configure(tmp_path, "a")
    server = serve()
    assert call(server, "PUT", "zoo.md", ZOO).json()["path"] == "uploads-2/zoo.md"
    assert call(server, "GET", "zoo.md").json()["text"] == "Ours."


def test_an_upload_that_outgrows_full_mode_is_taken_back(serve, tmp_path):
    configure(tmp_path, "a")
    server = serve(engine=ScriptedEngine(window=2048), mode="full")
    call(server, "PUT", "zoo.md", ZOO)
    for name in ("zoo.md", "long.md"):
        assert call(server, "PUT", name, b"word " * 3000).status_code == 409
    server.reload()
    assert price(server) == "ticket costs $99" and not on_disk(server, b"word word")


def test_a_tenant_may_have_only_uploads(serve, tmp_path):
    (tmp_path / "empty").mkdir()
    configure(tmp_path, "a", kb="empty", more='[tenants.b]\nkb = "kb"')
    server = serve()
    call(server, "PUT", "zoo.md", ZOO)
    assert price(server) == "ticket costs $99"
    assert call(server, "DELETE", "zoo.md").json()["corpus"] is None
    assert server.ask("Ticket?", key="key-a").status_code == 503


def test_a_suffix_may_be_in_capitals(server):
    assert call(server, "PUT", "Zoo.MD", ZOO).json()["status"] == "loaded"


def test_a_file_that_is_slow_to_read_holds_up_no_other_change(server, monkeypatch):
    began, go_on, read = threading.Event(), threading.Event(), uploads._try_reading

    def slowly(tenant, folder, name, scans):
        read(tenant, folder, name, scans)
        if name == "slow.md":
            began.set()
            assert go_on.wait(20)

    monkeypatch.setattr(uploads, "_try_reading", slowly)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(call, server, "PUT", "slow.md", b"x" * 900)
        assert began.wait(20)
        assert call(server, "PUT", "zoo.md", ZOO).status_code == 200
        assert call(server, "DELETE", "zoo.md").status_code == 200
        assert call(server, "PUT", "long.md", b"y" * 900).status_code == 200
        go_on.set()
    assert slow.result().status_code == 413


@pytest.mark.parametrize("leaves_a_mount_point", [True, False])
def test_uploads_do_not_end_the_grace_of_a_folder(serve, tmp_path, kb, leaves_a_mount_point):
    configure(tmp_path, "a")
    server = serve()
    call(server, "PUT", "zoo.md", ZOO)
    away = kb.rename(tmp_path / "away")
    if leaves_a_mount_point:
        kb.mkdir()
    assert call(server, "PUT", "new.md", b"New.").status_code == 503
    assert paths(server) == ["leave.md", "travel.md", "uploads/zoo.md"]
    assert call(server, "DELETE", "zoo.md").status_code == 200
    assert call(server, "PUT", "new.md", b"New.").status_code == 503
    assert paths(server) == ["leave.md", "travel.md"] and price(server) == "None."
    away.replace(kb)
    assert call(server, "PUT", "new.md", b"New.").status_code == 200


def test_an_upload_that_another_server_deletes_before_the_next_poll_is_gone(server):
    connectors = server.service.connectors
    call(server, "PUT", "other.md", b"Other.")
    server.run(connectors.poll_uploads())
    call(server, "PUT", "zoo.md", ZOO)
    server.run(connectors.uploads.delete("a", "zoo.md"))
    server.reload(tenant="a")
    assert price(server) == "None."


def test_while_the_records_are_down_the_uploads_answer_and_none_is_taken(server):
    call(server, "PUT", "zoo.md", ZOO)
    # Swapped whole: a file that is empty for a moment would be taken for a new database.
    (stored := server.folder / "stored").hardlink_to(records := server.state / "records.sqlite")
    (write_files(server.folder, {"damaged": "damaged" * 1000}) / "damaged").replace(records)
    for refusal in (call(server, "PUT", "zoo.md", b"New."), call(server, "DELETE", "zoo.md")):
        assert refusal.status_code == 503 and "sqlite" not in refusal.text
    assert "Cannot sync uploads" in server.admin("reload", {}).json()["error"]["message"]
    assert price(server) == "ticket costs $99"
    stored.replace(records)
    assert server.reload()["sync_errors"] == []


def test_every_server_on_one_database_has_them(serve, tmp_path, kb, postgres):
    configure(tmp_path, "a")
    url = postgres.new_database()
    first = serve(database_url=url)
    call(first, "PUT", "zoo.md", ZOO)
    second = serve(database_url=url, state_dir=tmp_path / "second")
    assert price(second) == "ticket costs $99"
    call(second, "PUT", "zoo.md", ZOO.replace(b"99", b"12"))
    first.reload()
    assert price(first) == "ticket costs $12"
    call(first, "DELETE", "zoo.md")
    eventually(lambda: price(second) == "None." and not on_disk(second, b"$12"))
