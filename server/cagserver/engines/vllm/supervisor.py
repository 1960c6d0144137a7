"""Keeps us connected to a verified vLLM, and restarts the one that we own."""

import asyncio
import hashlib
import logging
import secrets
import time
from collections.abc import Callable
from typing import Self

from cagserver.engines.protocol import Attention
from cagserver.engines.vllm import attention, plugin
from cagserver.engines.vllm.client import VllmClient
from cagserver.engines.vllm.comparison import disagreement
from cagserver.engines.vllm.handshake import Handshake, ServerFacts, read_start_time
from cagserver.engines.vllm.launch import VllmOptions
from cagserver.engines.vllm.process import VllmProcess
from cagserver.errors import CagError, Unavailable

log = logging.getLogger(__name__)

_STEADY_SECONDS = 300
"""A vLLM that ran this long is restarted at once. One that keeps dying waits ever longer."""


class Supervisor:
    facts: ServerFacts
    identity: str
    attention: Attention

    def __init__(
        self,
        client: VllmClient,
        handshake: Handshake,
        process: VllmProcess | None,
        options: VllmOptions,
    ) -> None:
        self.client = client
        self.process = process
        self.options = options
        self.fault: str | None = None
        self._handshake = handshake
        self._beat_seconds = min(1.0, options.probe_seconds)
        self._first_weights: str | None = None

    async def connect(self) -> Self:
        """The first connection, whose failure is the operator's to fix."""
        try:
            await self._connect()
        except BaseException:
            await self.close()
            raise
        return self

    def why_cold(self) -> str:
        """The likely cause, when a prefix does not stay in vLLM's cache."""
        if not self.facts.caches_prefixes:
            return "vLLM's prefix cache is off: start it with --enable-prefix-caching."
        if not self.client.reports_cached_tokens:
            return "vLLM does not report cache hits: start it with --enable-prompt-tokens-details."
        return (
            "vLLM did not keep it after a prefill. Give vLLM more KV memory, keep other traffic "
            "off it, or choose a model without recurrent or sliding-window layers."
        )

    async def _connect(self) -> None:
        while True:
            try:
                facts = await self._bring_up()
                break
            except CagError as error:
                if self.process is None and isinstance(error, Unavailable):
                    raise CagError(f"{error} Start it, or correct --vllm-url.") from error
                if self.process is None:
                    raise
                await self.process.stop()
                if not await self.process.give_up_a_suspect(str(error)):
                    raise
                log.warning("%s", error)
        self._adopt(facts)
        if self.options.attention not in ("auto", self.attention.kind):
            raise CagError(
                f'The settings ask for attention = "{self.options.attention}", and '
                f"{self.client.name} runs {self.attention.kind}. {self.attention.detail}".strip()
            )
        if self.attention.is_fallback:
            log.warning("%s", self.attention.detail)

    async def run(self, reconnected: Callable[[], None]) -> None:
        longest_pause = 60 if self.process else 5
        pause = self._beat_seconds
        while True:
            since = time.monotonic()
            self.fault = await self._watch()
            self.client.hang_up()
            if time.monotonic() - since > _STEADY_SECONDS:
                pause = self._beat_seconds
            while self.fault:
                log.warning("%s", self.fault)
                if self.process:
                    await self.process.stop()
                    if pause > self._beat_seconds:  # its second failure in a row
                        await self.process.give_up_a_suspect(self.fault)
                    elif self.attention.kind == "shared":
                        self.process.note_crash(self.fault)
                await asyncio.sleep(pause)
                pause = min(2 * pause, longest_pause)
                self.fault = await self._reconnect()
            log.warning("%s is back.", self.client.name)
            reconnected()

    async def close(self) -> None:
        self.fault = "The server is shutting down."
        await self.client.close()
        if self.process:
            await self.process.close()

    async def _watch(self) -> str:
        """Returns, with the reason, once vLLM is lost."""
        compared = time.monotonic()
        self.client.stuck = False
        while not self.client.stuck:
            await asyncio.sleep(self._beat_seconds)
            try:
                await self.client.get("/health")
                if not self.process and time.monotonic() - compared > self.options.probe_seconds:
                    compared = time.monotonic()
                    if await read_start_time(self.client) != self.facts.started:
                        return f"{self.client.name} was replaced, and is being verified."
            except CagError as error:
                if self.process is None:
                    return f"{error} Waiting for it to return."
                self.fault = "vLLM stopped, and is being restarted."
                self.client.hang_up()
                await self.process.stop()
                return f"{self.fault} {self.process.explain_exit()}"
        return f"{self.client.name} has stopped generating."

    async def _reconnect(self) -> str | None:
        try:
            if self.process is None:  # its other routes may answer while its engine is dead
                await self.client.get("/health")
            facts = await self._bring_up()
        except (CagError, OSError, ValueError) as error:
            return str(error)
        before = self.facts
        narrower = self.process is None and facts.window < before.window
        if narrower or (facts.ranks, facts.block) != (before.ranks, before.block):
            return (
                f"{self.client.name} came back with another window, block size or number of "
                "ranks. Restore its settings, or restart `cag serve` to plan for the new ones."
            )
        self._adopt(facts)
        return None

    async def _bring_up(self) -> ServerFacts:
        if self.process:
            await self.process.launch()
            await self._await_start(self.process)
            if self.process.offload:
                self.process.offload.staging.require_private()
        facts = await self._handshake(self.client)
        found = facts.attention_reports
        if "shared" not in found:
            return facts
        # Some workers may be on it while others found fault with it.
        reason = found.get("failed") or await disagreement(self.client, facts)
        if reason is None:
            return facts
        if not (self.process and self.process.may_give_up_plugin):
            raise CagError(
                f"Shared attention cannot be trusted in {self.client.name}, as {reason}. Start it "
                + ('with attention = "auto".' if self.process else f"without {plugin.VARIABLE}.")
            )
        await self.process.stop()
        self.process.give_up_plugin(reason)
        return await self._bring_up()

    async def _await_start(self, process: VllmProcess) -> None:
        deadline = time.monotonic() + self.options.start_seconds
        while process.running and time.monotonic() < deadline:
            try:
                await self.client.get("/health")
            except Unavailable:
                await asyncio.sleep(self._beat_seconds / 4)
            else:
                return
        if process.running:
            raise CagError(
                f"vLLM did not start within {self.options.start_seconds:g} s. "
                "Its log shows where it waits."
            )
        await process.stop()
        raise CagError(f"vLLM could not start. {process.explain_exit()}")

    def _adopt(self, facts: ServerFacts) -> None:
        if self.process:
            # The caller hashed the weights once, but a restart loads what lies there by then.
            stamp = self.process.weights_stamp
            self._first_weights = self._first_weights or stamp
            replaced = stamp if stamp != self._first_weights else None
            source = repr((self.options.dtype, self.options.extra_args, replaced))
        else:
            # We cannot see its weights, but it takes a restart to load others.
            source = repr((facts.model, facts.started or secrets.token_hex()))
        self.facts = facts
        self.attention = (self.process and self.process.without_plugin) or attention.in_use(
            facts.attention_reports, attached=self.process is None
        )
        self.identity = f"vllm-{facts.version}-{hashlib.sha256(source.encode()).hexdigest()[:16]}"
