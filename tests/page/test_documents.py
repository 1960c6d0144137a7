"""The page's list of documents, and what an editor does there."""

import shutil

from cagserver.documents import folders
from cagserver.documents.corpus import Corpus, Document, FileReport
from connectors.sources import Repository
from support.keys import entry, write_keys
from support.page import (
    MARKUP,
    assert_accessible,
    button,
    enter_key,
    expect,
    go,
    operate,
    region,
)
from support.scripted import ScriptedEngine
from support.servers import write_files, write_tenants

UNREADABLE = bytes(range(256))


def names(page):
    return page.locator("tbody .file")


def fates(page):
    return region(page, "Files").locator(".badge")


def drop(page, paths):
    """As from the desktop. A script's own event could hold no folder."""
    devtools = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": step, "x": 600, "y": 300, "data": data})


def edit(visit, server):
    page = visit(server, "#documents")
    enter_key(page, "API key", "key-e")
    expect(region(page, "Files")).to_be_visible()
    return page


def test_file_names_and_document_text_stay_text(visit, serve, kb):
    odd = [f"{MARKUP}.md", "a#b?c=%2F&d.md", "über/名前 😀.txt"]
    write_files(kb, {name: f"# {MARKUP}\n\n[x](javascript:alert(1)) {name}" for name in odd})
    write_files(kb, {"logo.png": "x", "broken.pdf": "%PDF-1.4 no more"})
    server = serve()
    page = visit(server, "#documents")
    for name in odd:
        button(page, name).click()
        expect(page.locator(".document")).to_contain_text(f"[x](javascript:alert(1)) {name}")
        expect(page.locator("dialog img, dialog a")).to_have_count(0)
        button(page, "Close").click()

    library = server.http.get("/v1/documents").json()
    [failed] = [file for file in library["documents"] if file["status"] == "failed"]
    expect(page.locator("tbody tr").first).to_have_text(f"broken.pdf{failed['reason']}Failed")
    button(page, "Ignored 1").click()
    expect(names(page)).to_have_text(["logo.png"])
    expect(page.locator(".legend .free")).to_contain_text(f"{8192 - library['tokens']:,}")


def test_many_documents_are_found_by_name_and_not_sent_twice(visit, serve, kb):
    write_files(kb, {f"hr/policy-{n}.md": f"Note {n} says little." for n in range(1996)})
    write_files(kb, {"Café.md": "Coffee.", "Straße_#1.md": "Street."})
    page = visit(serve(), "#documents")
    expect(page.locator(".table-foot:visible")).to_contain_text("100 of 2,000")
    expect(page.locator(".legend")).to_contain_text("Beyond the window")
    button(page, "Show more").click()
    expect(names(page)).to_have_count(200)
    for query, found in {
        "policy 437": ["hr/policy-437.md", "hr/policy-1437.md"],
        "HR/Policy1995": ["hr/policy-1995.md"],
        "cafe": ["Café.md"],
        "strasse": ["Straße_#1.md"],
        "#": ["Straße_#1.md"],
    }.items():
        page.get_by_label("Filter by name").fill(query)
        expect(names(page)).to_have_text(found)
    with page.expect_response("**/v1/library?*") as poll:
        pass
    assert len(poll.value.body()) < 1000


def test_the_list_follows_the_folder_and_claims_nothing_untrue(visit, serve, kb):
    write_files(kb, {"old.md": "Old."})
    server = serve(engine=ScriptedEngine(window=2048), mode="full", watch=True, settle_seconds=0.1)
    page = visit(server, "#documents")
    expect(region(page, "The model's window")).to_contain_text("Everything fits")
    (kb / "old.md").unlink()
    write_files(kb, {"huge.md": "word " * 3000, "leave.md": "Now 30 days.", "new.md": "New."})
    expect(names(page)).to_have_text(["huge.md", "leave.md", "new.md", "travel.md"])
    expect(fates(page).first).to_have_text("Left out")
    expect(page.locator(".notices")).to_contain_text("outgrown full mode")
    expect(region(page, "The model's window")).to_contain_text("It lacks 1 file")
    expect(region(page, "The model's window").locator(".badge")).to_have_text("Not all documents")

    away = kb.rename(kb.with_name("away"))
    expect(page.locator(".notices")).to_contain_text("is missing or empty")
    expect(page.locator(".notices")).to_contain_text("for up to 5 minutes")
    for file in away.iterdir():
        file.write_bytes(UNREADABLE)
    away.rename(kb)
    expect(page.locator(".title .badge")).to_have_text("Not serving")
    page.reload()
    expect(fates(page)).to_have_text(["Failed"] * 4)
    expect(page.locator(".notices .bad")).to_contain_text("No question can be answered")
    server.stop()
    expect(page.locator(".title .badge")).to_have_text("Out of date")


