"""Signing in on the web page, in headless Chromium."""

import pytest

from cagserver.keys import key_hash
from support.page import (
    ask,
    assert_accessible,
    button,
    chat_titles,
    expect,
    go,
    question_box,
    send,
)
from support.provider import TENANTS, write_sign_in
from support.scripted import quoting


@pytest.fixture
def page(browser):
    """A script error fails the test."""
    faults, context = [], browser.new_context(reduced_motion="reduce")
    context.on("weberror", lambda failure: faults.append(failure.error))
    yield context.new_page()
    context.close()
    assert faults == []


def sign_in(page, user, label="Sign in"):
    button(page, label).click()
    page.get_by_label("User").fill(user)
    button(page, "Allow").click()


def test_signing_in_choosing_a_tenant_and_signing_out(page, office, provider):
    server = office()
    server.engine.script = quoting(r"Code (\w\d)")
    page.goto(server.url)
    sign_in(page, "eve")
    assert "prompt" not in provider.authorization
    button(page, "people").click()
    expect(ask(page, "Which code?").locator(".prose")).to_have_text("H1")
    assert page.evaluate("document.cookie") == ""

    other = page.context.new_page()
    other.goto(server.url)
    other.get_by_label("Tenant").select_option("handbook")
    expect(other.get_by_label("Question", exact=True)).to_be_visible()
    page.reload()
    expect(ask(page, "And now?").locator(".prose")).to_have_text("H1")
    expect(ask(other, "Which code?").locator(".prose")).to_have_text("K1")

    (cookie,) = page.context.cookies()
    button(page, "Sign out").click()
    expect(button(page, "Sign in")).to_be_visible()
    assert page.context.cookies() == []
    assert "Which code" not in page.evaluate("JSON.stringify(sessionStorage)")
    copy = {"Cookie": f"{cookie['name']}={cookie['value']}", "X-Cag-Tenant": "people"}
    assert server.ask("?", headers=copy).status_code == 401

    sign_in(page, "zed")
    assert provider.authorization["prompt"] == "login"
    expect(page.get_by_role("alert")).to_contain_text("zed@example.com is in no group")


def test_a_chat_outlasts_its_session_for_the_same_person_only(page, office, provider, tmp_path):
    server = office()
    page.goto(server.url)
    sign_in(page, "ann")
    ask(page, "Something private?")
    for user, turns in [("ann", 1), ("bob", 0)]:
        for tenants in (TENANTS | {"handbook": {}}, TENANTS):
            write_sign_in(tmp_path, provider, tenants)
            server.reload()
        page.reload()
        sign_in(page, user)
        expect(page.get_by_label("Question", exact=True)).to_be_visible()
        expect(page.locator(".turn")).to_have_count(turns)


def test_chats_follow_the_account_and_wait_out_a_dead_database(page, office, monkeypatch):
    server = office()
    titles = chat_titles(page)
    page.goto(server.url)
    sign_in(page, "eve")
    button(page, "people").click()
    ask(page, "Pay?")
    expect(titles).to_have_text(["Pay?"])
    page.get_by_label("Tenant").select_option("handbook")
    expect(page.locator(".chat-rows")).to_contain_text("will appear here")

    with monkeypatch.context() as down:
        down.setattr("cagserver.records.chats.save", lambda *given: 1 / 0)
        ask(page, "Leave?")
        expect(page.locator(".dock")).to_contain_text("This chat is not saved.")
        button(page, "New chat").click()
        button(page, "Previous chat").click()
    button(page, "Save again").click()
    expect(titles).to_have_text(["Leave?"])
    expect(page.locator(".dock .notice")).to_have_count(0)

    button(page, "Sign out").click()
    sign_in(page, "eve")
    button(page, "people").click()
    button(page, "Pay?").click()
    expect(page.locator(".prose")).to_have_text("This is answer number 1.")
    expect(titles).to_have_text(["Pay?"])


def test_an_admin_needs_no_key_and_a_key_still_works(page, office):
    server = office({"a": {"keys": [key_hash("key-a")]}})
    page.goto(server.url)
    sign_in(page, "ops")
    expect(page.get_by_role("heading", name="No documents for this account")).to_be_visible()
    page.get_by_role("link", name="Operator").click()
    expect(page.locator(".figures")).to_be_visible()
    button(page, "Sign out").click()
    expect(page.get_by_label("Admin key", exact=True)).to_be_visible()
    page.get_by_role("link", name="Chat").click()
    button(page, "Use an API key").click()
    page.get_by_label("API key").fill("key-a")
    page.keyboard.press("Enter")
    ask(page, "Hello?")


