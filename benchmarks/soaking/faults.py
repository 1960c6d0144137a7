"""What happens to the servers during a soak. Changes and outages run side by side."""

import asyncio
import itertools
import os
import random
import secrets
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

from launching import ADMIN_KEY

from soaking.checks import Asked, Checks, Fact
from soaking.clients import HUNG_SECONDS, PURGED_TENANT, Caller, Clients, Reply
from soaking.rig import FILE, SYNCED, TENANTS, UPLOAD, Rig, Server
from support.keys import bearer

Fault = Callable[[], Awaitable[None]]
_ADMIN = bearer(ADMIN_KEY)
_PAGE = {"page": "http://127.0.0.1/"}


class Faults:
    pause_seconds: float
    kinds: list[Fault]

    def __init__(self, rig: Rig, checks: Checks, clients: Clients, rng: random.Random) -> None:
        self.rig, self.checks, self.clients, self.rng = rig, checks, clients, rng

    async def run(self, until: float) -> None:
        for round_number in itertools.count():
            for fault in self.rng.sample(self.kinds, len(self.kinds)):
                if round_number and time.monotonic() > until:
                    return
                await asyncio.sleep(self.pause_seconds)
                print(time.strftime("%X"), fault.__name__, file=sys.stderr)
                await fault()
                self.checks.seen[f"fault: {fault.__name__}"] += 1

    async def insist(
        self,
        server: Server,
        method: str,
        path: str,
        is_done: Callable[[Reply], bool] = lambda reply: reply.status == 200,
        **options: Any,
    ) -> Reply:
        """Sends it again and again, through whatever outage there is."""
        waited = 0.0
        while waited < HUNG_SECONDS:
            began = time.monotonic()
            if is_done(reply := await self.clients.send(server, method, path, **options)):
                return reply
            await asyncio.sleep(0.5)
            is_starting = any(each.up_since > time.time() for each in self.rig.servers)
            waited += 0 if is_starting else time.monotonic() - began
        self.checks.breach("never came true", (method, path, reply.status, reply.text))
        return reply


class Outages(Faults):
    @property
    def pause_seconds(self) -> float:
        """A model takes long to load, and should be up for most of the run."""
        return 2 if self.rig.engine == "mock" else 20

    @property
    def kinds(self) -> list[Fault]:
        of_vllm = [self.freeze_vllm, self.kill_vllm] if self.rig.vllm else []
        return [self.freeze_redis, self.restart_postgres, self.kill_server, *of_vllm]

    async def freeze_redis(self) -> None:
        self.rig.redis.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(3)
        self.rig.redis.process.send_signal(signal.SIGCONT)

    async def restart_postgres(self) -> None:
        await asyncio.to_thread(self.rig.postgres.stop)
        await asyncio.sleep(2)
        await asyncio.to_thread(self.rig.postgres.start)

    async def kill_server(self) -> None:
        """Always the second, so that the first shows whether anything grows."""
        self.rig.servers[1].kill()
        await asyncio.to_thread(self.rig.servers[1].start)

    async def freeze_vllm(self) -> None:
        os.killpg(self.rig.vllm.guardian.pid, signal.SIGSTOP)
        await asyncio.sleep(3)
        os.killpg(self.rig.vllm.guardian.pid, signal.SIGCONT)

    async def kill_vllm(self) -> None:
        await asyncio.to_thread(self.rig.vllm.kill)
        await asyncio.to_thread(self.rig.vllm.start)
        body = {"messages": [{"role": "user", "content": "Are you back?"}], "max_tokens": 1}
        headers = self.clients.editors["b"].headers | {"Cache-Control": "no-store"}
        for server in self.rig.servers:
            await self.insist(server, "POST", "/v1/chat/completions", json=body, headers=headers)


