"""Times cagserver beside other OpenAI-compatible servers that run the same model.

    python benchmarks/serving.py KB QUESTIONS http://127.0.0.1:8000 vllm=http://127.0.0.1:8001

cagserver serves KB with the default instructions and --grounding off. The peers get the same
prompt, which their token counts must confirm, and every timed request must find its server's prefix
cache warm. --defaults names a second cagserver, which runs as it comes, with focus passages and
grounding. Answer caches are bypassed. Start them anew for each run, so that they have seen no
question.
QUESTIONS has a JSON object a line, with "question" and perhaps "document".
CAG_API_KEY is sent to cagserver if set. Timing a cold prefill needs CAG_ADMIN_KEY.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from cagserver.documents import Limits, Selection
from cagserver.documents.reader import read
from cagserver.prompt import DEFAULT_INSTRUCTIONS, system_text, with_passages
from cagserver.retrieval import Passage

OURS, DEFAULTS = "cagserver", "cagserver, defaults"
SPEED, FIRST_TOKEN, COLD = "output tokens/s", "first token, ms", "cold prefill, s"
ANSWERS = "answers a minute"
DATE_TOKENS = 8
"""A template may tell the peers today's date, which we leave out."""
UNCACHED_TOKENS = 256
"""A warm request may compute this many: its question, and the corpus's last partial block."""

Figures = dict[str, dict[str, list[float]]]
"""Row, server, one value a round."""


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    model: str

    @property
    def is_ours(self) -> bool:
        return self.name in (OURS, DEFAULTS)


@dataclass(frozen=True)
class Question:
    text: str
    with_passages: str
    """As a peer must be sent it, to see what cagserver shows its model."""


@dataclass(frozen=True)
class Reply:
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


