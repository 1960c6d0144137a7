"""Two servers and three tenants under load and faults, on loopback. Exits 1 on a breach.

    python benchmarks/soak.py [--engine mock|embedded|vllm] [--seconds 600] [--clients 64]

It needs the test dependencies, git, Redis and PostgreSQL. `mock` quotes its prompt. `embedded`
gives each server the 135M model. `vllm` attaches both to one CPU vLLM with our attention, which
`.ci/install-vllm` installs. With a model, six clients keep two cores busy.

Every fault is made at least once, so a run may take longer than `--seconds`.
"""

import argparse
import asyncio
import contextlib
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from soaking.checks import Checks
from soaking.clients import Clients
from soaking.faults import Changes, Outages
from soaking.rig import Rig

GROWTH_ALLOWED = {"memory, MB": 1.03, "file handles": 1.5, "state, MB": 1.2}
SHORTEST_FOR_GROWTH_SECONDS = 200
MUST_BE_SEEN = ["answer: miss", "answer: exact", "code in a text", "code in a source", "quote"]
MUST_BE_SEEN += ["answer: public", "answer: signed in", "mcp: ask", "rating", "refused: 401"]
"""Without these, some check has had nothing to judge."""


async def keep_sampling(rig: Rig, samples: list[tuple[float, ...]]) -> None:
    """Of the first server, which is never killed."""
    server = rig.servers[0].running
    process = psutil.Process(server.process.pid)
    while True:
        command = ["du", "-sk", server.state]
        du = await asyncio.to_thread(subprocess.run, command, capture_output=True)
        state = int(du.stdout.split()[0]) / 1e3
        # A flood's connections come and go. One that the client has closed still counts.
        connections = (each for each in process.net_connections() if each.laddr.port == server.port)
        in_use = sum(each.status == psutil.CONN_ESTABLISHED for each in connections)
        samples.append((process.memory_info().rss / 1e6, process.num_fds() - in_use, state))
        await asyncio.sleep(2)


def judge_growth(samples: list[tuple[float, ...]], checks: Checks) -> None:
    """The second quarter against the last. In the first, models are still being loaded."""
    size = len(samples) // 4
    series = zip(*samples, strict=True)
    for (name, allowed), values in zip(GROWTH_ALLOWED.items(), series, strict=True):
        quarters = [statistics.median(values[n * size : (n + 1) * size]) for n in range(4)]
        print(f"{name}, by quarter:", *(f"{each:,.1f}" for each in quarters))
        checks.require(quarters[3] <= quarters[1] * allowed + 1, "growth", name)


async def soak(rig: Rig, checks: Checks, seconds: float, count: int, rng: random.Random) -> None:
    options = {"connector": aiohttp.TCPConnector(limit=0), "cookie_jar": aiohttp.DummyCookieJar()}
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), **options) as session:
        clients, samples = Clients(rig, checks, session, rng), []
        changes, began = Changes(rig, checks, clients, rng), time.monotonic()
        await changes.prepare()
        sampling = asyncio.create_task(keep_sampling(rig, samples))
        async with asyncio.TaskGroup() as tasks:
            for _ in range(count):
                tasks.create_task(clients.keep_asking())
            outages = Outages(rig, checks, clients, rng)
            await asyncio.gather(*(each.run(began + seconds) for each in (changes, outages)))
            clients.is_done = True
        sampling.cancel()
        await changes.audit()
    print(f"Ran for {time.monotonic() - began:.0f} s; the longest request {clients.longest:.1f} s")
    if seconds >= SHORTEST_FOR_GROWTH_SECONDS:
        judge_growth(samples, checks)


def main(engine: str, dtype: str, seconds: float, clients: int, seed: int) -> int:
    rng = random.Random(seed)
    checks = Checks(rng)
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as stack:
        rig = Rig(Path(home), engine, dtype, checks, stack)
        asyncio.run(soak(rig, checks, seconds, clients, rng))
        for log in Path(home).glob("*/serve-*.log"):
            for failure in log.read_text().split("Traceback")[1:]:
                checks.breach("traceback", re.split(r"\n\d{4}-", failure)[0])
    print(*(f"{count:>8,}  {name}" for name, count in sorted(checks.seen.items())), sep="\n")
    for name in MUST_BE_SEEN:
        checks.require(checks.seen[name], "never seen", name)
    print(f"{len(checks.breaches)} breaches")
    for kind, count in Counter(kind for kind, _ in checks.breaches).items():
        details = [detail for each, detail in checks.breaches if each == kind]
        print(f"{count} x {kind}", *details[:3], sep="\n    ")
    return bool(checks.breaches)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["mock", "embedded", "vllm"], default="mock")
    parser.add_argument("--dtype", default="float32", help="vLLM's")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    sys.exit(main(**vars(parser.parse_args())))
