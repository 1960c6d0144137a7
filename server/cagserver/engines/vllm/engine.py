"""The engine protocol, on top of a supervised vLLM and its ranks."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from cagserver.engines.fairness import within_share
from cagserver.engines.protocol import (
    TOP_LOGPROBS,
    Attention,
    Finish,
    Logprobs,
    OutOfRoom,
    Prefix,
    PrefixHealth,
    Progress,
    Sampling,
    Warmth,
)
from cagserver.engines.vllm.client import VllmClient, parse_url
from cagserver.engines.vllm.handshake import Handshake
from cagserver.engines.vllm.launch import USUAL_BATCH, VllmOptions
from cagserver.engines.vllm.pieces import piece_tokens
from cagserver.engines.vllm.prefixes import Prefixes, kv_tokens
from cagserver.engines.vllm.process import VllmProcess
from cagserver.engines.vllm.rank import Events, Rank
from cagserver.engines.vllm.supervisor import Supervisor
from cagserver.engines.vllm.sweeper import Sweeper
from cagserver.errors import ContextTooLong, Overloaded, Unavailable

_SPARE_BLOCKS = 3
"""One that vLLM never hands out, and two for our probes."""
_LEAST_ANSWER_TOKENS = 256
_SCORED = {"logprobs": TOP_LOGPROBS, "return_tokens_as_token_ids": True}
_DOWN = "The model server is down and we are reconnecting. `cag status` shows why."
"""For clients. The fault itself may quote vLLM's log, which knows every tenant."""


