"""Keys, and a server that comes and goes."""

import re

from support.page import ask, button, enter_key, expect, go, question_box, send, starting
from support.servers import write_files, write_tenants


def stored(page):
    return page.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_the_page_waits_for_a_starting_server_and_outlives_a_stopped_one(visit, serve):
    server = serve()
    with starting(server, "Fetching the model"):
        page = visit(server)
        expect(page.locator(".gate")).to_contain_text(re.compile("Not ready.*Fetching the model"))
    ask(page, "Ready?")
    server.stop()
    expect(ask(page, "Still there?", "failed")).to_contain_text("cannot be reached")
    go(page, "Documents")
    expect(page.locator(".notices")).to_contain_text("cannot be reached")
    go(page, "Chat")
    expect(page.locator(".turn")).to_have_count(2)


def test_a_key_opens_one_tenant_and_leaves_nothing_for_the_next(visit, serve, tmp_path):
    write_files(tmp_path / "other", {"plans.md": "Plans."})
    write_tenants(tmp_path, {"acme": {}, "zeta": {"kb": "other"}})
    server = serve()
    page = visit(server)
    for key, refusal in [("key-wrong", "not accepted"), ("key-“acme”", "ASCII")]:
        enter_key(page, "API key", key)
        expect(page.get_by_role("alert")).to_contain_text(refusal)
    enter_key(page, "API key", "key-acme")
    ask(page, "A private matter")
    assert page.evaluate("localStorage.length") == 0

    write_tenants(tmp_path, {"zeta": {"kb": "other"}})
    server.reload()
    send(page, "Revoked?")
    page.get_by_label("Remember on this device").check()
    enter_key(page, "API key", "key-zeta")
    expect(button(page, "plans.md")).to_be_visible()
    assert not re.search("private matter|answer number", page.content())

    ask(page, "Plans?")
    button(page, "New chat").click()
    question_box(page).fill("Unsent")
    button(page, "Forget my key").click()
    button(page, "Delete and leave").click()
    expect(page.get_by_label("API key")).to_have_value("")
    assert not re.search("key-|Unsent|Plans", stored(page))
    saved = "import('./static/js/saved/database.js').then(({ database }) => database.all())"
    assert page.evaluate(saved) == []


def test_signing_out_leaves_nothing_in_any_tab(visit, serve, tmp_path):
    write_tenants(tmp_path, {"acme": {}})
    server = serve()
    first = visit(server)
    first.get_by_label("Remember on this device").check()
    enter_key(first, "API key", "key-acme")
    question_box(first).wait_for()
    second, away = first.context.new_page(), first.context.new_page()
    for tab in (second, away):
        tab.goto(server.url)
        question_box(tab).fill("Unsent")
        go(tab, "Operator")
        enter_key(tab, "Admin key", server.admin_key)
        expect(tab.get_by_label("Admin key", exact=True)).to_have_count(0)
    # Like a tab that is closed and restored, it keeps its storage and hears of nothing.
    away.goto("about:blank")
    go(second, "Documents")
    second.get_by_label("Filter by name").fill("trav")
    with second.expect_response("**/v1/documents/travel.md") as opened:
        button(second, "travel.md").click()
    assert opened.value.headers["cache-control"] == "no-store"

    button(first, "Forget my key").click()
    expect(second.get_by_label("API key")).to_be_visible()
    expect(second.get_by_role("dialog")).to_have_count(0)
    away.go_back()
    expect(away.get_by_label("Admin key", exact=True)).to_be_visible()
    expect(first.get_by_label("API key")).to_be_visible()
    for tab in (first, second, away):
        assert not re.search(f"key-|Unsent|{server.admin_key}", stored(tab))
    enter_key(second, "API key", "key-acme")
    expect(second.get_by_label("Filter by name")).to_have_value("")
