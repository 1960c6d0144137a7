"""The page's gaps, corrections and log."""

import re

from support.keys import entry, write_keys
from support.page import (
    MARKUP,
    PHONE,
    ask,
    assert_accessible,
    button,
    enter_key,
    expect,
    go,
    operate,
)
from support.questions import answer, gaps, rate


def test_an_editor_answers_a_gap_and_corrects_an_answer(visit, serve, tmp_path):
    write_keys(tmp_path, entry("key-e", role="editor"), entry("key-r"))
    server = serve()
    for question in (MARKUP, "Dogs?", "Dogs?"):
        rate(server, answer(server, question, "No.", key="key-r"), key="key-r", comment=MARKUP)
    reader = visit(server, "#gaps")
    enter_key(reader, "API key", "key-r")
    expect(reader.get_by_label("Question", exact=True)).to_be_visible()
    expect(reader.get_by_role("link", name="Gaps")).to_be_hidden()

    page = visit(server, **PHONE)
    enter_key(page, "API key", "key-e")
    go(page, "Gaps")
    expect(page.locator(".wording")).to_have_text(["Dogs?", MARKUP], timeout=120_000)
    expect(page.locator(".entries blockquote")).to_have_text([MARKUP] * 3)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]
    assert_accessible(page)
    button(page, "Answer").first.click()
    assert_accessible(page)
    page.get_by_role("textbox", name="Answer").fill("On Mondays.")
    button(page, "Save").click()
    expect(page.locator(".outcome")).to_contain_text("Saved as uploads/answer-dogs-")
    expect(page.locator(".wording")).to_have_text([MARKUP])

    button(page, "Correct").first.click()
    expect(page.get_by_role("textbox", name="Answer")).to_have_value("No.")
    page.get_by_role("textbox", name="Answer").fill("On Fridays.")
    button(page, "Save").click()
    expect(page.get_by_role("dialog")).to_have_count(0)
    go(page, "Chat")
    ask(page, "Dogs?")
    prompt = server.engine.calls[-1].prompt
    assert "On Fridays." in prompt and "On Mondays." not in prompt
    button(page, "Correct").click()
    expect(page.get_by_role("textbox", name="Answer")).to_have_value(re.compile("^No"))


def test_the_operator_searches_exports_and_dismisses(visit, serve):
    server = serve()
    rate(server, answer(server, MARKUP))
    for _ in range(21):
        answer(server, "Hotel?")
    page = operate(visit, server)
    expect(page.locator(".entries li")).to_have_count(20)
    button(page, "Show older").click()
    expect(page.locator(".entries li")).to_have_count(22)
    enter_key(page, "Search the log", "ONERROR")
    expect(page.locator(".entries h3")).to_have_text([MARKUP])
    with page.expect_download() as download:
        button(page, "Export CSV").click()
    _, row = download.value.path().read_text("utf-8-sig").splitlines()
    assert MARKUP in row
    button(page, "Dismiss until it is asked again").click(timeout=120_000)
    expect(page.get_by_role("region", name="Gaps")).to_contain_text("No gaps.")
    assert gaps(server) == []
