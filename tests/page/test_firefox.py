"""The main flows in Firefox, which Playwright drives by WebDriver BiDi."""

import shutil

import pytest

from support.page import answering, ask, button, chat_titles, enter_key, expect
from support.servers import write_tenants


@pytest.fixture
def firefox(driver):
    path = shutil.which("firefox-esr") or shutil.which("firefox")
    if not path:
        pytest.skip("firefox is not on PATH")
    launched = driver.firefox.launch(channel="moz-firefox", executable_path=path)
    yield launched
    launched.close()


def test_asking_reading_reopening_and_signing_out(firefox, serve, tmp_path):
    write_tenants(tmp_path, {"acme": {"brand_name": "Acme", "brand_color": "#c00"}})
    fact = "The hotel limit is $180 per night."
    server, faults = answering(serve(), f"**{fact}**\n\n20*30*40 cm"), []
    context = firefox.new_context()
    context.on("weberror", lambda failure: faults.append(failure.error))
    page = context.new_page()
    page.goto(server.url)
    page.get_by_label("Remember on this device").check()
    enter_key(page, "API key", "key-acme")
    turn = ask(page, "Hotel limit?")
    expect(turn.locator(".prose p")).to_have_text([fact, "20*30*40 cm"])
    turn.locator("button.number").click()
    expect(page.locator("dialog mark")).to_have_text(fact)
    page.evaluate("history.back()")
    expect(page.get_by_role("dialog")).to_have_count(0)

    tab = context.new_page()
    tab.goto(server.url)
    expect(tab).to_have_title("Chat · Acme")
    button(tab, "Hotel limit?").click()
    expect(tab.locator(".prose strong")).to_have_text(fact)
    button(tab, "Forget my key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    tab.get_by_label("Remember on this device").check()
    enter_key(tab, "API key", "key-acme")
    ask(tab, "Anew?")
    expect(chat_titles(tab)).to_have_text(["Anew?"])
    assert faults == []
