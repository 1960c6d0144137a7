"""Each interface at a usual size and at ten times that: documents, tenants and connections.

    python benchmarks/scale.py KB QUESTIONS.jsonl

The large corpora are KB's sentences, shuffled into documents of about 1,000 tokens.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from launching import ADMIN_KEY, cag, timed

from cagserver.documents.question_files import read_questions
from cagserver.keys import key_hash

CAG = Path(sys.executable).with_name("cag")


def write_corpus(folder: Path, sentences: list[str], documents: int) -> None:
    rng = random.Random(documents)
    folder.mkdir(parents=True)
    for number in range(documents):
        paragraphs = [" ".join(rng.choices(sentences, k=5)) for _ in range(6)]
        (folder / f"{number}.md").write_text("\n\n".join([f"# Note {number}", *paragraphs]))


def call(port: int, path: str, body: Any = None, key: str = "none") -> None:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, data, {"Authorization": f"Bearer {key}"})
        response = connection.getresponse()
        assert (text := response.read()) and response.status == 200, text


def command(home: Path, *args: str) -> float:
    return timed(subprocess.run, [CAG, *args], cwd=home, capture_output=True, check=True)


def documents(home: Path, sentences: list[str], questions: list[str], count: int) -> None:
    write_corpus(home / "kb", sentences, count)
    with cag(home, watch=False) as server:
        first = server.start_seconds + server.ask(questions[0], max_tokens=16).seconds
        searches = sorted(
            timed(call, server.port, "/v1/search", {"query": each}) for each in questions[1:101]
        )
        (home / "kb/0.md").write_text("# Note\n\nThe door code is 4821.")
        figures = {
            "first answer, s": first,
            "search median, ms": 1000 * searches[50],
            "search p95, ms": 1000 * searches[95],
            "reload of an edit, s": command(home, "reload"),
            "list of documents, ms": 1000 * timed(call, server.port, "/v1/documents"),
            "cag status, s": command(home, "status"),
            "resident, MB": server.resident_mb(),
        }
        tokens = server.tenant()["tokens"]
    show(
        f"{count:,} documents, {tokens:,} tokens",
        figures | {"cag check, s": command(home, "check")},
    )


def tenants(home: Path, count: int) -> None:
    for number in range(count):
        (home / f"kb{number}").mkdir(parents=True)
        (home / f"kb{number}/a.md").write_text(f"The door code is {1000 + number}.")
    tables = {f"t{n}": {"kb": f"kb{n}", "keys": [key_hash(f"key{n}")]} for n in range(count)}
    with cag(home, tenants=tables, embedder="off", semantic="off") as server:

        def ask(number: int) -> float:
            body = {"messages": [{"role": "user", "content": "What is the door code?"}]}
            key = f"key{number % count}"
            return timed(call, server.port, "/v1/chat/completions", body | {"max_tokens": 12}, key)

        with ThreadPoolExecutor(256) as pool:
            burst = timed(lambda: list(pool.map(ask, range(256))))
        figures = {
            "start, s": server.start_seconds,
            "256 connections at once, s": burst,
            "exact hit, ms": 1000 * statistics.median(map(ask, range(200))),
            "cag reload, s": command(home, "reload"),
            "cag status, s": command(home, "status"),
            "resident, MB": server.resident_mb(),
        }
    show(f"{count} tenants", figures)


def neighbour(home: Path, sentences: list[str]) -> None:
    """A small tenant's edits and changes of key, alone and while another loads 2,000 documents."""
    write_corpus(home / "next", sentences, 2000)
    for name in ("small", "large"):
        write_corpus(home / name, sentences, 1)
    tables = {name: {"kb": name, "keys": [key_hash(f"{name}0")]} for name in ("small", "large")}
    with cag(home, tenants=tables, embedder="off", semantic="off", watch=False) as server:
        numbers, config = itertools.count(1), home / "cag.toml"
        settings = config.read_text()

        def reload(tenant: str) -> float:
            return timed(call, server.port, "/admin/reload", {"tenant": tenant}, ADMIN_KEY)

        def change() -> tuple[float, float]:
            (home / "small/code.md").write_text(f"The door code is {(number := next(numbers))}.")
            edit = reload("small")
            config.write_text(settings.replace(key_hash("small0"), key_hash(f"small{number}")))
            return edit, reload("small")

        alone, beside = [change() for _ in range(10)], []
        shutil.copytree(home / "next", home / "large", dirs_exist_ok=True)
        with ThreadPoolExecutor() as pool:
            loading = pool.submit(reload, "large")
            while not loading.done():
                beside.append(change())
    figures = {"the large load, s": loading.result()}
    for when, times in (("alone", alone), ("beside it", beside)):
        for what, seconds in zip(("edit", "revocation"), zip(*times, strict=True), strict=True):
            figures[f"{what} {when}, ms"] = 1000 * statistics.median(seconds)
    show("A small tenant beside a large one", figures)


def show(title: str, figures: dict[str, float]) -> None:
    print(title, *(f"  {name:<28}{value:>10,.2f}" for name, value in figures.items()), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kb", type=Path)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--neighbour", action="store_true", help="only the last measurement")
    given = parser.parse_args()
    text = " ".join(path.read_text() for path in sorted(given.kb.rglob("*.md")))
    sentences = [each for each in re.split(r"(?<=\.)\s+", text) if "#" not in each]
    with tempfile.TemporaryDirectory() as folder:
        for count in () if given.neighbour else (200, 2000):
            documents(Path(folder, f"d{count}"), sentences, read_questions(given.questions), count)
        for count in () if given.neighbour else (10, 100):
            tenants(Path(folder, f"t{count}"), count)
        neighbour(Path(folder, "neighbour"), sentences)


if __name__ == "__main__":
    main()