class VllmEngine:
    name = "vllm"

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self._options = options = supervisor.options
        self._block = supervisor.facts.block
        self._ranks = [
            Rank(self._block, partial(self._probe, index), supervisor.why_cold)
            for index in range(supervisor.facts.ranks)
        ]
        self._prefixes = Prefixes(self._removed)
        self._sweeper = Sweeper(supervisor.process, self._prefixes, options.probe_seconds)
        self._queued: Counter[str] = Counter()
        self._is_shared = False
        self._share_out_room()
        self._tasks = [
            asyncio.create_task(supervisor.run(self._reconnected)),
            asyncio.create_task(self._sweeper.run(lambda: self._ranks[0].is_warming)),
            *(asyncio.create_task(self._patrol(rank)) for rank in self._ranks),
        ]

    @classmethod
    async def start(cls, model_folder: Path, options: VllmOptions) -> Self:
        """Start `vllm serve` on a model, and keep it running until `close`."""
        handshake = await asyncio.to_thread(Handshake, model_folder, None)
        process = VllmProcess(model_folder, options)
        client = VllmClient(process.socket)
        return cls(await Supervisor(client, handshake, process, options).connect())

    @classmethod
    async def attach(
        cls,
        url: str,
        model_name: str,
        model_folder: Path,
        api_key: str | None = None,
        options: VllmOptions | None = None,
    ) -> Self:
        """Use a running vLLM. Options for its launch do not apply."""
        address, options = parse_url(url), options or VllmOptions()
        handshake = await asyncio.to_thread(Handshake, model_folder, model_name)
        client = VllmClient(address, api_key)
        return cls(await Supervisor(client, handshake, None, options).connect())

    @property
    def attention(self) -> Attention:
        return self.supervisor.attention

    @property
    def fault(self) -> str | None:
        return self.supervisor.fault

    def health(self, prefix: Prefix) -> PrefixHealth:
        if prefix.key not in self._prefixes.held:
            return PrefixHealth(0.0, "It is not resident.")
        residents = [rank.residents[prefix.key] for rank in self._ranks]
        cold_starts = dict(sum((each.cold_starts for each in residents), Counter[str]()))
        if self.fault:
            return PrefixHealth(0.0, self.fault, cold_starts)
        return PrefixHealth(
            sum(each.warm_share for each in residents) / len(residents),
            next((each.cold_reason for each in residents if each.cold_reason), None),
            cold_starts,
        )

    async def warm(
        self, prefix: Prefix, progress: Progress | None = None, *, fresh: bool = False
    ) -> Warmth:
        """While vLLM is down this only notes the prefix, which is warmed once vLLM is back."""
        if is_new := prefix.key not in self._prefixes.held:
            self._require_room(prefix)
            for rank in self._ranks:
                rank.add(prefix)
        self._prefixes.add(prefix)
        self._share_out_room()
        self._sweeper.warmed_owners.add(prefix.owner)
        if fresh:
            self._renew(prefix.owner)
        report = progress or (lambda done, total: None)
        report(0, len(prefix.token_ids))
        reached = dict.fromkeys(self._ranks, 0)

        def advance(rank: Rank, tokens: int) -> None:
            reached[rank] = tokens
            report(sum(reached.values()) // len(reached), len(prefix.token_ids))

        try:
            warming = (rank.warm(prefix.key, partial(advance, rank)) for rank in self._ranks)
            reused = min(await asyncio.gather(*warming))
        except (Unavailable, Overloaded) as error:
            return Warmth(0, self.fault or str(error))
        except BaseException:
            if is_new:
                self.release(prefix)
            raise
        finally:
            self._sweeper.sweep_soon()
        report(len(prefix.token_ids), len(prefix.token_ids))
        return Warmth(reused, self.health(prefix).cold_reason)

    def release(self, prefix: Prefix) -> None:
        self._prefixes.release(prefix)

    def expect_owners(self, count: int) -> None:
        self._is_shared = count > 1
        self._share_out_room()

    async def erase(self, owner: str) -> None:
        """vLLM has no way to drop one owner's blocks from its memory, so this is only the disk."""
        await self._sweeper.sweep({owner})

    async def generate(
        self, prefix: Prefix, suffix: list[int], sampling: Sampling, probe: list[int] | None = None
    ) -> Events:
        rank = self._least_loaded()
        async with contextlib.aclosing(self._run(rank, prefix, suffix, sampling)) as events:
            if probe is not None:
                # vLLM caches a block as it schedules it, so the two share even within one step.
                first = asyncio.ensure_future(anext(events))
                scores = asyncio.ensure_future(self._score(rank, prefix, probe, is_companion=True))
                try:
                    for event in reversed(await asyncio.gather(first, scores)):
                        yield event
                finally:
                    first.cancel()
                    scores.cancel()
                    await asyncio.wait([first, scores])
            async for event in events:
                yield event

    async def score(self, prefix: Prefix, suffix: list[int]) -> Logprobs:
        return await self._score(self._least_loaded(), prefix, suffix)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(rank.close() for rank in self._ranks))
        await self.supervisor.close()
        await self._sweeper.sweep_warmed()

    def _least_loaded(self) -> Rank:
        """Choosing the rank ourselves tells us whose cache a request fills and measures."""
        return min(self._ranks, key=lambda rank: rank.load)

    async def _score(
        self, rank: Rank, prefix: Prefix, suffix: list[int], is_companion: bool = False
    ) -> Logprobs:
        events = self._run(rank, prefix, suffix, Sampling(max_tokens=1), is_companion, **_SCORED)
        scores = [event async for event in events if isinstance(event, dict)]
        if not scores:
            raise Unavailable("vLLM gave no log probabilities. Start it without --max-logprobs.")
        return scores[0]

    async def _run(
        self,
        rank: Rank,
        prefix: Prefix,
        suffix: list[int],
        sampling: Sampling,
        is_companion: bool = False,
        **fields: object,
    ) -> Events:
        self._refuse_if_unservable(rank, prefix, len(suffix))
        owner, is_queued = prefix.owner, True
        if self._is_shared:
            # Clients often ask for limits that no answer reaches, and all of it would be reserved.
            most = rank.admission.most_for_one - rank.cost(prefix, len(suffix) + self._block)
            limit = min(sampling.max_tokens, max(most, _LEAST_ANSWER_TOKENS))
            sampling = replace(sampling, max_tokens=limit)

        def send() -> Events:
            nonlocal is_queued
            self._queued[owner] -= 1
            is_queued = False
            index, resident = self._ranks.index(rank), self._prefixes.is_resident(prefix)
            return self._complete(index, prefix, suffix, sampling, resident, **fields)

        self._queued[owner] += 1
        rank.load += 1
        try:
            with self._prefixes.using(prefix):
                events = rank.run(prefix, len(suffix), sampling.max_tokens, send, is_companion)
                async with contextlib.aclosing(events):
                    async for event in events:
                        if isinstance(event, Finish):
                            finish = event
                        else:
                            yield event
        finally:
            self._queued[owner] -= is_queued
            rank.load -= 1
        yield finish  # only now, as the caller may never ask for more

    def _refuse_if_unservable(self, rank: Rank, prefix: Prefix, suffix_tokens: int) -> None:
        if self.fault:
            raise Unavailable(_DOWN)
        if (needed := rank.cost(prefix, suffix_tokens + 1)) > self._room:
            raise ContextTooLong(
                f"This request needs {needed:,} tokens of KV memory, and {max(self._room, 0):,} "
                "are left beside the documents. Shorten the conversation."
            )
        if not within_share(self._queued, prefix.owner, max(self._options.max_queue, 1)):
            raise Overloaded("Too many requests are waiting. Try again shortly.")

    def _complete(
        self,
        rank: int,
        prefix: Prefix,
        suffix: list[int],
        sampling: Sampling,
        resident: bool,
        **fields: object,
    ) -> Events:
        if self.fault:  # a vLLM that failed verification must not be sent documents
            raise Unavailable(_DOWN)
        extra = fields | {"cache_salt": self._prefixes.salt(prefix.owner)}
        if (process := self.supervisor.process) and process.offload:
            # Only resident prefixes reach the disk, never a conversation.
            stored = len(prefix.token_ids) if resident else 0
            extra["kv_transfer_params"] = {"max_offload_tokens": stored}
        return self.supervisor.client.complete(prefix, suffix, sampling, rank, extra)

    async def _probe(self, rank: int, prefix: Prefix, token_id: int) -> int:
        if not self.supervisor.facts.caches_prefixes:
            return 0
        events = self._complete(rank, prefix, [token_id], Sampling(max_tokens=1), resident=True)
        *_, finish = [event async for event in events]
        assert isinstance(finish, Finish)
        return finish.cached_tokens

    def _renew(self, owner: str) -> None:
        self._prefixes.renew_salt(owner)
        for key, prefix in self._prefixes.held.items():
            if prefix.owner == owner:
                for rank in self._ranks:
                    rank.forget(key, "fresh")

    def _require_room(self, prefix: Prefix) -> None:
        tokens = len(prefix.token_ids)
        held = kv_tokens([*self._prefixes.held.values(), prefix], self._block)
        # The least that a request needs is a token of its own, an answer, and a block for them.
        if tokens + 2 > self.window or held + self._block > self.capacity:
            raise OutOfRoom(
                f"{tokens:,} tokens do not fit: vLLM has a window of {self.window:,} and KV "
                f"memory for {self.capacity:,}, of which {self._room:,} are free. "
                "Give it more memory, or use --mode retrieval."
            )

    def _removed(self, prefix: Prefix) -> None:
        for rank in self._ranks:
            rank.remove(prefix.key)
        self._share_out_room()
        self._sweeper.sweep_soon()

    def _share_out_room(self) -> None:
        facts = self.supervisor.facts
        self.identity = self.supervisor.identity
        self.capacity = (facts.capacity // self._block - _SPARE_BLOCKS) * self._block
        self.window = min(facts.window, self.capacity)
        self._room = self.capacity - kv_tokens(self._prefixes.held.values(), self._block)
        process = self.supervisor.process
        batch = process.batch if process else USUAL_BATCH
        # An attached vLLM often holds the prefix already, and a hybrid model only at its end.
        # But other owners get their turns between two pieces.
        in_pieces = process or facts.staging_tokens or self._is_shared
        for rank in self._ranks:
            rank.admission.resize(self._room, batch, is_shared=self._is_shared)
            rank.piece = piece_tokens(self._block, facts.staging_tokens) if in_pieces else None

    def _reconnected(self) -> None:
        self._share_out_room()
        for rank in self._ranks:
            for key in self._prefixes.held:
                rank.forget(key, "restart")

    async def _patrol(self, rank: Rank) -> None:
        while True:
            await asyncio.sleep(self._options.probe_seconds / 10)
            if not self.fault:
                await rank.patrol(self._options.probe_seconds)