def test_what_goes_wrong_at_the_provider_is_told_and_signs_nobody_in(page, office, provider):
    server = office()
    page.goto(server.url)

    def is_refused(cause):
        expect(page.get_by_role("alert")).to_contain_text(cause)
        assert "cag_session" not in [cookie["name"] for cookie in page.context.cookies()]
        provider.reset()

    for claim in ("nonce", "aud"):
        provider.id_claims = {claim: "other"}
        sign_in(page, "ann")
        is_refused(f"'{claim}'")
    provider.forger = provider.keys[1]
    sign_in(page, "ann")
    is_refused("bad_signature")

    button(page, "Sign in").click()
    page.get_by_label("User").wait_for()
    page.goto(page.url.replace("state=", "state=x"))
    page.get_by_label("User").fill("ann")
    button(page, "Allow").click()
    is_refused("another browser")

    provider.is_down = True
    button(page, "Sign in").click()
    is_refused("HTTP 503")

    # The keys change between the two halves of a sign-in.
    button(page, "Sign in").click()
    page.get_by_label("User").fill("ann")
    provider.key, attempt = provider.keys[1], page.context.cookies()
    with page.expect_request("**/auth/callback*") as callback:
        button(page, "Allow").click()
    ask(page, "Signed in?")
    provider.is_down = True
    ask(page, "Still?")

    provider.is_down = False
    page.goto("about:blank")  # or the open page notices, and takes the one-time message
    page.context.clear_cookies()
    page.context.add_cookies(attempt)
    page.goto(callback.value.url)
    is_refused("invalid_grant")


def test_another_port_of_the_same_host_cannot_use_the_cookie(page, office, provider):
    server = office()
    page.goto(server.url)
    sign_in(page, "ann")
    ask(page, "Signed in?")
    page.goto(provider.url.replace("localhost", "127.0.0.1") + "/authorization")
    body = '{"messages": [{"role": "user", "content": "Forged?"}]}'
    request = {"method": "POST", "body": body, "mode": "no-cors", "credentials": "include"}
    page.evaluate("(given) => fetch(...given)", [f"{server.url}/v1/chat/completions", request])
    assert len(server.engine.calls) == 1


def test_the_cards_fit_a_phone_and_are_accessible(page, office):
    long = "customer-support-for-europe-and-asia-knowledge-base"
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(office(TENANTS | {long: {"groups": ["hr"]}}).url)
    sign_in(page, "zed")
    expect(page.get_by_role("alert")).to_contain_text("is in no group")
    assert_accessible(page)
    sign_in(page, "eve")
    expect(button(page, long)).to_be_in_viewport(ratio=1)
    assert_accessible(page)


def test_sign_in_begins_once_and_says_when_it_cannot(page, office, provider):
    page.goto(office().url)
    held = []
    page.route("**/auth/sign-in*", lambda route: held.append(route))
    button(page, "Sign in").dblclick()
    page.keyboard.press("Enter")
    expect(button(page, "Sign in")).to_have_attribute("aria-busy", "true")
    provider.is_down = True
    held.pop().continue_()
    expect(page.get_by_role("alert")).to_contain_text("You cannot sign in right now.")
    assert held == []


def test_signing_in_leads_back_to_the_view_that_was_asked_for(page, office):
    server = office()
    page.goto(f"{server.url}/#gaps")
    sign_in(page, "eve")
    button(page, "handbook").click()
    expect(page.get_by_role("heading", name="What the documents lack")).to_be_visible()
    button(page, "Sign out").click()
    button(page, "Sign in").wait_for()
    go(page, "Operator")
    sign_in(page, "ops", "Sign in instead")
    expect(page.locator(".figures")).to_be_visible()


def test_a_sign_in_that_runs_out_says_so(page, office):
    page.goto(office().url)
    sign_in(page, "ann")
    ask(page, "First?")
    expect(chat_titles(page)).to_have_text(["First?"])
    button(page, "New chat").click()
    page.reload()
    for act in (button(page, "First?").click, lambda: send(page, "Second?")):
        expect(chat_titles(page)).to_have_text(["First?"])
        page.wait_for_load_state("networkidle")
        page.context.clear_cookies()
        act()
        expect(page.get_by_role("heading", name="Your sign-in has ended")).to_be_visible()
        sign_in(page, "ann")
        question_box(page).wait_for()
    expect(page.locator(".turn .notice")).to_have_text("Your sign-in ended, so this was not done.")
    button(page, "Try again").click()
    expect(page.locator(".prose")).to_have_text("This is answer number 2.")


def test_changing_the_tenant_takes_the_draft_along_and_no_chat(page, office):
    server = office()
    page.goto(server.url)
    sign_in(page, "eve")
    button(page, "people").click()
    ask(page, "Pay?")
    question_box(page).fill("Leave?")
    held = []
    page.route("**/v1/documents", lambda route: held.append(route), times=1)
    with page.expect_request("**/v1/documents"):
        page.get_by_label("Tenant").select_option("handbook")
    page.keyboard.press("Enter")
    expect(page.locator(".turn")).to_have_count(1)
    held.pop().continue_()
    expect(page.locator(".turn")).to_have_count(0)
    expect(question_box(page)).to_have_value("Leave?")
    ask(page, "Leave?")
    assert ["Pay?" in call.own_text for call in server.engine.calls] == [True, False]


def test_an_admins_documents_follow_the_tenant_that_they_choose(page, office):
    page.goto(office(admin_groups=["hr"]).url)
    sign_in(page, "eve")
    go(page, "Documents")
    expect(page.get_by_label("Documents of")).to_have_value("handbook")
    go(page, "Chat")
    button(page, "people").click()
    question_box(page).wait_for()
    go(page, "Documents")
    expect(button(page, "pay.md")).to_be_visible()
