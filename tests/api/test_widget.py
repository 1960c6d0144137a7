"""The public widget, in headless Chromium, on a site of another origin."""

import html
import random
import re
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cagserver.auth import public
from cagserver.errors import Unavailable
from support.judging import agreeing_engine
from support.keys import entry, write_keys
from support.page import (
    LEAST_CONTRAST,
    MARKUP,
    answering,
    ask,
    assert_accessible,
    button,
    expect,
)
from support.servers import InProcess, write_files

RETURNS = "Returns are free within 30 days."
SHIPPING = "Shipping costs $5 per order."
DOCUMENTS = {
    "returns.md": f"---\ntitle: Returns\nurl: https://help.example/returns\n---\n{RETURNS}",
    "shipping.md": f"# Shipping\n\n{SHIPPING}",
}
PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}
HOSTILE_STYLE = """
    html { font-size: 5px; direction: rtl; }
    body { transform: scale(0.5); overflow: hidden; height: 10px; }
    * { color: red !important; letter-spacing: 9px !important; font: 40px serif !important;
        --ink: red !important; --brand: red !important; }
    body > * { visibility: hidden !important; opacity: 0.1 !important; }
    body > ::before { content: "x" !important; display: block !important; }
    div, button, dialog { display: none !important; }
"""


class SitePage(BaseHTTPRequestHandler):
    def do_GET(self):
        body, policy = self.server.page
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Security-Policy", policy)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), SitePage) as site:
        site.url = f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=partial(site.serve_forever, 0.05), daemon=True).start()
        yield site
        site.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, site):
    folder = tmp_path_factory.mktemp("shop")
    write_files(folder / "kb", DOCUMENTS)
    write_keys(
        folder,
        entry("site", role="public", rate="1000/minute", origins=[site.url]),
        entry("scarce", role="public", rate="1/hour", origins=[site.url]),
        entry("another", role="public", origins=["https://another.example"]),
    )
    server = InProcess(folder, agreeing_engine())
    yield server
    server.stop()


@pytest.fixture
def visit(browser, site, server):
    """Under the strictest policy that the docs allow. A violation or a script error fails."""
    contexts, faults = [], []
    answering(server, RETURNS)

    def open_site(server=server, style="", window=None, origin=site.url, nonce=True, **data):
        scripts = "'nonce-n'" if nonce else server.url
        attributes = {"key": "site", "name": "Acme"} | data
        given = " ".join(f'data-{name}="{html.escape(text)}"' for name, text in attributes.items())
        site.page = (
            '<!doctype html><html lang="en"><title>Shop</title>'
            '<meta name="viewport" content="width=device-width">'
            f'<script nonce="n" src="{server.url}/widget.js" {given}></script>'
            f'<style nonce="s">{style}</style><h1>Shop</h1><p class="notice">Sale</p>',
            f"default-src 'none'; script-src {scripts}; connect-src {server.url}; "
            "style-src 'nonce-s'; img-src 'self'; require-trusted-types-for 'script'",
        )
        context = browser.new_context(reduced_motion="reduce", **window or {})
        contexts.append(context)
        context.on("weberror", lambda failure: faults.append(failure.error))
        context.on("console", lambda line: "Content Sec" in line.text and faults.append(line.text))
        page = context.new_page()
        page.goto(origin)
        return page

    yield open_site
    for context in contexts:
        context.close()
    assert faults == []


def opened(page):
    button(page, "Chat with Acme").click()
    expect(page.get_by_role("dialog", name="Chat with Acme")).to_be_visible()
    return page


def test_a_visitor_gets_an_answer_with_its_sources(visit, server):
    page = opened(visit(window=PHONE, nonce=False))
    assert page.get_by_role("dialog").bounding_box() == {"x": 0, "y": 0} | PHONE["viewport"]
    expect(page.locator(".footnote")).to_contain_text("are kept for up to 30 days.")
    answering(server, f"{RETURNS} {SHIPPING} Pigs cost $7.")
    turn = ask(page, "What do returns and shipping cost?")
    expect(turn.locator(".prose")).to_have_text(f"{RETURNS} {SHIPPING}")
    expect(turn.get_by_role("link")).to_have_attribute("href", "https://help.example/returns")

    button(page, "Source 1: Returns").click()
    expect(turn.locator(".passage mark")).to_have_text(RETURNS)
    turn.locator("button.source").click()
    expect(turn.locator(".passage blockquote")).to_contain_text(SHIPPING)
    expect(turn.locator(".passage")).not_to_contain_text("#")
    assert_accessible(page)

    answering(server, "Pigs cost $7.")
    expect(ask(page, "What do pigs cost?").locator(".verdict")).to_have_text("Not in the documents")
    page.goto(page.url + "another/page")
    expect(opened(page).locator(".turn")).to_have_count(2)


