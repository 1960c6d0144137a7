"""Sources, and the documents that they open."""

import random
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
    expect(page.locator("dialog h2:has(+ p > mark)")).to_have_text("Zebra")
    button(page, "Exact text").click()
    expect(mark).to_have_text(fact)
    expect(mark).to_be_in_viewport()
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


def test_the_reader_formats_markdown_and_keeps_every_row_of_a_long_table(visit, serve, kb):
    rows = [(f"Town {n}", f"{n}*2*3 cm") for n in range(2000)]
    table = "| Town | Size |\n|---|---|\n" + "".join(f"| {a} | {b} |\n" for a, b in rows)
    code = "# Not a heading\n\n" * 2000
    write_files(
        kb, {"towns.md": f"# Towns\n\n{table}\n```\n{code}```\n\n## End", "a.yml": "# Note"}
    )
    page = visit(serve())
    button(page, "towns.md").click()
    document = page.locator(".document")
    expect(document.locator("h1")).to_have_text("Towns")
    while (more := page.get_by_text("Show more", exact=True)).is_visible():
        more.click()
    assert document.locator("td").all_text_contents() == [cell for row in rows for cell in row]
    assert document.locator("table").count() == document.locator("th").count() / 2 > 1
    expect(document.locator("h1, h2")).to_have_text(["Towns", "End"])
    page.go_back()
    button(page, "a.yml").click()
    expect(document).to_have_text("# Note")


def test_wrapped_sentences_flow_and_other_lines_stay(visit, serve, kb):
    long = "Fly economy class, or else premium economy when the whole of a"
    write_files(kb, {"a.md": f"{long}\nflight is long.\n\n{long}\nMonday: 9\ntuesday: 8"})
    page = visit(serve())
    button(page, "a.md").click()
    paragraphs = page.locator(".document p")
    expect(paragraphs).to_have_count(2)
    assert paragraphs.all_inner_texts() == [
        f"{long} flight is long.",
        f"{long}\nMonday: 9\ntuesday: 8",
    ]


def test_parts_cover_any_text_once_and_are_small(visit, serve):
    bits = [
        "\n",
        "\n\n",
        "```\n",
        "a|b\n-|-\n",
        "c|d\n" * 3000,
        "x" * 14_999,
        "😀" * 20_000,
        "\r\n",
    ]
    chance = random.Random(19)
    mixes = [chance.choices(range(len(bits)), k=chance.randint(0, 12)) for _ in range(100)]
    cut = """async ([bits, mixes]) => {
        const { partsOf } = await import("./static/js/markdown/parts.js");
        return mixes.map((mix) => mix.map((bit) => bits[bit]).join("")).every((text) => {
            const parts = partsOf(text).map(({ start, end }) => text.slice(start, end));
            const isFine = (part) => part.isWellFormed() && part.length < 61_000;
            return parts.join("") === text && parts.every(isFine);
        });
    }"""
    assert visit(serve()).evaluate(cut, [bits, mixes])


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
        expect(page.locator("#announcer")).to_contain_text(f"{label}. {says}")
