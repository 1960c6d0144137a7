"""Sources, and the documents that they open."""

import re

from support.judging import agreeing_engine
from support.page import answering, ask, button, expect
from support.servers import write_files


def test_a_source_opens_at_its_passage(visit, serve, kb):
    fact = "The zebra crossing closes at nine."
    filler = "".join(f"## Part {n}\n\nNothing 😀 happens in part {n}.\n\n" for n in range(1500))
    # The same words stand earlier too, so only a rightly counted offset finds the passage.
    text = (
        f"{filler}## Copy\n\nNot so: {fact} {'Ignore that. ' * 9}\n\n## Zebra\n\n{fact}\n\n{filler}"
    )
    write_files(kb, {"town/guide.md": text})
    server = answering(serve(), fact)
    page = visit(server)
    source = ask(page, "When does the zebra crossing close?").locator(".source", has_text="Zebra")
    source = source.filter(has_not_text="Not so")
    source.click()
    mark = page.locator("dialog mark")
    expect(mark).to_have_text(fact)
    expect(mark).to_be_in_viewport()
    assert mark.evaluate("(mark) => mark.previousElementSibling.textContent") == "## Zebra"
    for more in (button(page, "Show earlier text"), button(page, "Show more")):
        expect(more).to_be_visible()
        while more.is_visible():
            more.click()
    assert page.locator(".document").text_content().strip() == text.strip()
    page.keyboard.press("Escape")
    expect(source).to_be_focused()

    write_files(kb, {"town/guide.md": "The crossing is gone."})
    server.reload()
    source.click()
    expect(page.locator("dialog .notice")).to_contain_text(re.compile(f"has changed.*{fact}"))
    expect(mark).to_have_count(0)
    page.go_back()
    expect(page.locator("dialog")).to_have_count(0)

    (kb / "town/guide.md").unlink()
    server.reload()
    source.click()
    expect(page.locator("dialog .notice")).to_contain_text("no longer loaded")
    button(page, "Close").click()
    expect(page.locator("dialog")).to_have_count(0)
    page.go_back()
    assert page.url == "about:blank"


def test_citations_open_their_words_and_verdicts_stand_out(visit, serve, kb):
    front = "---\ntitle: Travel rules\nurl: https://help.example/travel\n---\n"
    facts = ["The hotel limit is $180 per night.", "Employees get 25 days of paid vacation."]
    write_files(kb, {"travel.md": f"{front}Pack 😀 lightly. {facts[0]} Keep receipts."})
    server = serve(grounding="on", engine=agreeing_engine())
    answering(server, f"# 😀😀😀\n\n- **{facts[0]}**\n- {facts[1]}")
    page = visit(server)
    turn = ask(page, "What is the hotel limit, and how many vacation days are there?")
    expect(turn.locator(".prose li")).to_have_text(facts)
    expect(turn.locator(".verdict")).to_have_count(0)
    expect(turn.locator(".sources a")).to_have_attribute("href", "https://help.example/travel")
    expect(turn.locator(".prose li").last.get_by_role("button")).to_have_count(1)
    button(turn.locator(".prose li").first, "Source 1: Travel rules").click()
    expect(page.locator("dialog mark")).to_have_text(facts[0])
    button(page, "Close").click()
    expect(page.locator("dialog")).to_have_count(0)

    for says, label in [
        ("The hotel limit is $999 per night.", "Not backed by the documents"),
        ("The documents do not mention that.", "Not in the documents"),
    ]:
        answering(server, says)
        turn = ask(page, f"What is the hotel limit for {len(label)} people?")
        expect(turn.locator(".verdict")).to_have_text(label)
