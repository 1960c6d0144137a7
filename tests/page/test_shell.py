"""The page's files, and what holds for every view."""

import itertools
import re

from support.keys import bearer
from support.page import (
    LEAST_CONTRAST,
    MARKUP,
    PHONE,
    answering,
    ask,
    button,
    enter_key,
    expect,
    go,
    question_box,
)
from support.servers import write_files, write_tenants

ACCENTS_AND_BACKGROUNDS = """(colours) => colours.flatMap((colour) => {
    document.documentElement.style.setProperty("--brand", colour);
    const [accent, ...behind] = ["--accent", "--page", "--sunken", "--on-accent"].map((name) => {
        document.body.style.color = `var(${name})`;
        return getComputedStyle(document.body).color;
    });
    return behind.map((background) => [accent, background]);
})"""


def test_the_files_need_no_key_and_carry_a_strict_policy(serve):
    server = serve(api_key="key-of-the-only-tenant")
    page = server.http.get("/")
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert not re.search(r"unsafe|\*|https?:|data:", policy)

    script = server.http.get("/static/js/main.js")
    assert "javascript" in script.headers["content-type"]
    again = server.http.get("/static/js/main.js", headers={"If-None-Match": script.headers["etag"]})
    assert (again.status_code, again.headers["cache-control"]) == (304, "no-cache")

    for path in ("nothing.js", "js", "..%2Fpage.py", "%2Fetc%2Fpasswd", "a%00b", "a" * 5000):
        assert server.http.get(f"/static/{path}").json()["error"]["code"] == "not_found"


def test_a_later_visit_asks_for_no_file_unless_it_has_changed(visit, serve):
    server = serve()
    page = visit(server)
    question_box(page).wait_for()
    page.reload()
    question_box(page).wait_for()
    loaded = page.evaluate("performance.getEntriesByType('resource').map((each) => each.toJSON())")
    files = [each for each in loaded if "/static/" in each["name"]]
    assert len(files) > 50
    assert [each["name"] for each in files if each["transferSize"]] == []
    outdated = server.http.get("/static/js/main.js?v=of-another-release")
    assert outdated.headers["cache-control"] == "no-cache"


def test_every_view_works_under_a_sub_path_and_fits_a_phone(visit, serve, kb):
    long = "unbroken" * 25
    write_files(kb, {f"{long}.md": f"# {long}\n\nThe {long} hotel is large."})
    wide = f"The {long} hotel is large.\n\n|{long}|b|\n|-|-|\n|1|2|\n\n```\n{long}\n```"
    server = answering(serve(), wide)
    page = visit(server, under="/team/handbook/", **PHONE)

    def assert_fits():
        frames = page.locator("html, .view, .scroller, .reader-body")
        assert not any(frames.evaluate_all("(all) => all.map((e) => e.scrollWidth > 320)"))

    expect(page.locator(".offered")).to_be_visible()
    assert_fits()
    ask(page, f"Is the {long} hotel large?").locator(".source").first.click()
    expect(page.locator("dialog mark")).to_be_visible()
    assert_fits()
    button(page, "Close").click()
    go(page, "Documents")
    expect(page.locator("tbody tr")).to_have_count(3)
    assert_fits()
    go(page, "Operator")
    enter_key(page, "Admin key", server.admin_key)
    expect(page.locator(".asked bdi")).to_have_count(1)
    assert_fits()


def test_the_company_gives_its_name_colour_and_questions(visit, serve, tmp_path):
    own = {"brand_name": MARKUP, "brand_color": "#fd0", "suggested_questions": ["Is it, then?"]}
    write_tenants(tmp_path, {"a": own, "b": {}})
    config = tmp_path / "cag.toml"
    config.write_text(f'brand_name = "Acme"\n{config.read_text()}')
    server = serve()
    others = [server.http.get("/brand", headers=bearer(key)).json() for key in ("x", "key-b")]
    assert others == [{"name": "Acme", "color": None} | more for more in ({}, {"questions": []})]
    page = visit(server)
    expect(page).to_have_title("Chat · Acme")
    enter_key(page, "API key", "key-a")
    expect(page.locator(".brand-name")).to_have_text(MARKUP)
    button(page, "Is it, then?").click()
    expect(page.locator(".question")).to_have_text("Is it, then?")

    colours = ["#" + "".join(digits) for digits in itertools.product("048cf", repeat=3)]
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        pairs = page.evaluate(ACCENTS_AND_BACKGROUNDS, colours)
        assert page.evaluate(LEAST_CONTRAST, pairs) >= 4.5


def test_the_keyboard_is_enough_and_the_theme_is_remembered(visit, serve):
    page = visit(serve(), color_scheme="light")
    expect(question_box(page)).to_be_focused()
    for key in ("A", "Shift+Enter", "B", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#announcer")).to_have_text("This is answer number 1.")
    assert page.locator(".question").text_content() == "A\nB"
    page.keyboard.press("Shift+Tab")
    expect(button(page, "Regenerate")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#announcer")).to_have_text("This is answer number 2.")
    expect(question_box(page)).to_be_focused()

    button(page, "Switch light and dark").press("Enter")
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
