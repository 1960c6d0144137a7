"""Every interface and feature of one server with default settings, timed as a user meets it.

    python benchmarks/interfaces.py KB QUESTIONS.jsonl [--model NAME]   (needs chromium)

Reloads, syncs and uploads are in lifecycle.py and connectors.py.
"""

import argparse
import http.client
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from launching import TINY_MODEL, Cag, cag, free_port, running, timed, wait_for
from playwright.sync_api import Page, sync_playwright
from serving import distinct_questions

from cagserver.api.client import Client, fetch_reply
from cagserver.keys import key_hash

Ask = Callable[[str], float]
"""It gives the seconds until the answer is whole."""

READER, STRICT, PUBLIC = "reader-key", "strict-key", "public-key"
SAMPLES = 3
MAX_TOKENS = 32
SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": SCHEMA}}]
FEATURES: dict[str, dict[str, Any]] = {
    "The default": {},
    "No focus passages": {"cag": {"focus_tokens": 0}},
    "A JSON Schema": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    },
    "A tool on offer": {"tools": TOOLS},
    "Retrieval mode": {"cag": {"mode": "retrieval"}},
}
SEND = """async (box) => {
    const began = performance.now();
    box.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
    do await new Promise(requestAnimationFrame);
    while (!box.getRootNode().querySelector(".turn[data-state=done]"));
    return (performance.now() - began) / 1000;
}"""


def post(server: Cag, path: str, body: dict[str, Any]) -> None:
    headers = {"Authorization": f"Bearer {READER}", "Content-Type": "application/json"}
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", path, json.dumps(body), headers | {"Accept": "application/json"})
        response = connection.getresponse()
        reply = response.read()
        assert response.status == 200 and b'"isError":true' not in reply, reply


def over_http(server: Cag) -> dict[str, Ask]:
    def ask(path: str, field: str, stream: bool, question: str) -> None:
        turns = [{"role": "user", "content": question}]
        limit = {"max_tokens": MAX_TOKENS} if path == "/v1/messages" else {}
        post(server, path, {"model": "any", field: turns, "stream": stream} | limit)

    def over_mcp(question: str) -> None:
        call = {"name": "ask", "arguments": {"question": question}}
        post(server, "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call})

    routes = {
        "Chat": ("/v1/chat/completions", "messages"),
        "Responses": ("/v1/responses", "input"),
        "Messages": ("/v1/messages", "messages"),
    }
    return {
        name + ", streamed" * stream: partial(timed, ask, *route, stream)
        for name, route in routes.items()
        for stream in (False, True)
    } | {"MCP": partial(timed, over_mcp)}


def by_command(server: Cag, question: str) -> None:
    command = [sys.executable, "-m", "cagserver", "ask", "--url", server.client.url, question]
    subprocess.run(
        command, env=os.environ | {"CAG_API_KEY": READER}, capture_output=True, check=True
    )


def in_page(page: Page, question: str) -> float:
    page.get_by_role("button", name="New chat").first.dispatch_event("click")
    page.get_by_label("Question", exact=True).fill(question)
    seconds: float = page.get_by_label("Question", exact=True).evaluate(SEND)
    return seconds


@contextmanager
def in_browser(server: Cag, home: Path, port: int) -> Iterator[dict[str, Ask]]:
    (site := home / "site").mkdir()
    tag = f'<script src="{server.client.url}/widget.js" data-key="{PUBLIC}"></script>'
    (site / "index.html").write_text(f"<!doctype html>{tag}")
    serving = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", port]
    with running(serving, cwd=site) as process, sync_playwright() as playwright:
        wait_for(port, "/", process)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, widget = browser.new_page(), browser.new_page()
        page.goto(server.client.url)
        page.get_by_label("API key", exact=True).fill(READER)
        page.keyboard.press("Enter")
        widget.goto(f"http://127.0.0.1:{port}")
        widget.get_by_role("button").click()
        yield {"Page": partial(in_page, page), "Widget": partial(in_page, widget)}


def time_interfaces(server: Cag, asks: dict[str, Ask], questions: Iterator[str]) -> None:
    """All get the same question, whose KV is then warm, so that only the interfaces differ."""

    def is_cached(question: str) -> bool:
        return [server.ask(question, "") for _ in range(2)][1].cag["cache"] == "exact"

    def uncached(ask: Ask) -> float:
        server.client.admin("purge", {})
        server.ask(question)
        return ask(question)

    question = next(filter(is_cached, questions))
    print(f"{'Whole answer, ms':24}{'new':>8}{'cached':>8}")
    for name, ask in asks.items():
        ask(question)
        new = statistics.median(uncached(ask) for _ in range(SAMPLES))
        cached = statistics.median(ask(question) for _ in range(3 * SAMPLES))
        print(f"{name:24}{1000 * new:8.0f}{1000 * cached:8.1f}", flush=True)


def time_features(server: Cag, kb: Path, questions: Iterator[str]) -> None:
    def report(name: str, ask: Callable[[str], Any]) -> None:
        server.client.admin("purge", {})  # and with it the KV of earlier turns
        replies = list(map(ask, asked))
        first = statistics.median(each.first_token_seconds or each.seconds for each in replies)
        whole = statistics.median(each.seconds for each in replies)
        print(f"{name:24}{1000 * first:8.0f}{1000 * whole:8.0f}", flush=True)

    def strictly(question: str) -> Any:
        strict = Client(server.client.url, None, None, api_key=STRICT)
        return fetch_reply(
            strict, {"messages": [{"role": "user", "content": question}]}, "no-store"
        )

    asked, turns = list(islice(questions, SAMPLES)), []
    for question in islice(questions, 9):
        turns.append({"role": "user", "content": question})
        turns.append({"role": "assistant", "content": server.ask(turns).answer})
    pasted = " ".join(max(kb.glob("*.md"), key=os.path.getsize).read_text("utf-8").split()[:500])

    def tenth(question: str) -> Any:
        server.ask(turns[:-1])
        return server.ask([*turns, {"role": "user", "content": question}])

    print(f"{'Streamed chat, ms':24}{'first':>8}{'whole':>8}")
    for name, fields in FEATURES.items():
        report(name, partial(server.ask, **fields))
    report("Strict grounding", strictly)
    report("A tenth turn", tenth)
    report("500 words pasted", lambda question: server.ask(f"{pasted}\n\n{question}"))
    search = statistics.median(timed(post, server, "/v1/search", {"query": q}) for q in asked)
    print(f"{'Search':32}{1000 * search:8.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kb", type=Path)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default=TINY_MODEL)
    options = parser.parse_args()
    kb, port = options.kb.absolute(), free_port()
    questions = distinct_questions(options.questions, {each.name for each in kb.iterdir()})
    public = {"hash": key_hash(PUBLIC), "role": "public", "rate": "1000/minute"}
    public["origins"] = [f"http://127.0.0.1:{port}"]
    tenants = {
        "usual": {"kb": kb, "keys": [key_hash(READER), public]},
        "strict": {"kb": kb, "keys": [key_hash(STRICT)], "grounding": "strict"},
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        cag(Path(folder), model=options.model, max_tokens=MAX_TOKENS, tenants=tenants) as server,
    ):
        server.client = Client(server.client.url, Path(folder, "cag.toml"), None, api_key=READER)
        time_features(server, kb, questions)
        with in_browser(server, Path(folder), port) as pages:
            asks = over_http(server) | {"cag ask": partial(timed, by_command, server)} | pages
            time_interfaces(server, asks, questions)


if __name__ == "__main__":
    main()
