"""How long the web page takes to become usable when it has much to show.

python benchmarks/page.py [CASE...] [--rounds N] [--scale SHARE]   (needs playwright and chromium)
"""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from launching import ADMIN_KEY, cag, timed
from playwright.sync_api import Page, sync_playwright

QUIET = {"semantic": "off", "embedder": "off", "warm_top": 0, "grounding": "off"}
Steps = dict[str, Callable[[], object]]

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


def chats(page: Page, scratch: Path, rounds: int, scale: float) -> None:
    """Each has five answers with three sources, and is saved in the browser."""
    count, kb = max(2, round(500 * scale)), scratch / "kb"
    kb.mkdir()
    (kb / "travel.md").write_text("The hotel limit is $180 per night.")
    rows = page.locator(".chat-row > :first-child")

    def load() -> None:
        page.reload()
        rows.nth(1).wait_for()

    def search() -> None:
        page.get_by_label("Search chats").fill(f"desk number {count - 1}?")
        rows.nth(1).wait_for(state="detached")

    def open_one() -> None:
        rows.first.click()
        page.locator(".turn").nth(4).wait_for()

    def leave_it() -> None:
        page.locator(".new-chat").click()
        page.locator(".welcome").wait_for()

    with cag(scratch, kb=kb, max_tokens=4, **QUIET) as server:
        page.goto(server.client.url)
        page.get_by_label("Question", exact=True).fill("Hotel?")
        page.keyboard.press("Enter")
        page.locator(".turn[data-state=done]").wait_for()
        leave_it()
        page.evaluate(_COPY_THE_CHAT, count)
        steps = {"load": load, "search": search, "open": open_one, "new chat": leave_it}
        report(f"{count} chats", steps, rounds)


def documents(page: Page, scratch: Path, rounds: int, scale: float) -> None:
    count, kb = max(2, round(5000 * scale)), scratch / "kb"
    kb.mkdir()
    for number in range(count):
        (kb / f"policy-{number}.md").write_text(f"Policy {number} says little.")
    rows = page.locator("tbody .file")

    def load() -> None:
        page.reload()
        rows.nth(1).wait_for()

    def find() -> None:
        page.get_by_label("Filter by name").fill(f"policy {count - 1}")
        rows.nth(1).wait_for(state="detached")

    with cag(scratch, kb=kb, mode="retrieval", **QUIET) as server:
        page.goto(f"{server.client.url}/#documents")
        report(f"{count} documents", {"load": load, "filter": find}, rounds)
        with page.expect_response("**/v1/library?*") as poll:
            pass
        print(f"{count} documents, a poll without a change: {len(poll.value.body())} bytes")


def tenants(page: Page, scratch: Path, rounds: int, scale: float) -> None:
    count, kb = max(2, round(100 * scale)), scratch / "kb"
    kb.mkdir()
    (kb / "travel.md").write_text("The hotel limit is $180 per night.")
    rows = page.locator("tbody b")

    def load() -> None:
        page.reload()
        rows.nth(1).wait_for()

    def choose() -> None:
        page.get_by_role("combobox", name="Tenant").select_option("t1")
        rows.nth(1).wait_for(state="detached")

    tables = {f"t{number}": {"kb": kb} for number in range(count)}
    with cag(scratch, tenants=tables, mode="retrieval", **QUIET) as server:
        page.goto(f"{server.client.url}/#operator")
        page.get_by_label("Admin key", exact=True).fill(ADMIN_KEY)
        page.keyboard.press("Enter")
        rows.first.wait_for()
        report(f"{count} tenants", {"load": load, "choose one": choose}, rounds)


def report(case: str, steps: Steps, rounds: int) -> None:
    """The steps run in order, in each round."""
    measured = [{name: timed(step) for name, step in steps.items()} for _ in range(rounds)]
    for name in steps:
        seconds = [each[name] for each in measured]
        print(
            f"{case}, {name}: median {statistics.median(seconds):.2f} s, most {max(seconds):.2f} s"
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
                CASES[name](page, Path(scratch), given.rounds, given.scale)


if __name__ == "__main__":
    main()
