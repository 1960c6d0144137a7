"""How long the web page takes to become usable when it has much to show.

python benchmarks/page.py [CASE...] [--rounds N] [--scale SHARE]   (needs playwright and chromium)
"""

import argparse
import json
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from unittest.mock import patch

import psutil
from launching import ADMIN_KEY, cag, timed
from playwright.sync_api import Page, sync_playwright

from cagserver.keys import key_hash

QUIET = {"semantic": "off", "embedder": "off", "warm_top": 0, "grounding": "off"}
QUIET |= {"mode": "retrieval", "retrieval_tokens": 200, "max_tokens": 2}
KEY = "the benchmark's key"
Step = Callable[[], object]

_WHOLE_DASHBOARD = ".cards:not(:has([aria-busy])) .figures b"
_SHOWS = """async ([selector, least, most]) => {
    const frame = () => new Promise(requestAnimationFrame), deadline = Date.now() + 120_000;
    for (;; await frame()) {
        const count = document.querySelectorAll(selector).length;
        if (count >= least && count <= most) return frame();
        if (Date.now() > deadline) throw new Error(`There are ${count} of ${selector}.`);
    }
}"""
_RATE_DOWN = """async (count) => {
    const { session } = await import("./static/js/session/session.js");
    for (let n = 1; n <= count; n++) {
        const messages = [{ role: "user", content: `What does policy ${n} say?` }];
        const { id } = await session.call("v1/chat/completions", { body: { messages } });
        await session.call("v1/feedback", { body: { id, rating: "down" } });
    }
}"""
_COPY_THE_CHAT = """async (count) => {
    const { database } = await import("./static/js/saved/database.js");
    const [{ turns: [turn], ...chat }] = await database.all();
    const text = "Book **flights** and hotels through the travel desk. ".repeat(10);
    const sources = [1, 2, 3].map((n) => ({ path: `${n}.md`, text, start: 0 }));
    await database.clear();
    await Promise.all(Array.from({ length: count }, (_, n) => {
        const question = `Trip number ${n}?`;
        const one = { ...turn, question, text, cag: { ...turn.cag, sources } };
        const turns = Array.from({ length: 5 }, () => structuredClone(one));
        return database.put({ ...chat, id: `c${n}`, title: question, saved_at: n, turns });
    }));
}"""


def shows(page: Page, selector: str, least: int = 1, most: int = 1_000_000) -> None:
    """Until that many are painted. Playwright's own waits look up to 0.5 s apart."""
    page.evaluate(_SHOWS, [selector, least, most])


def loading(page: Page, view: str, selector: str) -> Step:
    """The whole page is loaded anew, at that view."""

    def load() -> None:
        page.evaluate("(view) => history.replaceState(null, '', view)", view)
        page.reload(wait_until="commit")
        shows(page, selector)

    return load


def enter(page: Page, url: str, key: str) -> None:
    for view, label, given in (("chat", "API key", key), ("operator", "Admin key", ADMIN_KEY)):
        page.goto(f"{url}/#{view}")
        page.get_by_label(label, exact=True).fill(given)
        page.keyboard.press("Enter")
        shows(page, ".gate", 0, 0)


def chats(page: Page, kb: Path, rounds: int, scale: float) -> None:
    """Each has five answers with three sources, and is saved in the browser."""
    count = max(2, round(500 * scale))

    def search() -> None:
        page.get_by_label("Search chats").fill(f"desk number {count - 1}?")
        shows(page, ".chat-row", 1, 1)

    def open_one() -> None:
        page.locator(".chat-row > :first-child").click()
        shows(page, ".turn", 5)

    def leave_it() -> None:
        page.locator(".new-chat").click()
        shows(page, ".turn", 0, 0)

    with cag(kb.parent, kb=kb, **QUIET) as server:
        page.goto(server.client.url)
        page.get_by_label("Question", exact=True).fill("Hotel?")
        page.keyboard.press("Enter")
        shows(page, ".turn[data-state=done]")
        leave_it()
        page.evaluate(_COPY_THE_CHAT, count)
        steps = {"Chat": loading(page, "#chat", ".chat-row"), "search": search}
        report(f"{count} chats", steps | {"open one": open_one, "new chat": leave_it}, rounds)