class Changes(Faults):
    pause_seconds = 1

    @property
    def kinds(self) -> list[Fault]:
        of_documents = [self.edit, self.edit_unannounced, self.sync, self.upload, self.delete]
        return [*of_documents, self.purge, self.revoke, self.sign_in_and_out, self.public_flood]

    async def prepare(self) -> None:
        self._guests = {
            name: Caller("guest", name, bearer(self.rig.guest_keys[name])) for name in TENANTS
        }
        await self._sign_in(self._any_tenant())

    async def audit(self) -> None:
        """All that was acknowledged is still there, on both servers."""
        for server in self.rig.servers:
            for fact in self.rig.codes:
                await self._require_unchanged(server, fact)
            recorded = {}
            for name in TENANTS:
                recorded |= await self._ratings(server, name)
            for reply_id, (tenant, rating, text) in self.clients.ratings.items():
                entry = recorded.get(reply_id, {})
                is_kept = (entry.get("tenant"), entry.get("rating")) == (tenant, rating)
                self.checks.require(is_kept, "lost rating", reply_id)
                is_same = entry.get("answer") in (None, text)
                self.checks.require(is_same, "recorded otherwise than sent", (text, entry))

    async def edit(self, tenant: str | None = None) -> None:
        await self._change_file(Fact(tenant or self._any_tenant(), FILE), is_announced=True)

    async def edit_unannounced(self) -> None:
        await self._change_file(Fact(self._any_tenant(), FILE), is_announced=False)

    async def sync(self) -> None:
        await self._change_file(Fact(self._any_tenant(), SYNCED), is_announced=True)

    async def upload(self, tenant: str | None = None) -> None:
        fact = Fact(tenant or self._any_tenant(), UPLOAD)
        outdated = await self._next_code(fact)
        await self._change_upload(fact, outdated, "PUT", data=self.rig.text(fact))

    async def delete(self) -> None:
        """After an edit, so that the corpus does not return to a version that it had."""
        fact = Fact(self._any_tenant(), UPLOAD)
        if not self.rig.codes.get(fact):
            await self.upload(fact.tenant)
        await self.edit(fact.tenant)
        outdated = await self._next_code(fact)
        self.rig.codes[fact] = None
        await self._change_upload(fact, outdated, "DELETE")

    async def purge(self) -> None:
        here, there = self.rng.sample(self.rig.servers, 2)
        await self._ask_plainly(there, PURGED_TENANT)
        await asyncio.sleep(2)  # as an answer's age comes in whole seconds
        began, options = time.time(), {"json": {"tenant": PURGED_TENANT}, "headers": _ADMIN}
        await self.insist(here, "POST", "/admin/purge", **options)
        self.checks.purged.setdefault(PURGED_TENANT, []).append((began, time.time()))
        await self._ask_plainly(there, PURGED_TENANT)

    async def revoke(self) -> None:
        tenant = self._any_tenant()
        old = self._guests[tenant]
        self.clients.others.append(old)
        for server in self.rig.servers:
            await self.clients.call_a_tool(server, old)
        old.is_ending, key = True, secrets.token_hex()
        self.rig.guest_keys[tenant] = key
        self.rig.write_settings()
        for server in self.rig.servers:
            await self._reload(server, tenant)
            await self._shut_out(server, old)
        self._guests[tenant] = Caller("guest", tenant, bearer(key))
        self.clients.others.append(self._guests[tenant])

    async def sign_in_and_out(self) -> None:
        caller = await self._sign_in(self._any_tenant())
        here, there = self.rig.servers
        await self.insist(there, "GET", "/v1/documents", headers=caller.headers)
        await self.clients.chat(there, caller)
        caller.is_ending = True
        # A sign-out that a server has yet to record is lost with it, so the first one takes it.
        await self.insist(here, "POST", "/auth/sign-out", params=_PAGE, headers=caller.headers)
        await self._shut_out(here, caller)
        await self.insist(
            there, "GET", "/v1/documents", lambda reply: reply.status == 401, headers=caller.headers
        )
        await self._shut_out(there, caller)

    async def public_flood(self) -> None:
        tenant = self._any_tenant()
        addresses = [{"X-Forwarded-For": f"192.0.2.{self.rng.randrange(256)}"} for _ in range(2)]
        visitors = [Caller("public", tenant, bearer(f"public-{tenant}") | a) for a in addresses]
        await self.insist(self.rig.servers[0], "GET", "/readyz")
        visits = itertools.product(self.rig.servers, visitors, range(20))
        await asyncio.gather(*(self.clients.chat(server, who) for server, who, _ in visits))

    def _any_tenant(self) -> str:
        return self.rng.choice(list(TENANTS))

    async def _ask_plainly(self, server: Server, tenant: str) -> None:
        body = {"messages": [{"role": "user", "content": "What is the gate code?"}]}
        options = {
            "json": body | {"max_tokens": 4},
            "headers": self.clients.editors[tenant].headers,
        }
        asked = Asked(server.number, tenant, time.time())
        reply = await self.insist(server, "POST", "/v1/chat/completions", **options)
        if reply.status == 200 and reply.headers["X-Cag-Cache"] == "exact":
            self.checks.hit(asked, time.time() - int(reply.headers["Age"]))

    async def _change_file(self, fact: Fact, *, is_announced: bool) -> None:
        outdated = await self._next_code(fact)
        self.rig.write(fact)
        await asyncio.gather(
            *(self._go_live(each, fact, outdated, is_announced) for each in self.rig.servers)
        )

    async def _next_code(self, fact: Fact) -> list[str]:
        """Returns what it makes outdated: the present code and corpus version."""
        first, present = self.rig.servers[0], self.rig.codes.get(fact)
        await self._require_unchanged(first, fact)
        headers = self.clients.editors[fact.tenant].headers
        listed = await self.insist(first, "GET", "/v1/documents", headers=headers)
        self.rig.codes[fact] = self.checks.new_code(fact)
        return [listed.json()["corpus"], *filter(None, [present])]

    async def _require_unchanged(self, server: Server, fact: Fact) -> None:
        reply = await self._read(server, fact, lambda reply: reply.status in (200, 404))
        is_there = _shows(reply, self.rig.codes.get(fact))
        kind = "lost upload" if fact.path == UPLOAD else "lost change"
        self.checks.require(is_there, kind, (server.number, fact, reply.text))

    async def _change_upload(self, fact: Fact, outdated: list[str], how: str, **body: str) -> None:
        here, there = self.rng.sample(self.rig.servers, 2)
        # A deletion that was stored, and then not answered, finds nothing the second time.
        statuses = (200, 404) if how == "DELETE" else (200,)
        options = {"headers": self.clients.editors[fact.tenant].headers, **body}
        path = f"/v1/documents/{UPLOAD}"
        reply = await self.insist(here, how, path, lambda r: r.status in statuses, **options)
        if reply.status == 200:
            self._outdate(here, outdated)
        for server in (here, there):
            await self._go_live(server, fact, outdated, is_announced=False)

    async def _go_live(
        self, server: Server, fact: Fact, outdated: list[str], is_announced: bool
    ) -> None:
        if is_announced:
            await self._reload(server, fact.tenant)
        else:
            await self._read(server, fact, lambda reply: _shows(reply, self.rig.codes[fact]))
        self._outdate(server, outdated)

    def _outdate(self, server: Server, outdated: list[str]) -> None:
        for each in outdated:
            self.checks.outdated.setdefault((server.number, each), time.time())

    async def _read(self, server: Server, fact: Fact, is_done: Callable[[Reply], bool]) -> Reply:
        headers = self.clients.editors[fact.tenant].headers
        return await self.insist(
            server, "GET", f"/v1/documents/{fact.path}", is_done, headers=headers
        )

    async def _reload(self, server: Server, tenant: str) -> None:
        await self.insist(server, "POST", "/admin/reload", json={"tenant": tenant}, headers=_ADMIN)

    async def _shut_out(self, server: Server, caller: Caller) -> None:
        caller.ended[server.number] = time.time()
        await self.clients.call_a_tool(server, caller)

    async def _sign_in(self, tenant: str) -> Caller:
        self.rig.provider.add(tenant, groups=[f"staff-{tenant}"])
        for _ in range(HUNG_SECONDS):
            begun = await self.insist(self.rig.servers[0], "POST", "/auth/sign-in", params=_PAGE)
            form = {"data": {"sub": tenant}, "allow_redirects": False}
            async with self.clients.session.post(begun.json()["url"], **form) as allowed:
                path = f"/auth/callback?{urlsplit(allowed.headers['Location']).query}"
            server = self.rng.choice(self.rig.servers)
            back = await self.clients.send(server, "GET", path, headers=_cookies(begun))
            if back.status and "cag_session=" in (cookies := _cookies(back))["Cookie"]:
                self.clients.others.append(caller := Caller("signed in", tenant, cookies))
                return caller
            await asyncio.sleep(1)
        raise RuntimeError("Nobody can sign in.")

    async def _ratings(self, server: Server, tenant: str) -> dict[str, Any]:
        entries, query, headers = {}, {"limit": 1000}, self.clients.editors[tenant].headers
        while True:
            reply = await self.insist(server, "GET", "/v1/feedback", params=query, headers=headers)
            page = reply.json()
            for entry in page["entries"]:
                self.checks.require(entry["tenant"] == tenant, "leaked rating", entry)
                entries[entry["id"]] = entry
            if not page["next"]:
                return entries
            query["before"] = page["next"]


def _shows(reply: Reply, code: str | None) -> bool:
    return reply.status == 404 if code is None else reply.status == 200 and code in reply.text


def _cookies(reply: Reply) -> dict[str, str]:
    pairs = (each.partition(";")[0] for each in reply.headers.getall("Set-Cookie", ()))
    return {"Cookie": "; ".join(pairs)}
