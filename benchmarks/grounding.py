"""Right answers and verdicts by default, beside the bare corpus and retrieval.

    python benchmarks/grounding.py DATA OUT.jsonl --asked A.md B.md C.md --beside D.md E.md

DATA holds squad/, unanswerable.jsonl and handbook/. The corpus is the named articles, and the
handbook's documents that handbook-questions.jsonl asks about; those questions are model-written.
Replies are added to OUT as they come, and a second run goes on from there.
"""

import argparse
import json
import random
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from launching import Cag, cag

from cagserver.cli.grading import is_right

COUNTS = {"answerable": 100, "near miss": 30, "other subject": 100}
WAYS = {"default": {}, "bare": {"focus_tokens": 0}, "retrieval": {"mode": "retrieval"}}
"""The last two run without grounding, on the answerable questions."""
MAX_TOKENS = 64


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def prepare(data: Path, asked: list[str], beside: list[str], kb: Path) -> list[dict]:
    """Copies the documents, and returns the questions with their kinds, shuffled."""
    handbook = read_lines(Path(__file__).with_name("handbook-questions.jsonl"))
    kb.mkdir(parents=True, exist_ok=True)
    for path in {data / "handbook/kb" / row["document"] for row in handbook}:
        shutil.copy(path, kb)
    for article in asked + beside:
        shutil.copy(data / "squad/kb" / article, kb)
    squad, chance = read_lines(data / "squad/questions.jsonl"), random.Random(0)
    own = [r for r in squad + read_lines(data / "unanswerable.jsonl") if r["document"] in asked]
    chance.shuffle(own)
    others = [r | {"answers": []} for r in squad if r["document"] not in asked + beside]
    kinds = {
        "answerable": [row for row in handbook + own if row["answers"]],
        "near miss": [row for row in handbook + own if not row["answers"]],
        "other subject": chance.sample(others, len(others)),
    }
    rows = [row | {"kind": kind} for kind, count in COUNTS.items() for row in kinds[kind][:count]]
    chance.shuffle(rows)
    return rows


def ask_all(server: Cag, way: str, rows: list[dict], out: Path, clients: int) -> None:
    done = {row["question"] for row in read_lines(out) if row["way"] == way}
    rows = [r for r in rows if r["question"] not in done and (r["answers"] or way == "default")]
    with ThreadPoolExecutor(clients) as pool:
        pending = {
            pool.submit(server.ask, row["question"], max_tokens=MAX_TOKENS, cag=WAYS[way]): row
            for row in rows
        }
        for future in as_completed(pending):
            row, reply = pending[future], future.result()
            kept = {name: row[name] for name in ("kind", "question", "answers")}
            kept |= {"way": way, "answer": reply.answer, "cag": reply.cag, "usage": reply.usage}
            with out.open("a", encoding="utf-8") as file:
                print(json.dumps(kept), file=file)


def report(rows: list[dict]) -> None:
    groups: dict[tuple[str, str], Counter[str]] = {}
    for row in rows:
        name, verdict = row["kind"], row["cag"]["verdict"]
        if row["answers"]:
            right = is_right(row["answer"], row["answers"], row["question"])
            name += ", right" if right and verdict != "declined" else ", not right"
        groups.setdefault((row["way"], name), Counter())[verdict] += 1
    for (way, name), verdicts in sorted(groups.items()):
        print(f"{way:10}{name:22} {verdicts.total():3}: {dict(verdicts.most_common())}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--asked", nargs="+", required=True, help="articles that are asked about")
    parser.add_argument("--beside", nargs="*", default=[], help="further articles in the corpus")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--retrieval-tokens", type=int, default=2000)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--clients", type=int, default=16)
    options = parser.parse_args()
    home = options.out.absolute().with_suffix(".server")
    rows = prepare(options.data, options.asked, options.beside, home / "kb")
    options.out.touch()
    for way in options.ways:
        settings = {"model": options.model, "retrieval_tokens": options.retrieval_tokens}
        with cag(home, grounding="on" if way == "default" else "off", **settings) as server:
            print(way, server.client.admin("status")["grounding"], server.tenant()["tokens"])
            ask_all(server, way, rows, options.out, options.clients)
    report(read_lines(options.out))


if __name__ == "__main__":
    main()
