"""Chats that the browser saves. tests/auth has those that an account does."""

import threading

from support.page import (
    MARKUP,
    PHONE,
    answering,
    ask,
    button,
    chat_titles,
    enter_key,
    expect,
    question_box,
    send,
)
from support.servers import write_tenants

FILL = """async (count) => {
    const { database } = await import("./static/js/saved/database.js");
    await Promise.all(Array.from({ length: count }, (_, n) => database.put({
        tenant: "default", id: `c${n}`, revision: 1, title: `Chat ${n}`, saved_at: n,
        turns: [{ question: `Chat ${n}`, text: "", reasoning: "", state: "stopped" }],
    })));
}"""


def another_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


def test_chats_are_reopened_searched_and_deleted(visit, serve):
    server = answering(serve(), "The Café is open.")
    page = visit(server)
    titles, search = chat_titles(page), page.get_by_label("Search chats")
    ask(page, "Lunch?")
    button(page, "New chat").click()
    answering(server, "So far", threading.Event())
    expect(send(page, MARKUP).locator(".prose")).to_have_text("So far")
    for words, found in [("CAFE lunch", ["Lunch?"]), ("cafe x", []), ("", [MARKUP, "Lunch?"])]:
        search.fill(words)
        expect(titles).to_have_text(found)

    button(page, "Lunch?").click()
    expect(page.locator(".prose")).to_have_text("The Café is open.")
    expect(button(page, "Lunch?")).to_have_attribute("aria-current", "true")
    button(page, MARKUP).click()
    expect(page.locator(".prose, .receipt")).to_have_text(["So far", "Stopped"])

    expect(send(page, "More?")).to_have_attribute("data-state", "running")
    button(page, f"Delete “{MARKUP}”").press("Enter")
    button(page, "Delete").press("Enter")
    expect(page.locator(".turn")).to_have_count(0)
    expect(search).to_be_focused()
    page.reload()
    expect(titles).to_have_text(["Lunch?"])
    button(page, "Delete all chats").click()
    button(page, "Delete").click()
    expect(page.locator(".chat-rows")).to_contain_text("will appear here")


def test_two_tabs_in_one_chat_both_keep_their_turns(visit, serve):
    page = visit(serve())
    ask(page, "Both?")
    tab = another_tab(page)
    button(tab, "Both?").click()
    expect(tab.locator(".turn")).to_have_count(1)
    ask(page, "Left?")
    ask(tab, "Right?")
    expect(chat_titles(page)).to_have_count(2)
    for place, last in enumerate(["Right?", "Left?"]):
        chat_titles(page).nth(place).click()
        expect(page.locator(".question")).to_have_text(["Both?", last])


def test_chats_last_no_longer_than_a_key_that_is_not_remembered(visit, serve, tmp_path):
    write_tenants(tmp_path, {"acme": {}})
    page = visit(serve())
    enter_key(page, "API key", "key-acme")
    ask(page, "Private?")
    page.reload()
    expect(chat_titles(page)).to_have_text(["Private?"])
    tab = another_tab(page)
    enter_key(tab, "API key", "key-acme")
    expect(tab.locator(".chat-rows")).to_contain_text("will appear here")


def test_a_phone_has_the_latest_thousand_chats_in_a_drawer(visit, serve):
    page = visit(serve(), **PHONE)
    question_box(page).wait_for()
    page.evaluate(FILL, 1000)
    ask(page, "Latest?")
    button(page, "Saved chats").click()
    expect(chat_titles(page).first).to_have_text("Latest?")
    button(page, "Show more chats").click()
    expect(chat_titles(page)).to_have_count(100)
    page.go_back()
    expect(page.get_by_role("dialog")).to_have_count(0)

    button(page, "Saved chats").click()
    button(page, "Delete all chats").click()
    expect(page.locator(".confirm")).to_contain_text("1,000 chats")
    button(page, "Cancel").click()
    page.get_by_label("Search chats").fill("437")
    button(page, "Chat 437").click()
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(page.locator(".question")).to_have_text(["Chat 437"])