def documents(page: Page, kb: Path, rounds: int, scale: float) -> None:
    """As an editor, with a gap for every 250 documents."""
    count = max(2, round(5000 * scale))
    for number in range(1, count):
        (kb / f"policy-{number}.md").write_text(f"Policy {number} says little.")

    def find() -> None:
        page.get_by_label("Filter by name").fill(f"policy {count - 1}")
        shows(page, "button.file", 1, 1)

    def read() -> None:
        page.locator("button.file").click()
        shows(page, ".document")

    editor = json.dumps([{"hash": key_hash(KEY), "role": "editor"}])
    with patch.dict(os.environ, CAG_KEYS=editor), cag(kb.parent, kb=kb, **QUIET) as server:
        enter(page, server.client.url, KEY)
        page.evaluate(_RATE_DOWN, max(1, count // 250))
        steps = {
            "Chat": loading(page, "#chat", ".welcome h1"),
            "Gaps": loading(page, "#gaps", ".sheet:has(.wording) .entries li"),
            "Operator": loading(page, "#operator", _WHOLE_DASHBOARD),
            "Documents": loading(page, "#documents", "button.file"),
        }
        report(f"{count} documents", steps | {"filter": find, "open one": read}, rounds)
        with page.expect_response("**/v1/library?*") as poll:
            pass
        print(f"{count} documents, a poll without a change: {len(poll.value.body())} bytes")


def tenants(page: Page, kb: Path, rounds: int, scale: float) -> None:
    count = max(2, round(100 * scale))

    def choose() -> None:
        page.get_by_role("combobox", name="Tenant").select_option("t1")
        shows(page, "[aria-label=Tenants] tbody tr", 1, 1)

    tables: dict[str, dict[str, object]] = {f"t{number}": {"kb": kb} for number in range(count)}
    tables["t0"]["keys"] = [key_hash(KEY)]
    with cag(kb.parent, tenants=tables, **QUIET) as server:
        enter(page, server.client.url, KEY)
        steps = {
            "Chat": loading(page, "#chat", ".welcome h1"),
            "Documents": loading(page, "#documents", ".sheet:has(option) .file"),
            "Operator": loading(page, "#operator", ".figures b"),
            "then its reports": lambda: shows(page, _WHOLE_DASHBOARD),
        }
        report(f"{count} tenants", steps | {"choose one": choose}, rounds)


def cpu_seconds() -> float:
    """Of the server and the browser. Unlike the clock, it means something on a busy machine."""
    return float(sum(sum(each.cpu_times()[:4]) for each in psutil.Process().children(True)))


def report(case: str, steps: dict[str, Step], rounds: int) -> None:
    """The steps run in order, in each round."""
    clock, cpu = defaultdict(list), defaultdict(list)
    for name, step in [*steps.items()] * rounds:
        before = cpu_seconds()
        clock[name].append(timed(step))
        cpu[name].append(cpu_seconds() - before)
    for name, seconds in clock.items():
        print(
            f"{case}, {name}: median {median(seconds):.2f} s, most {max(seconds):.2f} s, "
            f"median CPU {median(cpu[name]):.2f} s"
        )


CASES = {"chats": chats, "documents": documents, "tenants": tenants}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"Of {', '.join(CASES)}. Unset: all.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="Of each case's size.")
    given = parser.parse_args()
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        for name in given.cases or CASES:
            with tempfile.TemporaryDirectory() as scratch, browser.new_page() as page:
                page.set_default_timeout(120_000)
                (kb := Path(scratch, "kb")).mkdir()
                (kb / "travel.md").write_text("The hotel limit is $180 per night.")
                CASES[name](page, kb, given.rounds, given.scale)


if __name__ == "__main__":
    main()
