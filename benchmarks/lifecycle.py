"""One corpus on the embedded engine: memory, warmth, conversations, edits and a restart.

python benchmarks/lifecycle.py KB QUESTIONS.jsonl
"""

import argparse
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launching import TINY_MODEL, Cag, cag, timed

from cagserver.documents.question_files import read_questions

BARE = {"max_tokens": 32, "cag": {"focus_tokens": 0}}
LOAD = f"""import torch; from transformers import AutoModelForCausalLM as Model
from cagserver.models.files import fetch
Model.from_pretrained(fetch({TINY_MODEL!r}, weights=True))"""


def peak_mb(server: Cag, work: Callable[[], object]) -> float:
    with ThreadPoolExecutor(1) as pool:
        job, peak = pool.submit(work), 0.0
        while not job.done():
            peak = max(peak, server.resident_mb())
            time.sleep(0.05)
        job.result()
    return peak


def memory(server: Cag, questions: list[str]) -> None:
    """With the defaults, so the embedder and the semantic cache's verifier are loaded too."""
    for question in ("What is the door code?", "What is the code for the door?"):
        assert server.ask(question, "").cag["verdict"] == "supported", "so it is not cached"
    while server.tenant()["retrieval"] == "bm25" or not server.client.admin("shadow")[0]["latest"]:
        time.sleep(0.5)
    alone = peak_mb(server, lambda: [server.ask(each, max_tokens=48) for each in questions[:4]])
    with ThreadPoolExecutor(16) as pool:
        batch = lambda: list(pool.map(lambda q: server.ask(q, max_tokens=48), questions[:32]))  # noqa: E731
        together = peak_mb(server, batch)
    print(f"Peak resident: {alone:,.0f} MB at 1 client, {together:,.0f} MB at 16")


def warmth(server: Cag, questions: list[str]) -> float:
    cold = timed(server.client.admin, "reload", {"fresh": True})
    for label, fields in [("no focus", BARE), ("default focus", {"max_tokens": 32})]:
        warm = statistics.median(server.ask(q, **fields).first_token_seconds for q in questions[:9])
        print(
            f"First token, {label}: {warm:.3f} s warm, {(cold + warm) / warm:.0f}x sooner than cold"
        )
    print(f"Cold prefill of {server.tenant()['tokens']:,} tokens: {cold:.1f} s")
    return cold


def conversations(server: Cag, questions: list[str]) -> None:
    for label, fields in [("no focus", BARE), ("default focus", {"max_tokens": 32})]:
        firsts, fifths = [], []
        for start in range(0, 25, 5):
            turns, times = [], []
            for question in questions[start : start + 5]:
                turns.append({"role": "user", "content": question})
                reply = server.ask(turns, **fields)
                turns.append({"role": "assistant", "content": reply.answer})
                times.append(reply.first_token_seconds)
            firsts.append(times[0])
            fifths.append(times[-1])
        first, fifth = statistics.median(firsts), statistics.median(fifths)
        print(f"Fifth turn's first token, {label}: {fifth:.3f} s, {fifth / first:.2f}x the first's")


def edits(server: Cag, note: Path, cold: float) -> None:
    def edit(code: int) -> float:
        note.write_text(f"# Door\n\nThe door code is {code}.\n")
        return timed(server.client.admin, "reload", {})

    first, second = edit(1000), edit(1001)
    print(
        f"Edit: first {first:.2f} s, second {second:.2f} s, {second / cold:.3f} of a cold prefill"
    )

    live, done = [1001], threading.Event()

    def keep_asking(client: int) -> list[bool]:
        stale = []
        while not done.is_set():
            at_least = live[0]
            control = "no-store" if client % 2 else ""
            reply = server.ask("What is the door code?", control, max_tokens=12)
            if codes := re.findall(r"\b10\d\d\b", reply.answer):
                stale.append(int(codes[0]) < at_least)
            time.sleep(0.05)
        return stale

    with ThreadPoolExecutor(8) as pool:
        clients, sizes = [pool.submit(keep_asking, number) for number in range(8)], []
        for code in range(1002, 1022):
            edit(code)
            live[0] = code
            time.sleep(1)
            sizes.append(server.resident_mb())
        done.set()
    checked = [is_stale for client in clients for is_stale in client.result()]  # a failure raises
    early, late = statistics.median(sizes[:5]), statistics.median(sizes[-5:])
    print(f"20 reloads, 8 clients: none failed, {sum(checked)} stale of {len(checked)} with a code")
    print(f"  resident {early:,.0f} MB over the first five, {late:,.0f} MB over the last five")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kb", type=Path)
    parser.add_argument("questions", type=Path)
    given = parser.parse_args()
    questions = read_questions(given.questions)
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        note = shutil.copytree(given.kb, home / "kb") / "0-door.md"
        note.write_text("# Door\n\nThe door code is 999.\n")
        with cag(home, watch=False, warm_top=0) as server:
            print(f"First start: {server.start_seconds:.1f} s")
            memory(server, questions)
            cold = warmth(server, questions[32:])
            conversations(server, questions[41:])
            edits(server, note, cold)
        with cag(home, watch=False, warm_top=0) as server:
            prefills = server.tenant()["cold_starts"]
        floor = timed(subprocess.run, [sys.executable, "-c", LOAD], capture_output=True, check=True)
        print(f"Restart: {server.start_seconds:.1f} s, prefills {prefills}")
        print(f"  importing torch and loading the weights alone: {floor:.1f} s")


if __name__ == "__main__":
    main()
