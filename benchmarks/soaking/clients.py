"""The people and programs that ask during a soak. Every reply goes through the checks."""

import asyncio
import json
import math
import random
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp
from tokenizers import Tokenizer

from soaking.checks import FORCED_TOKENS, Asked, Checks
from soaking.rig import SUBJECTS, TENANTS, Rig, Server
from support.agents import NEW, OLD, request
from support.keys import bearer
from support.model import tiny_folder

HUNG_SECONDS = 300
"""A model on a busy processor is slow."""
_END_TOKENS = ("<|im_end|>", "<|endoftext|>")
PURGED_TENANT = "c"
"""A purge erases ratings, so only the others rate."""


@dataclass(eq=False)
class Caller:
    kind: str
    tenant: str
    headers: dict[str, str]
    is_ending: bool = False
    ended: dict[int, float] = field(default_factory=dict)
    """Since when each server must refuse it."""


class Reply(NamedTuple):
    status: int
    """0 if there was none."""
    headers: Any = None
    text: str = ""

    def json(self) -> Any:
        return json.loads(self.text)


class Clients:
    def __init__(
        self, rig: Rig, checks: Checks, session: aiohttp.ClientSession, rng: random.Random
    ) -> None:
        self.session, self.is_done, self.longest = session, False, 0.0
        self.editors = {name: Caller("key", name, bearer(f"editor-{name}")) for name in TENANTS}
        self.others: list[Caller] = []
        """Guests and people who signed in, the latest last. Some have been shut out."""
        self.ratings: dict[str, tuple[str, str, str]] = {}
        """By the reply's id: its tenant, the rating and the answer as it was received."""
        self._rig, self._checks, self._rng = rig, checks, rng
        self._tokenizer = Tokenizer.from_file(str(tiny_folder() / "tokenizer.json"))
        self._never_ends = {self._tokenizer.token_to_id(each): -100 for each in _END_TOKENS}
        self._popular = [self._new_ticket() for _ in range(2)]

    async def keep_asking(self) -> None:
        rng = self._rng
        while not self.is_done:
            server = rng.choice(self._rig.servers)
            caller = rng.choice([*self.editors.values(), *self.others[-4:]])
            try:
                if server.up_since < time.time():
                    await rng.choices([self.chat, self.call_a_tool], [4, 1])[0](server, caller)
            except (LookupError, ValueError) as error:
                self._checks.breach("malformed reply", repr(error))
            await asyncio.sleep(rng.uniform(0, 0.6))

    async def send(
        self, server: Server, method: str, path: str, habit: str = "", **options: Any
    ) -> Reply:
        began, checks, url = time.time(), self._checks, server.running.url + path
        try:
            async with (
                asyncio.timeout(HUNG_SECONDS),
                self.session.request(method, url, allow_redirects=False, **options) as response,
            ):
                if habit == "hangs up" and response.status == 200:
                    response.close()
                    checks.seen["hung up"] += 1
                    return Reply(0)
                await asyncio.sleep(2 * (habit == "reads slowly"))
                reply = Reply(response.status, response.headers, await response.text())
        except TimeoutError:
            checks.breach("hung request", f"{method} {path}")
            return Reply(0)
        except aiohttp.ClientError as error:
            checks.require(server.up_since > began, "dropped connection", f"{path} {error!r}")
            checks.seen["server killed"] += 1
            return Reply(0)
        self.longest = max(self.longest, time.time() - began)
        checks.require(reply.status < 500 or reply.status == 503, "500", f"{path} {reply.text}")
        if reply.status in (429, 503):
            checks.require("Retry-After" in reply.headers, "unclear refusal", reply.text)
        return reply

    async def chat(self, server: Server, caller: Caller) -> None:
        rng, checks, is_public = self._rng, self._checks, caller.kind == "public"
        asked, question = self._question(server, caller)
        habit = rng.choices(["plain", "streams", "reads slowly", "hangs up"], [4, 4, 1, 1])[0]
        body = {"messages": [{"role": "user", "content": question}], "stream": habit != "plain"}
        body |= {"stream_options": {"include_usage": True}, "max_tokens": 24}
        if is_forced := not is_public and asked.ticket[-1] in "02468":
            body |= {
                "max_tokens": FORCED_TOKENS,
                "logit_bias": self._never_ends,
            }
        control = "" if is_public else rng.choices(["", "no-cache", "no-store"], [18, 1, 1])[0]
        options = {"json": body, "headers": caller.headers | {"Cache-Control": control}}
        reply = await self.send(server, "POST", "/v1/chat/completions", habit, **options)
        if not self._was_served(asked, caller, reply) or not (whole := self._whole(reply)):
            return
        text, cag = whole["choices"][0]["message"]["content"], whole["cag"]
        for name in (cag["cache"], cag["mode"], cag["verdict"], caller.kind):
            checks.seen[f"answer: {name}"] += 1
        checks.answer(asked, text, cag)
        if cag["cache"] == "exact":
            checks.hit(asked, time.time() - int(reply.headers["Age"]))
        if not is_public:  # whose answers leave out what is not backed
            tokens, written = len(self._tokenizer.encode(text)), whole["usage"]["completion_tokens"]
            checks.length(text, tokens, written, is_forced=is_forced)
        if caller.tenant != PURGED_TENANT and control != "no-store" and rng.random() < 0.25:
            await self._rate(server, asked, whole["id"], text)

    async def call_a_tool(self, server: Server, caller: Caller) -> None:
        rng, (asked, question) = self._rng, self._question(server, caller)
        calls = {"ask": {"question": question, "quotes": True}, "search": {"query": question}}
        calls |= {"read_document": {"path": rng.choice(list(SUBJECTS))}}
        tool = rng.choice(list(calls))
        params = {"name": tool, "arguments": calls[tool]}
        message, headers = request("tools/call", params, rng.choice([OLD, NEW]))
        options = {"data": json.dumps(message), "headers": headers | caller.headers}
        reply = await self.send(server, "POST", "/mcp", **options)
        if self._was_served(asked, caller, reply):
            result = reply.json()["result"]
            text = result["content"][0]["text"]
            self._checks.seen[f"mcp: {'an error' if result.get('isError') else tool}"] += 1
            self._checks.require("failed unexpectedly" not in text, "500", text)
            self._checks.words(asked, "tool's result", text)

    def _question(self, server: Server, caller: Caller) -> tuple[Asked, str]:
        rng = self._rng
        ticket = rng.choice(self._popular) if rng.random() < 0.7 else self._new_ticket()
        question = f"Ticket {ticket}: what is the {rng.choice(list(SUBJECTS.values()))} code?"
        return Asked(server.number, caller.tenant, time.time(), ticket), question

    def _new_ticket(self) -> str:
        self._checks.tickets.add(ticket := str(self._rng.randrange(10**8, 10**9)))
        return ticket

    def _was_served(self, asked: Asked, caller: Caller, reply: Reply) -> bool:
        if reply.status == 200:
            is_shut_out = caller.ended.get(asked.server, math.inf) < asked.at
            self._checks.require(not is_shut_out, f"served after its end: {caller.kind}", asked)
        elif reply.status:
            self._checks.seen[f"refused: {reply.status}"] += 1
            is_due = reply.status in (429, 503) or (reply.status == 401 and caller.is_ending)
            self._checks.require(is_due, "wrongly refused", (caller.kind, reply.text))
        return reply.status == 200

    def _whole(self, reply: Reply) -> Any:
        """A stream in the form of a plain reply. None if it failed."""
        if not reply.text.startswith(("data: ", ":")):
            return reply.json()
        lines = reply.text.split("\n")
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        if error := chunks[-1].get("error"):
            self._checks.seen["told of a failure in the stream"] += 1
            self._checks.require(error["code"] != "server_error", "500", error)
            return None
        if "data: [DONE]" not in lines:
            self._checks.breach("partial stream", reply.text[-300:])
            return None
        deltas = (choice["delta"] for chunk in chunks for choice in chunk["choices"])
        message = {"content": "".join(delta.get("content", "") for delta in deltas)}
        return chunks[-2] | chunks[-1] | {"choices": [{"message": message}]}

    async def _rate(self, server: Server, asked: Asked, reply_id: str, text: str) -> None:
        rating = self._rng.choice(["up", "up", "up", "down"])
        options = {"json": {"id": reply_id, "rating": rating}}
        options |= {"headers": self.editors[asked.tenant].headers}
        reply = await self.send(server, "POST", "/v1/feedback", **options)
        if reply.status == 200:
            self._checks.seen["rating"] += 1
            self.ratings[reply_id.partition("-")[2]] = asked.tenant, rating, text
        elif reply.status not in (0, 503) and server.up_since < asked.at:
            self._checks.breach("lost record", reply.text)
