"""Asking on the page."""

import json
import re
import threading

import pytest

from cagserver.errors import Unavailable
from support.page import (
    PHONE,
    answering,
    ask,
    button,
    chat_titles,
    expect,
    question_box,
    send,
)
from support.scripted import ScriptedEngine, pieces
from support.servers import eventually, write_files


def test_the_real_model_answers_a_suggested_question(visit, live):
    page = visit(live)
    button(page, "What is the hotel limit per night?").click()
    turn = page.locator(".turn")
    expect(turn).to_have_attribute("data-state", "done", timeout=240_000)
    expect(turn.locator(".prose")).to_contain_text("180")
    turn.locator(".source").first.click()
    expect(page.locator("dialog mark")).to_contain_text(["$180 per night"])


def test_other_documents_get_no_sample_questions(visit, serve):
    page = visit(serve())
    expect(page.locator(".welcome")).to_contain_text("2 documents")
    expect(page.locator(".suggestion")).to_have_count(0)
    button(page, "travel.md").click()
    expect(page.get_by_role("dialog")).to_contain_text("The hotel limit is $180")


def test_a_stream_may_be_cut_anywhere(visit, serve):
    chunks = [{"choices": [{"delta": {"content": text}}]} for text in ("é😀", "\n漢")]
    events = [f"data: {json.dumps(chunk, ensure_ascii=False)}" for chunk in chunks]
    wire = "\n\n".join([": keep-alive", *events, "data: [DONE]", ""])
    page = visit(serve())
    read_bytewise = """async (wire) => {
        const { streamChat } = await import("./static/js/api.js");
        window.fetch = async () => new Response(new ReadableStream({ start(stream) {
            for (const byte of new TextEncoder().encode(wire)) stream.enqueue(Uint8Array.of(byte));
            stream.close();
        } }));
        return Array.fromAsync(streamChat([], {})).catch((error) => error.message);
    }"""
    assert page.evaluate(read_bytewise, wire) == chunks
    assert "lost" in page.evaluate(read_bytewise, wire.replace("data: [DONE]", ""))


def test_a_repeat_is_a_hit_and_regenerate_is_a_miss(visit, serve):
    server = serve()
    page = visit(server)
    expect(ask(page, "Hotel?").locator(".badge")).to_have_text("Fresh answer")
    button(page, "New chat").click()
    turn = ask(page, "Hotel?")
    expect(turn.locator(".provenance summary")).to_contain_text(re.compile(r"From cache.*\d m?s"))
    button(page, "Regenerate").click()
    expect(page.locator(".prose")).to_have_text(["This is answer number 2."])
    expect(turn.locator(".badge")).to_have_text("Fresh answer")
    assert server.status()["tenants"][0]["counts"]["forced_misses"] == 1
    assert [call.sampling.temperature for call in server.engine.calls] == [0, 0.7]


def test_regenerate_keeps_the_good_answer_until_it_has_a_new_one(visit, serve):
    server = answering(serve(), "Good.")
    page = visit(server)
    turn = ask(page, "Hotel?")
    answering(server, "Half", Unavailable("The engine died."))
    button(page, "Regenerate").click()
    expect(turn.locator(".notice")).to_have_text("This is the earlier answer. The engine died.")
    expect(page.locator(".prose")).to_have_text(["Good."])

    answering(server, "Half", threading.Event())
    for interrupt in (button(page, "Stop").click, page.reload):
        button(page, "Regenerate").click()
        expect(page.locator(".prose")).to_have_text(["Half"])
        interrupt()
        expect(page.locator(".prose")).to_have_text(["Good."])


def test_no_slip_loses_a_question_or_a_chat(visit, serve):
    rest = threading.Event()
    page = visit(answering(serve(), "So far", rest, " so good."))
    question_box(page).fill("First?")
    page.reload()
    expect(question_box(page)).to_have_value("First?")
    button(page, "Send").dblclick()
    expect(page.locator(".prose")).to_have_text("So far")
    rest.set()
    expect(page.locator(".prose")).to_have_text("So far so good.")

    button(page, "New chat").dblclick()
    ask(page, "Second?")
    page.reload()
    for question in ("First?", "Second?"):
        button(page, question).click()
        expect(page.locator(".question")).to_have_text([question])


def test_a_chat_has_its_history_and_survives_a_page_load(visit, serve):
    server = serve()
    page = visit(server)
    ask(page, "First?")
    page.reload()
    ask(page, "Second?")
    assert re.search(r"First\?.*answer number 1.*Second\?", server.engine.calls[1].own_text, re.S)
    expect(page.locator(".turn")).to_have_count(2)
    expect(button(page, "Regenerate")).to_have_count(1)


@pytest.mark.parametrize("how", ["Stop", "Escape", "New chat"])
def test_stopping_frees_the_engine(visit, serve, how):
    server = answering(serve(), "So far", threading.Event())
    page = visit(server)
    expect(send(page, "Go on").locator(".prose")).to_have_text("So far")
    page.keyboard.press(how) if how == "Escape" else button(page, how).click()
    expect(button(page, "Send")).to_be_visible()
    left = [] if how == "New chat" else ["So far", "Stopped"]
    expect(page.locator(".prose, .receipt")).to_have_text(left)
    eventually(lambda: server.engine.running == 0)


