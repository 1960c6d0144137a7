"""What a person does on the web page."""

from contextlib import contextmanager

import pytest

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect

MARKUP = "<img src=x onerror=alert(1)>"
PHONE = {"viewport": {"width": 320, "height": 640}, "is_mobile": True, "has_touch": True}
LEAST_CONTRAST = """(pairs) => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d");
    const luminance = (colour) => {
        pen.fillStyle = colour;
        pen.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((byte) =>
            byte <= 10 ? byte / 255 / 12.92 : ((byte / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const ratio = ([a, b]) => Math.max(a / b, b / a);
    return Math.min(...pairs.map((pair) => ratio(pair.map(luminance))));
}"""
"""WCAG's ratio, for pairs of CSS colours."""


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def go(page, view):
    page.get_by_role("link", name=view, exact=True).click()


def question_box(page):
    return page.get_by_label("Question", exact=True)


def chat_titles(page):
    return page.locator(".chat-row > :first-child")


def send(page, question):
    question_box(page).fill(question)
    question_box(page).press("Enter")
    return page.locator(".turn").last


def ask(page, question, ending="done"):
    turn = send(page, question)
    expect(turn).to_have_attribute("data-state", ending)
    return turn


def enter_key(page, label, key):
    page.get_by_label(label, exact=True).fill(key)
    page.keyboard.press("Enter")


def operate(visit, server, **options):
    page = visit(server, "#operator", **options)
    enter_key(page, "Admin key", server.admin_key)
    expect(page.locator(".figures")).to_be_visible()
    return page


def answering(server, *steps):
    server.engine.script = lambda call: steps
    return server


@contextmanager
def starting(server, label):
    parts, server.service.parts = server.service.parts, None
    with server.service.progress.step(label):
        yield
    server.service.parts = parts


def assert_accessible(page):
    """No finding that axe-core calls serious or critical."""
    axe = pytest.importorskip("axe_playwright_python.sync_playwright", reason="axe is missing")
    found = [
        (violation["id"], [node["html"] for node in violation["nodes"]])
        for violation in axe.Axe().run(page).response["violations"]
        if violation["impact"] in ("serious", "critical")
    ]
    assert not found, found