def test_a_scan_that_was_read_whole_is_not_called_incomplete(visit, serve, monkeypatch):
    reasons = {"a.pdf": "pages 1-2 read by OCR", "b.pdf": "page 1 read by OCR; page 2 illegible"}
    files = tuple(FileReport(path, "loaded", reason) for path, reason in reasons.items())
    corpus = Corpus(tuple(Document(path, "Text.") for path in reasons), files)
    monkeypatch.setattr(folders, "read", lambda *args: corpus)
    expect(fates(visit(serve(), "#documents"))).to_have_text(["Needs a look", "Read by OCR"])


def test_the_operator_sees_each_tenants_files_but_not_their_text(visit, serve, tmp_path):
    write_files(tmp_path, {"other/plans.doc": "Old."})
    write_tenants(tmp_path, {"acme": {}, "zeta": {"kb": "other"}})
    page = operate(visit, serve())
    go(page, "Documents")
    expect(names(page)).to_have_text(["leave.md", "travel.md"])
    expect(page.locator("button.file")).to_have_count(0)
    expect(button(page, "Add files")).to_be_hidden()
    page.get_by_label("Documents of").select_option("zeta")
    expect(names(page)).to_have_text(["plans.doc"])
    expect(page.locator(".notices .bad")).to_contain_text(str(tmp_path / "other"))
    go(page, "Operator")
    page.get_by_title("The files of acme").click()
    expect(names(page)).to_have_text(["leave.md", "travel.md"])


def test_an_editor_adds_replaces_and_deletes(visit, serve, tmp_path):
    write_keys(tmp_path, entry("key-e", role="editor"))
    server = serve(max_upload_bytes=1000)
    page = edit(visit, server)
    outcomes, dialog = page.locator(".uploads .badge"), page.get_by_role("dialog")

    def choose(name, file, text):
        with page.expect_file_chooser() as chooser:
            button(page, name).press("Enter")
        chooser.value.set_files({"name": file, "mimeType": "text/plain", "buffer": text.encode()})

    def prompt():
        server.ask("Zoo?", key="key-e")
        return server.engine.calls[-1].prompt

    dropped = {"big.md": "x" * 1001, "zoo #1.md": "Zoo: $99.", "a.exe": "x", "leave.md": "Twin."}
    desktop = write_files(tmp_path / "desktop", dropped)
    drop(page, [desktop, *(desktop / name for name in dropped)])
    expect(outcomes).to_have_text(["Not done", "Not done", "Added", "Not done", "Added"])
    expect(page.locator(".uploads .reason")).to_contain_text(
        ["a folder", "over the limit", "as uploads/zoo #1.md", "would not be read", "both answer"]
    )
    expect(region(page, "Changes")).to_contain_text("Added uploads/zoo #1.md.")
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        assert_accessible(page)

    button(page, "Clear").press("Enter")
    choose("Add files", "zoo #1.md", "Zoo: $50.")
    button(dialog, "Replace").press("Enter")
    choose("Replace zoo #1.md", "zoo.pdf", "%PDF")
    choose("Replace zoo #1.md", "newer.md", "Zoo: $12.")
    expect(outcomes).to_have_text(["Replaced", "Not done", "Replaced"])
    assert "$12" in prompt()
    button(page, "Delete zoo #1.md").press("Enter")
    button(dialog, "Delete").press("Enter")
    expect(names(page)).to_have_text(["leave.md", "travel.md", "uploads/leave.md"])
    expect(button(page, "Add files")).to_be_focused()
    assert "Zoo: $" not in prompt()


def test_an_editor_sees_each_sources_last_sync(visit, serve, kb, tmp_path):
    repository = Repository(tmp_path / "handbook.git", {"pay.md": "Pay day is the 25th."})
    write_keys(tmp_path, entry("key-e", role="editor"))
    server = serve(kb=[kb, repository.url])
    page = edit(visit, server)
    sources = region(page, "Sources")
    expect(sources.locator("bdi, .badge")).to_have_text(["handbook", "Synced"])
    expect(sources.locator("td.figure")).to_contain_text(":")
    shutil.rmtree(tmp_path / "handbook.git")
    server.admin("reload", {})
    expect(sources).to_contain_text("The copy from the last sync answers.")
    expect(page.locator(".title .badge")).to_have_text("Needs attention")
    assert str(tmp_path) not in page.content()
