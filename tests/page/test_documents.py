"""The page's list of documents."""

from support.page import MARKUP, button, expect
from support.servers import write_files


def test_file_names_and_document_text_stay_text(visit, serve, kb):
    names = [f"{MARKUP}.md", "a#b?c=%2F&d.md", "über/名前 😀.txt"]
    write_files(kb, {name: f"# {MARKUP}\n\n[x](javascript:alert(1)) {name}" for name in names})
    write_files(kb, {"logo.png": "x", "broken.pdf": "%PDF-1.4 no more"})
    server = serve()
    page = visit(server, "#documents")
    for name in names:
        button(page, name).click()
        expect(page.locator(".document")).to_contain_text(f"[x](javascript:alert(1)) {name}")
        expect(page.locator("dialog img, dialog a")).to_have_count(0)
        button(page, "Close").click()

    library = server.http.get("/v1/documents").json()
    [failed] = [file for file in library["documents"] if file["status"] == "failed"]
    expect(page.locator("tbody tr").first).to_have_text(f"broken.pdf{failed['reason']}Failed")
    button(page, "Ignored 1").click()
    expect(page.locator("tbody .file")).to_have_text(["logo.png"])
    expect(page.locator(".legend .free")).to_contain_text(f"{8192 - library['tokens']:,}")


def test_two_thousand_documents_can_be_searched(visit, serve, kb):
    write_files(kb, {f"notes/{n}.md": f"Note {n} says little." for n in range(1998)})
    page = visit(serve(), "#documents")
    expect(page.locator(".table-foot")).to_contain_text("100 of 2,000")
    expect(page.locator(".legend")).to_contain_text("Beyond the window")
    button(page, "Show more").click()
    expect(page.locator("tbody tr")).to_have_count(200)
    page.get_by_label("Filter by name").fill("NOTES/1997")
    expect(page.locator("tbody .file")).to_have_text(["notes/1997.md"])