def test_failures_are_named_and_can_be_retried(visit, serve):
    server = answering(serve(), Unavailable("The engine is restarting."))
    page = visit(server)
    turn = ask(page, "Hotel?", "failed")
    expect(turn.locator(".notice")).to_have_text("The engine is restarting.")

    answering(server, "Half an", Unavailable("The engine died."))
    button(page, "Try again").click()
    expect(turn.locator(".notice")).to_have_text("This answer is incomplete. The engine died.")

    answering(server, "Whole.")
    ask(page, "Vacation?")
    assert "Half an" not in server.engine.calls[-1].prompt


def test_a_chat_that_outgrows_the_window_offers_a_new_one(visit, serve):
    page = visit(serve(engine=ScriptedEngine(window=4096)))
    ask(page, "apple " * 2500)
    ask(page, "pear " * 2500, "failed")
    button(page, "Ask in a new chat").click()
    expect(page.locator(".turn")).to_have_attribute("data-state", "done")
    expect(page.locator(".question")).to_contain_text("pear")

    ask(page, "plum " * 5000, "failed")
    button(page, "Ask in a new chat").click()
    expect(page.locator(".turn").last).to_have_attribute("data-state", "failed")
    expect(page.locator(".question")).to_contain_text(["pear", "plum"])
    expect(button(page, "Ask in a new chat")).to_have_count(0)
    button(page, "Edit the question").click()
    expect(question_box(page)).to_have_value(("plum " * 5000).strip())
    expect(page.locator(".turn")).to_have_count(1)
    expect(chat_titles(page)).to_contain_text(["pear", "apple"])
    chat_titles(page).last.click()
    expect(page.locator(".question")).to_contain_text(["apple"])


def test_an_answer_that_was_cut_off_can_be_continued(visit, serve):
    server = answering(serve(max_tokens=3), *pieces("One two three four five"))
    page = visit(server)
    expect(ask(page, "Count").locator(".notice")).to_contain_text("cut off")
    answering(server, "four five")
    button(page, "Continue").click()
    expect(page.locator(".prose")).to_have_text(["One two three", "four five"])
    expect(page.locator(".question")).to_have_text(["Count", "Continue"])
    expect(button(page, "Continue")).to_have_count(0)
    assert re.search("two three.*Count.*was cut off", server.engine.calls[-1].own_text, re.S)


def test_editing_a_question_loses_no_answer(visit, serve):
    server = serve()
    page = visit(server)
    questions = page.locator(".question")

    def edit(place, words):
        button(page, "Edit this question").nth(place).press("Enter")
        page.get_by_label("Edited question").fill(words)
        page.keyboard.press("Enter")

    ask(page, "One?")
    ask(page, "Tow?")
    edit(1, "Two?")
    expect(page.locator("#announcer")).to_have_text("This is answer number 3.")
    expect(questions).to_have_text(["One?", "Two?"])
    assert "Tow?" not in server.engine.calls[-1].prompt

    answering(server, Unavailable("The engine died."))
    edit(1, "Three?")
    expect(question_box(page)).to_have_value("Three?")
    expect(questions).to_have_text(["One?", "Two?"])

    answering(server, "Yes.")
    edit(0, "Zero?")
    expect(questions).to_have_text(["Zero?"])
    button(page, "One?").click()
    expect(page.locator(".prose").last).to_have_text("This is answer number 3.")
    button(page, "Edit this question").first.press("Enter")
    page.keyboard.press("Escape")
    expect(button(page, "Edit this question").first).to_be_focused()


def test_the_transcript_shows_where_the_documents_changed(visit, serve, kb):
    server = serve()
    page = visit(server)
    marks = page.locator(".change:visible")
    ask(page, "One?")
    expect(marks).to_have_count(0)
    write_files(kb, {"travel.md": "The hotel limit is $200."})
    server.reload()
    page.reload()
    expect(marks).to_have_text(["The documents have changed since the last answer"])
    ask(page, "Two?")
    ask(page, "Three?")
    expect(marks).to_have_text(["The documents changed here"])
    expect(page.locator(".turn").nth(1).locator(".change")).to_be_visible()


def test_the_thumbs_and_the_notice_follow_what_is_kept(visit, serve, tmp_path):
    (tmp_path / "cag.toml").write_text("record_days = 7")
    server = serve()
    page = visit(server)
    expect(page.locator(".footnote")).to_contain_text("kept for up to 7 days")
    ask(page, "Hotel?")
    button(page, "Good answer").click()
    expect(page.locator(".rating")).to_contain_text("Thank you")
    assert [each["rating"] for each in server.admin("log").json()["entries"]] == ["up"]
    page.reload()
    expect(button(page, "Good answer")).to_have_attribute("aria-pressed", "true")

    (tmp_path / "cag.toml").write_text("record_days = 0\ncache_ttl = 7200")
    server.reload()
    page.reload()
    expect(button(page, "Regenerate")).to_be_visible()
    expect(button(page, "Good answer")).to_have_count(0)
    # The cache holds questions too.
    expect(page.locator(".footnote")).to_contain_text("kept for up to 2 hours")


def test_the_last_answer_stays_in_view_when_a_keyboard_takes_room(visit, serve):
    page = visit(answering(serve(), "A line.\n\n" * 30), **PHONE)
    ask(page, "Hotel?")
    page.set_viewport_size({"width": 320, "height": 400})
    expect(button(page, "Regenerate")).to_be_in_viewport()
