"""What rate limits cost a cache hit, and what a flood on a public key costs the staff.

    python benchmarks/keys.py [hits] [flood] [--rounds N]       (hits needs redis-server and wrk)

CAG_* variables reach the server, so CAG_ENGINE=vllm measures a vLLM that it starts.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections import deque
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import psutil
from caches import KB, KEY, QUESTION, load
from fairness import first_tokens
from launching import Cag, cag, free_port, running

from cagserver.api.client import Client
from cagserver.documents.question_files import read_questions
from cagserver.keys import key_hash

QUIET = {"kb": KB, "semantic": "off", "embedder": "off", "warm_top": 0}
NEVER_REACHED = {"rate": "10000000/minute", "daily": 10**9}
KINDS = {"no rate": {}, "a rate": NEVER_REACHED, "public": NEVER_REACHED | {"role": "public"}}
FLOODING_CLIENTS = 24


def hits(scratch: Path, rounds: int) -> None:
    """The kinds of key take turns, so that a noisy moment favours none."""
    port = free_port()
    keys = json.dumps([{"hash": key_hash(KEY + kind)} | each for kind, each in KINDS.items()])
    stores = {"SQLite": {}, "Redis": {"redis_url": f"redis://127.0.0.1:{port}"}}
    for name, store in stores.items():
        with (
            running(["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]),
            cag(scratch / name, keys=keys, **QUIET, **store) as server,
        ):
            for kind in KINDS:
                client = Client(server.client.url, None, None, api_key=KEY + kind)
                messages = [{"role": "user", "content": QUESTION}]
                deque(client.chat({"messages": messages}, ""), 0)
            generations = server.tenant()["counts"]["generations"]
            measured = [
                [under_load(server, scratch, KEY + kind) for kind in KINDS] for _ in range(rounds)
            ]
            assert server.tenant()["counts"]["generations"] == generations, "some were not hits"
        medians = np.median(measured, axis=0)
        for kind, (rate, cpu), share in zip(KINDS, medians, medians / medians[0], strict=True):
            print(
                f"{name:<8}{kind:<9}{rate:8,.0f} hits/s, {share[0]:4.0%}; "
                f"{cpu * 1e6:4.0f} µs of CPU each, {share[1]:.0%}"
            )


def under_load(server: Cag, scratch: Path, key: str) -> tuple[float, float]:
    """Hits a second, and the server's CPU seconds for each, which other programs disturb less."""

    def so_far() -> npt.NDArray[np.float64]:
        cpu = sum(psutil.Process(server.process.pid).cpu_times()[:2])
        return np.array([cpu, sum(server.tenant()["requests"].values())])

    before, rate = so_far(), load(server.port, scratch, 32, 1, key=key)[1]
    cpu, answers = so_far() - before
    return rate, cpu / answers


def keep_asking(url: str, questions: list[str], characters: int) -> None:
    """Never returns. Each request is new, and follows so many `characters` of history."""
    client = Client(url, None, None, api_key="site")

    def ask_again_and_again(seed: int) -> None:
        rng = random.Random(seed)
        while True:
            earlier = f"{rng.random():.6f} {' '.join(rng.choices(questions, k=300))}"[:characters]
            messages: list[Any] = [{"role": "assistant", "content": earlier}] if earlier else []
            asked = {"role": "user", "content": f"{rng.random():.6f} {rng.choice(questions)}"}
            deque(client.chat({"messages": [*messages, asked]}, ""), 0)

    with ThreadPool(FLOODING_CLIENTS) as pool:
        next(pool.imap_unordered(ask_again_and_again, range(FLOODING_CLIENTS)))


def flood(scratch: Path, rounds: int) -> None:
    """Staff and the public share one tenant, where the engine's own fairness does not help."""
    questions = read_questions(Path(__file__).with_name("kb-questions.jsonl"))
    fresh = (f"{number}. {each}" for number, each in enumerate(itertools.cycle(questions)))
    keys = json.dumps([{"hash": key_hash("site")} | KINDS["public"]])
    with cag(scratch / "flood", keys=keys, api_key=KEY, **QUIET) as server:
        first_tokens(server.client, fresh, 2)
        times = {"alone": first_tokens(server.client, fresh, 4 * rounds)}
        for name, characters in {"beside short chats": 0, "beside the longest": 6000}.items():
            arguments = (server.client.url, questions, characters)
            process = multiprocessing.Process(target=keep_asking, args=arguments)
            process.start()
            time.sleep(2)
            times[name] = first_tokens(server.client, fresh, 4 * rounds)
            assert process.is_alive(), "the flood has failed"
            process.kill()
            process.join()
    for name, each in times.items():
        median, worst = 1000 * statistics.median(each), 1000 * max(each)
        share = statistics.median(each) / statistics.median(times["alone"])
        print(f"{name:<20}median {median:6.0f} ms, {share:.1f}x; worst {worst:.0f} ms")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (hits, flood)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in given.parts:
            parts[name](Path(folder), given.rounds)