def test_the_notice_gives_the_longer_of_the_two_times(visit, server):
    times = [(0, 0), (0, 60), (0, 86_400), (0.5, 0), (1, 200_000), (7, 86_400)]
    said = visit(nonce=False).evaluate(
        """async ([url, times]) => {
            const { keptFor } = await import(`${url}/static/js/chat/privacy.js`);
            return times.map(([d, s]) => keptFor({ record_days: d, cache_seconds: s }));
        }""",
        [server.url, times],
    )
    assert said == [
        f"Questions and answers are {each}."
        for each in ["not kept"]
        + [f"kept for up to {t}" for t in ("1 hour", "1 day", "12 hours", "3 days", "7 days")]
    ]


def test_a_rating_and_its_comment_are_recorded(visit, server):
    def recorded():
        [entry] = [e for e in server.admin("log").json()["entries"] if e["question"] == question]
        return entry["rating"], entry["comment"]

    page, question = opened(visit()), "May I return socks?"
    turn = ask(page, question)
    page.route("**/feedback", lambda route: route.abort(), times=1)
    button(page, "Good answer").click()
    expect(turn.locator(".notice")).to_contain_text("Your feedback was not saved.")
    expect(button(page, "Good answer")).to_have_attribute("aria-pressed", "false")

    button(page, "Bad answer").click()
    expect(button(page, "Bad answer")).to_have_attribute("aria-pressed", "true")
    assert recorded()[0] == "down"
    page.get_by_label("Comment", exact=True).fill("It is 60 days.")
    page.keyboard.press("Enter")
    expect(button(page, "Send comment")).to_have_count(0)
    assert recorded() == ("down", "It is 60 days.")


def test_only_the_bubble_loads_at_first_and_all_is_under_50_kb(visit, server):
    page = visit(color="red", questions="A?")
    loaded = "performance.getEntriesByType('resource').map((entry) => entry.name)"
    loaded += ".filter((name) => !name.endsWith('favicon.ico'))"
    assert page.evaluate(loaded) == [f"{server.url}/widget.js"]
    files = [server.http.get(url) for url in opened(page).evaluate(loaded)]
    assert len(files) > 10
    assert sum(int(file.headers["content-length"]) for file in files) < 50_000
    again = server.http.get("/widget.js", headers={"If-None-Match": files[0].headers["etag"]})
    assert again.status_code == 304
    plain = server.http.get("/widget.js", headers={"Accept-Encoding": "identity"})
    assert (plain.text, plain.headers.get("content-encoding")) == (files[0].text, None)


def test_the_tenant_gives_the_brand_that_the_tag_leaves_out(visit, serve, site, tmp_path):
    write_keys(tmp_path, entry("site", role="public", rate="1/hour", origins=[site.url]))
    brand = {"brand_name": "Other", "brand_color": "#c00", "suggested_questions": ["Why?"]}
    page = opened(visit(serve(**brand)))
    expect(page.locator(".bubble")).to_have_css("background-color", "rgb(204, 0, 0)")
    button(page, "Why?").click()
    expect(page.locator(".turn")).to_have_attribute("data-state", "done")


def test_the_site_and_the_widget_do_not_style_each_other(visit):
    styles = """(elements) => elements.map((element) => {
        const style = getComputedStyle(element);
        return [...style].map((name) => `${name}: ${style.getPropertyValue(name)}`).join("\\n");
    })"""
    plain, hostile = (opened(visit(style=style, questions="A?")) for style in ("", HOSTILE_STYLE))
    inside = [page.locator(".widget, .widget *").evaluate_all(styles) for page in (plain, hostile)]
    assert set("\n".join(inside[0]).splitlines()) == set("\n".join(inside[1]).splitlines())
    assert len({str(page.get_by_role("dialog").bounding_box()) for page in (plain, hostile)}) == 1

    outside = plain.locator("html, body, body > h1, body > p")
    with_widget = outside.evaluate_all(styles)
    plain.evaluate("document.querySelector('cag-widget').remove()")
    assert outside.evaluate_all(styles) == with_widget


def test_the_keyboard_is_enough_and_keys_do_not_reach_the_site(visit):
    page = visit()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Question", exact=True)).to_be_focused()
    expect(button(page, "Chat with Acme")).to_have_attribute("aria-expanded", "true")
    page.evaluate("document.addEventListener('keydown', (event) => event.preventDefault())")
    page.keyboard.type("Free returns?\n")
    expect(page.get_by_role("status").last).to_have_text(RETURNS)
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(button(page, "Chat with Acme")).to_be_focused()
    expect(button(page, "Chat with Acme")).to_have_attribute("aria-expanded", "false")