class Bench:
    def __init__(self, session: aiohttp.ClientSession, options: argparse.Namespace) -> None:
        self._session, self._options = session, options
        documents = read(Selection((options.kb,)), Limits(), None).documents
        self._system = DEFAULT_INSTRUCTIONS
        if not options.retrieval:
            self._system = system_text(DEFAULT_INSTRUCTIONS, documents)
        self._texts = distinct_questions(options.questions, {each.path for each in documents})
        self.prompt_tokens: list[int] = []

    async def find(self, name: str, url: str) -> Server:
        url = url.rstrip("/").removesuffix("/v1")
        key = os.environ.get("CAG_API_KEY") if name in (OURS, DEFAULTS) else None
        async with self._session.get(f"{url}/v1/models", headers=bearer(key)) as response:
            return Server(name, url, (await checked(response).json())["data"][0]["id"])

    async def questions(self, ours: Server, count: int) -> list[Question]:
        texts = list(itertools.islice(self._texts, count))
        return [Question(text, await self._last_turn(ours, text)) for text in texts]

    async def warm_up(self, server: Server) -> None:
        """Some servers keep a cache for each slot, so whole batches must come back warm."""
        await self.ask(server, throwaway(), max_tokens=4)
        for _ in range(3):
            batch = [throwaway() for _ in range(max(self._options.clients))]
            replies = await asyncio.gather(*(self.ask(server, each, 4) for each in batch))
            if self._are_warm(replies):
                return
        sys.exit(f"{server.name} does not report a warm prefix cache: {replies[0]}")

    async def time_all(self, servers: Sequence[Server], clients: int, figures: Figures) -> None:
        count = max(4, clients) if self._options.retrieval else max(8, 2 * clients)
        batch = await self.questions(servers[0], count)
        counts = {}
        for server in servers:
            wait_until_idle()
            seconds, replies = await self._drive(server, batch, clients)
            if not self._are_warm(replies):
                sys.exit(f"{server.name} went cold during the run. Give it more KV memory.")
            counts[server.name] = [reply.prompt_tokens for reply in replies]
            cell = f"{clients} client{'s' * (clients > 1)}"
            tokens = sum(reply.output_tokens for reply in replies)
            first = statistics.median(reply.first_token_seconds for reply in replies)
            figures[f"{SPEED}, {cell}"][server.name].append(tokens / seconds)
            figures[f"{ANSWERS}, {cell}"][server.name].append(60 * count / seconds)
            figures[f"{FIRST_TOKEN}, {cell}"][server.name].append(first * 1000)
        self.prompt_tokens += counts[OURS]
        for name, theirs in counts.items():
            more = {a - b for a, b in zip(theirs, counts[OURS], strict=True)}
            if (len(more) > 1 or abs(min(more)) > DATE_TOKENS) and name != DEFAULTS:
                sys.exit(f"{name} saw other prompts: {theirs} tokens, against {counts[OURS]}.")

    async def time_cold(self, server: Server) -> float:
        question = throwaway()
        wait_until_idle()
        if not server.is_ours:
            reply = await self.ask(server, question, 1, opening=f"{random.getrandbits(32):x} ")
            if reply.cached_tokens > 16:
                sys.exit(f"{server.name} reused {reply.cached_tokens} tokens of a new prompt.")
            return reply.first_token_seconds
        began = time.perf_counter()
        await self._post(f"{server.url}/admin/reload", {"fresh": True}, "CAG_ADMIN_KEY")
        await self.ask(server, question, 1)
        return time.perf_counter() - began

    async def ask(
        self, server: Server, question: Question, max_tokens: int, opening: str = ""
    ) -> Reply:
        body: dict[str, Any] = {"model": server.model, "temperature": 0, "max_tokens": max_tokens}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        headers = {"Cache-Control": "no-store"}
        if server.is_ours:
            mode = "retrieval" if self._options.retrieval else "full"
            body["cag"] = {"mode": mode} | ({} if server.name == DEFAULTS else {"focus_tokens": 0})
            body["messages"] = [{"role": "user", "content": question.text}]
            headers |= bearer(os.environ.get("CAG_API_KEY"))
        else:
            body["chat_template_kwargs"] = {"enable_thinking": False}
            body["messages"] = [
                {"role": "system", "content": opening + self._system},
                {"role": "user", "content": question.with_passages},
            ]
        began = time.perf_counter()
        url = f"{server.url}/v1/chat/completions"
        async with self._session.post(url, json=body, headers=headers) as response:
            return await read_stream(checked(response), began)

    def _are_warm(self, replies: Sequence[Reply]) -> bool:
        warm = all(r.cached_tokens >= max(1, r.prompt_tokens - UNCACHED_TOKENS) for r in replies)
        return warm or self._options.retrieval

    async def _drive(
        self, server: Server, batch: Sequence[Question], clients: int
    ) -> tuple[float, list[Reply]]:
        """Each client asks its next question as soon as it has its answer."""
        slots = asyncio.Semaphore(clients)

        async def ask(question: Question) -> Reply:
            async with slots:
                return await self.ask(server, question, self._options.max_tokens)

        began = time.perf_counter()
        replies = await asyncio.gather(*map(ask, batch))
        return time.perf_counter() - began, replies

    async def _last_turn(self, ours: Server, text: str) -> str:
        if not self._options.retrieval:
            return text
        found = await self._post(f"{ours.url}/v1/search", {"query": text}, "CAG_API_KEY")
        passages = [
            Passage(each["path"], each.get("heading") or "", None, 0, each["text"], 0).quoted
            for each in found["passages"]
        ]
        return with_passages(text, passages)

    async def _post(self, url: str, body: dict[str, Any], key_variable: str) -> Any:
        headers = bearer(os.environ.get(key_variable))
        async with self._session.post(url, json=body, headers=headers) as response:
            return await checked(response).json()


def distinct_questions(file: Path, paths: set[str]) -> Iterator[str]:
    """None comes twice: cagserver would reuse that turn's KV, and look faster than it is."""
    rows = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines() if line]
    about = {row["question"] for row in rows if "document" not in row or row["document"] in paths}
    yield from random.Random(0).sample(sorted(about), len(about))
    sys.exit(f"{file} has only {len(about)} questions about these documents. This needs more.")


def throwaway() -> Question:
    text = f"Repeat the number {random.randrange(10**6)}."
    return Question(text, text)


def wait_until_idle() -> None:
    """A server's threads go on spinning after its last request, at the next one's expense."""
    if all(psutil.cpu_percent(0.5) > 10 for _ in range(40)):
        sys.exit("The machine does not fall idle. Stop what else is running.")


def bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def checked(response: aiohttp.ClientResponse) -> aiohttp.ClientResponse:
    if not response.ok:
        sys.exit(f"{response.url} returned {response.status} {response.reason}.")
    return response


