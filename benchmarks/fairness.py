"""A light tenant's first token, alone and beside a tenant that saturates the engine.

    python benchmarks/fairness.py KB QUESTIONS.jsonl [--vllm-url URL]

Both serve KB. The floods are long answers, and then long prompts with short answers.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from launching import TINY_MODEL, cag

from cagserver.api.client import Client, fetch_reply
from cagserver.documents.question_files import read_questions
from cagserver.keys import key_hash

FLOODS = {"long answers": (1, 400), "long prompts": (40, 1)}
"""The questions in one prompt, and `max_tokens`."""


def body(text: str, max_tokens: int) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}


@contextlib.contextmanager
def flooding(client: Client, questions: list[str], flood: str, clients: int) -> Iterator[None]:
    count, max_tokens = FLOODS[flood]
    opening = "Write a very long story about this. " if max_tokens > 1 else ""
    stop = threading.Event()

    def keep_asking(seed: int) -> None:
        rng = random.Random(seed)
        while not stop.is_set():
            text = f"{rng.random():.6f} {opening}{' '.join(rng.choices(questions, k=count))}"
            with contextlib.closing(client.chat(body(text, max_tokens), "no-store")) as chunks:
                any(stop.is_set() for _ in chunks)

    with ThreadPoolExecutor(clients) as pool:
        askers = [pool.submit(keep_asking, seed) for seed in range(clients)]
        try:
            yield
        finally:
            stop.set()
    for asker in askers:
        asker.result()


def first_tokens(client: Client, questions: Iterator[str], count: int) -> list[float]:
    times = []
    for question in itertools.islice(questions, count):
        time.sleep(random.uniform(0.2, 0.4))  # to arrive at any point of a step
        times.append(fetch_reply(client, body(question, 4), "no-store").first_token_seconds)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kb", type=Path)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default=TINY_MODEL)
    parser.add_argument("--vllm-url")
    parser.add_argument("--samples", type=int, default=12)
    given = parser.parse_args()
    questions = read_questions(given.questions)
    # Numbered, as a repeated prompt would be found in the KV cache.
    fresh = (f"{number}. {each}" for number, each in enumerate(itertools.cycle(questions)))
    settings = {"model": given.model, "embedder": "off", "semantic": "off"}
    settings |= {"vllm_url": given.vllm_url} if given.vllm_url else {}
    names = ("light", "heavy")
    tenants = {name: {"kb": given.kb.resolve(), "keys": [key_hash(name)]} for name in names}
    with (
        tempfile.TemporaryDirectory() as home,
        cag(Path(home), tenants=tenants, **settings) as server,
    ):
        config = Path(home, "cag.toml")
        light, heavy = (Client(server.client.url, config, None, api_key=name) for name in names)
        first_tokens(light, fresh, 2)
        alone = statistics.median(first_tokens(light, fresh, given.samples))
        print(f"{'alone':<24}median {1000 * alone:6.0f} ms")
        # A waiting prompt cannot be hung up on here, and 16 of them already fill every step.
        for flood, clients in zip(FLOODS, (64, 16), strict=True):
            with flooding(heavy, questions, flood, clients):
                time.sleep(given.samples / 2)
                times = first_tokens(light, fresh, given.samples)
            median = statistics.median(times)
            print(
                f"{'beside ' + flood:<24}median {1000 * median:6.0f} ms, {median / alone:.1f}x; "
                f"worst {1000 * max(times):.0f} ms"
            )


if __name__ == "__main__":
    main()
