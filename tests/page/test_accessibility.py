"""axe-core finds nothing serious on the screens that staff see."""

from cagserver.errors import Unavailable
from support.judging import agreeing_engine
from support.page import answering, ask, assert_accessible, button, enter_key, expect
from support.servers import write_files, write_tenants


def test_the_chat_the_reader_and_the_saved_chats(visit, serve, tmp_path, kb):
    fact = "The hotel limit is $180 per night."
    write_files(kb, {"travel.md": f"# Travel\n\n{fact}\n\n|A|B|\n|-|-|\n|1|2|\n\n```\nx\n```"})
    write_tenants(tmp_path, {"acme": {}})
    server = serve(grounding="on", engine=agreeing_engine())
    page = visit(server)
    page.get_by_label("API key").wait_for()
    assert_accessible(page)
    enter_key(page, "API key", "key-acme")
    button(page, "travel.md").click()
    expect(page.locator(".document td")).to_have_count(2)
    assert_accessible(page)
    page.go_back()

    for place, says in enumerate([fact, "The hotel limit is $9.", "The documents do not say."]):
        answering(server, says)
        ask(page, f"What is the hotel limit for {place + 2} people?")
    answering(server, Unavailable("The engine died."))
    ask(page, "And now?", "failed")
    button(page, "Good answer").first.click()
    button(page, "Edit this question").first.press("Enter")
    page.set_viewport_size({"width": 1280, "height": 1600})
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        assert_accessible(page)

    page.set_viewport_size({"width": 360, "height": 640})
    button(page, "Saved chats").click()
    assert_accessible(page)