async def read_stream(response: aiohttp.ClientResponse, began: float) -> Reply:
    first = usage = None
    async for line in response.content:
        if not line.startswith(b"data: {"):
            continue
        chunk = json.loads(line[6:])
        if "error" in chunk:
            sys.exit(f"{response.url} failed: {chunk['error']}")
        usage = chunk.get("usage") or usage
        # A chunk that only names the role comes before the model has done anything.
        for choice in chunk["choices"]:
            if choice["delta"].get("content") or choice.get("finish_reason"):
                first = first or time.perf_counter() - began
    if first is None or usage is None:
        sys.exit(f"{response.url} ended its stream without an answer and its usage.")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Reply(first, usage["prompt_tokens"], cached, usage["completion_tokens"])


def summarise(figures: Figures) -> dict[str, Any]:
    """Medians, and how many times better each of ours is than the best peer in each row."""
    rows = {}
    for row in sorted(figures, key=lambda row: (not row.startswith(SPEED), row == COLD)):
        medians = {name: statistics.median(values) for name, values in figures[row].items()}
        peers = [value for name, value in medians.items() if name not in (OURS, DEFAULTS)]
        power = 1 if row.startswith((SPEED, ANSWERS)) else -1
        leads = {
            name: min((medians[name] / peer) ** power for peer in peers)
            for name in (OURS, DEFAULTS)
            if peers and name in medians
        }
        rows[row] = {"median": medians, "leads": leads, "rounds": figures[row]}
    return rows


def print_table(rows: dict[str, Any], names: Sequence[str]) -> None:
    print(f"| | {' | '.join(names)} | lead over the best peer |")
    print("|---" * (len(names) + 2) + "|")
    for row, result in rows.items():
        cells = [f"{result['median'][name]:,.1f}" for name in names]
        leads = ", ".join(f"{lead:.2f}x" for lead in result["leads"].values())
        print(f"| {row} | {' | '.join(cells)} | {leads} |")


async def run(options: argparse.Namespace) -> None:
    figures: Figures = defaultdict(lambda: defaultdict(list))
    # A new connection each time, as servers close idle ones while the others have their turn.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    patience = aiohttp.ClientTimeout(total=1800)
    async with aiohttp.ClientSession(connector=connector, timeout=patience) as session:
        bench = Bench(session, options)
        addresses = [(OURS, options.url), (DEFAULTS, options.defaults)]
        addresses += [peer.split("=", 1) for peer in options.peers]
        servers = [await bench.find(name, url) for name, url in addresses if url]
        for server in servers:
            await bench.warm_up(server)
        # The servers take turns, so that a machine which drifts treats them alike.
        for _, clients in itertools.product(range(options.rounds), options.clients):
            await bench.time_all(servers, clients, figures)
        if options.cold and not options.retrieval:
            # cagserver goes last, as a reload may leave it work to do in the background.
            for _, server in itertools.product(range(options.rounds), reversed(servers)):
                figures[COLD][server.name].append(await bench.time_cold(server))
    rows, prompt_tokens = summarise(figures), statistics.median_low(bench.prompt_tokens)
    print(f"{servers[0].model}, prompts of {prompt_tokens:,} tokens\n")
    print_table(rows, [server.name for server in servers])
    if options.json:
        report = {"model": servers[0].model, "prompt_tokens": prompt_tokens, "rows": rows}
        options.json.write_text(json.dumps(report | {"options": vars(options)}, default=str))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kb", type=Path)
    parser.add_argument("questions", type=Path)
    parser.add_argument("url", help="cagserver's address")
    parser.add_argument("peers", nargs="*", metavar="NAME=URL")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--rounds", type=int, default=1, help="medians are taken over these")
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--defaults", metavar="URL", help="a cagserver with default settings")
    parser.add_argument("--retrieval", action="store_true", help="all answer from our passages")
    parser.add_argument("--cold", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    if any("=" not in peer for peer in options.peers):
        parser.error("give each peer as NAME=URL")
    if options.cold and not options.retrieval and "CAG_ADMIN_KEY" not in os.environ:
        parser.error("set CAG_ADMIN_KEY to time a cold prefill, or pass --no-cold")
    try:
        asyncio.run(run(options))
    except aiohttp.ClientError as error:
        sys.exit(f"A server did not answer: {error}")


if __name__ == "__main__":
    main()