def test_any_colour_is_readable_and_attributes_stay_text(visit, server):
    words = {"greeting": MARKUP, "notice": MARKUP, "questions": f"{MARKUP}|B?"}
    page = opened(visit(color="gold", theme="dark", position="left", **words))
    expect(page.get_by_role("dialog")).to_have_css("color-scheme", "dark")
    assert page.get_by_role("dialog").bounding_box()["x"] == 16
    expect(page.locator(".panel-head")).to_have_css("background-color", "rgb(255, 215, 0)")
    expect(page.locator(".welcome h1, .suggestion")).to_have_text([MARKUP, MARKUP, "B?"])
    expect(page.locator(".footnote")).to_contain_text(MARKUP)

    chance = random.Random(17)
    colours = ["white", "#000", "#777", "oklch(90% 0.4 140)", "#f008", "nonsense", "red; top: 0"]
    colours += ["var(--unset)", "color(srgb none 1 none)"]
    colours += [f"#{chance.randbytes(3).hex()}" for _ in range(15)]
    looks = page.evaluate(
        """async ([src, colours]) => {
            const root = () => document.querySelector("cag-widget").shadowRoot;
            const [looks, sheets] = [[], [...root().adoptedStyleSheets]];
            for (const color of colours) {
                root().host.remove();
                const script = document.createElement("script");
                Object.assign(script.dataset, { key: "site", name: "A", questions: "A?", color });
                window.policy ??= trustedTypes.createPolicy("test", { createScriptURL: String });
                Object.assign(script, { nonce: "n", src: policy.createScriptURL(src) });
                await new Promise((done) => (document.head.appendChild(script).onload = done));
                root().adoptedStyleSheets = sheets;
                const bubble = root().querySelector("button"), style = getComputedStyle(bubble);
                looks.push([style.backgroundColor, style.color]);
                for (const colorScheme of ["light", "dark"]) {
                    const [color, background] = ["var(--accent)", "var(--sunken)"];
                    Object.assign(bubble.style, { colorScheme, color, background });
                    looks.push([style.backgroundColor, style.color]);
                }
            }
            return looks;
        }""",
        [f"{server.url}/widget.js", colours],
    )
    assert all(len({pair[side] for pair in looks}) > 20 for side in (0, 1))
    assert page.evaluate(LEAST_CONTRAST, looks) >= 4.5


def test_a_long_chat_keeps_within_the_public_bounds(visit, server):
    page = opened(visit())
    chance = random.Random(3)
    chats = [
        [(chance.randint(1, min(most, 2000)), chance.randint(1, most)) for _ in range(count)]
        for most in (20, 900, 9000)
        for count in range(1, 14)
    ]
    recalled = page.evaluate(
        """async ([src, chats]) => {
            const { recall } = await import(src);
            const turn = ([q, a]) => ({ question: "é".repeat(q), text: "😀".repeat(a) });
            return chats.map((chat) => recall(chat.map(turn)).map((each) =>
                [[...each.question].length, [...each.text].length]));
        }""",
        [f"{server.url}/static/js/widget/public.js", chats],
    )
    for chat, kept in zip(chats, recalled, strict=True):
        assert kept[-1][0] == chat[-1][0]
        assert kept[:-1] == [list(turn) for turn in chat[-len(kept) : -1]]
    assert max(2 * len(kept) for kept in recalled) == public.MOST_EARLIER_MESSAGES
    assert max(sum(map(sum, kept)) for kept in recalled) == public.MOST_EARLIER_CHARACTERS

    longest = "Are returns free? ".ljust(public.MOST_QUESTION_CHARACTERS, "x")
    for _ in range(4):
        ask(page, longest)
    ask(page, longest + "x")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(
        "Shorten it by 1 character."
    )
    expect(page.get_by_label("Question", exact=True)).to_have_value(longest + "x")
    expect(page.locator(".turn")).to_have_count(4)


def test_each_refusal_is_put_in_a_visitors_words(visit, server, site):
    page = opened(visit(key="scarce"))
    ask(page, "Are returns free?")
    expect(ask(page, "Really?", "failed")).to_contain_text(re.compile(r"too many.*in \d+ minutes"))

    elsewhere = site.url.replace("127.0.0.1", "localhost")
    for where, words in [
        ({"key": "wrong"}, "its key is not accepted"),
        ({"key": "another"}, f"origins must include {site.url}."),
        ({"origin": elsewhere}, f"origins must include {elsewhere}."),
    ]:
        expect(ask(opened(visit(**where)), "Are returns free?", "failed")).to_contain_text(words)

    page = opened(visit())
    answering(server, Unavailable("The engine is restarting."))
    turn = ask(page, "Can I return a gift?", "failed")
    expect(turn.locator(".notice")).to_have_text(
        "The chat cannot answer right now. Try again soon."
    )
    answering(server, RETURNS)
    page.route("**/completions", lambda route: route.abort(), times=1)
    button(page, "Try again").click()
    expect(turn).to_contain_text("The connection was lost.")
    button(page, "Try again").click()
    expect(turn).to_have_attribute("data-state", "done")


def test_a_server_that_is_down_is_named_before_and_after_opening(visit, serve, site, tmp_path):
    write_keys(tmp_path, entry("site", role="public", origins=[site.url]))
    server = serve()
    page = visit(server)
    page.route("**/panel.js", lambda route: route.abort(), times=1)
    button(page, "Chat with Acme").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    opened(page)
    server.stop()
    expect(ask(page, "Anyone there?", "failed")).to_contain_text("cannot be reached")
