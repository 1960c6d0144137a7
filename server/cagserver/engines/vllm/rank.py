"""Keeps prefixes warm in one of vLLM's KV caches. Each data-parallel rank has its own.

vLLM cannot pin a prefix: it evicts whichever idle blocks were used longest ago. A prefix is
therefore safe while all that was written since its last use fits in the room beside the
residents. We count what is written, hold back requests that would overfill the room, and use a
prefix again, with a one-token probe, just before its turn to be evicted would come.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

from cagserver.engines.protocol import Finish, Logprobs, Prefix
from cagserver.engines.vllm import pieces
from cagserver.engines.vllm.admission import Admission, Ticket
from cagserver.errors import CagError

log = logging.getLogger(__name__)

Events = AsyncGenerator[Logprobs | str | Finish, None]

_WARMING_PROBES = 3
"""Hybrid and sliding-window models keep a prefix only after seeing prompts part ways at its end."""
_MOST_FAILURES = 3
_MOST_DOUBLINGS = 6


@dataclass(eq=False)
class TrackedPrefix:
    prefix: Prefix
    cacheable: int
    """Its tokens that fill whole blocks."""
    cold_cause: str | None = "new"
    """Set while it is known to need a prefill."""
    warm_share: float = 0.0
    cold_reason: str | None = "It has not been prefilled yet."
    cold_starts: Counter[str] = field(default_factory=Counter)
    failures: int = 0
    """Checks in a row that left it cold."""
    errors: int = 0
    """Patrols in a row that vLLM answered with an error."""
    measured_at: float = -math.inf
    written_at_last_use: int = 0
    """As we sent the last request that is known to have reached it. What vLLM wrote after that
    may be newer, in whichever order the replies came."""
    check: asyncio.Task[int] | None = None
    watchers: list[Callable[[int], None]] = field(default_factory=list)
    """Told how many of its tokens a prefill has reached."""

    def report(self, tokens: int) -> None:
        for watcher in self.watchers:
            watcher(tokens)

    @property
    def unsure(self) -> bool:
        """Whether a check is due or under way."""
        return self.cold_cause is not None or (self.check is not None and not self.check.done())


class Rank:
    def __init__(self, block: int, probe: pieces.Probe, why_cold: Callable[[], str]) -> None:
        self.residents: dict[str, TrackedPrefix] = {}
        self.admission = Admission()
        self.load = 0
        """Requests that wait or run here."""
        self.piece: int | None = None
        """The tokens that one request prefills. None is all of them."""
        self._block = block
        self._probe = probe
        self._why_cold = why_cold
        self._written = 0
        self._refreshing = asyncio.Lock()
        self._aborts: set[asyncio.Task[None]] = set()

    @property
    def is_warming(self) -> bool:
        return any(each.cold_cause for each in self.residents.values())

    def add(self, prefix: Prefix) -> None:
        cacheable = len(prefix.token_ids) // self._block * self._block
        self.residents[prefix.key] = TrackedPrefix(prefix, cacheable)

    def remove(self, key: str) -> None:
        resident = self.residents.pop(key)
        self._written += resident.cacheable  # its blocks stay behind, and outlast older ones
        resident.cold_cause = "released"  # so that nothing starts another check
        self._cancel_check(resident)

    def forget(self, key: str, cause: str) -> None:
        """Note that the cache no longer holds this prefix."""
        resident = self.residents[key]
        self._written += resident.cacheable
        resident.cold_cause, resident.failures, resident.warm_share = cause, 0, 0.0
        resident.cold_reason = "It is being prefilled again."
        resident.measured_at = -math.inf
        self._cancel_check(resident)

    def cost(self, prefix: Prefix, own_tokens: int) -> int:
        """The KV that a request takes from the room."""
        resident = self.residents.get(prefix.key)
        tokens = len(prefix.token_ids) + own_tokens - (resident.cacheable if resident else 0)
        return -(-tokens // self._block) * self._block

    async def warm(self, key: str, watcher: Callable[[int], None] = lambda _: None) -> int:
        """Measure a prefix, and prefill it if need be. Returns the tokens that were cached."""
        while resident := self.residents.get(key):
            check = self._start_check(resident)
            resident.watchers.append(watcher)
            try:
                await asyncio.wait([check])  # the check goes on for the others if we are cancelled
            finally:
                resident.watchers.remove(watcher)
            if not check.cancelled():
                return check.result()
        return 0

    async def run(
        self,
        prefix: Prefix,
        prompt_tokens: int,
        max_tokens: int,
        send: Callable[[], Events],
        is_companion: bool,
    ) -> Events:
        """Wait for the prefix and for room, and then relay what `send` returns."""
        resident = self.residents.get(prefix.key)
        if resident and resident.unsure:
            await self.warm(prefix.key)
        cost = self.cost(prefix, prompt_tokens + max_tokens)
        to_prefill = 0 if is_companion else self.cost(prefix, prompt_tokens)
        ticket = Ticket(prefix.owner, cost, to_prefill, is_companion)
        await self.admission.enter(ticket)
        written, has_begun, may_still_run = 0, False, False
        try:
            await self._refresh(but=resident)
            check, written_before = resident and resident.check, self._written
            async with contextlib.aclosing(send()) as events:
                written, may_still_run = cost, True
                async for event in events:
                    if not has_begun:
                        has_begun = True
                        self.admission.prefilled(ticket)
                        if resident and written_before > resident.written_at_last_use:
                            resident.written_at_last_use = written_before
                    yield event
            assert isinstance(event, Finish)
            written = self.cost(prefix, prompt_tokens + event.completion_tokens)
            may_still_run = False
            # A check that began after this request knows better than it does.
            if resident and resident.check is check and not resident.unsure:
                self._observe(resident, event.cached_tokens)
        except CagError:
            may_still_run = False
            raise
        finally:
            self.admission.leave(ticket)
            if may_still_run:
                self._free_after_abort(ticket)
            else:
                self._free(ticket, written)

    async def close(self) -> None:
        for task in self._aborts:
            task.cancel()
        await asyncio.gather(*self._aborts, return_exceptions=True)

    async def patrol(self, probe_seconds: float) -> None:
        """Measure the prefixes that no reply has measured lately."""
        for key, resident in list(self.residents.items()):
            # Probing a prefix that will not stay warm costs a whole prefill, so we give up.
            pause = probe_seconds * 4**resident.failures
            pause *= 2 ** min(resident.errors, _MOST_DOUBLINGS)
            overdue = time.monotonic() - resident.measured_at > pause
            if overdue and resident.failures < _MOST_FAILURES:
                try:
                    await self.warm(key)
                except CagError as error:
                    resident.measured_at = time.monotonic()
                    resident.errors += 1
                    log.warning("Could not measure a corpus's warmth. %s", error)

    def _cancel_check(self, resident: TrackedPrefix) -> None:
        check, resident.check = resident.check, None
        if check and check.cancel():
            ticket = Ticket(resident.prefix.owner, resident.cacheable)
            self.admission.reserve(ticket)
            self._free_after_abort(ticket)

    def _free_after_abort(self, ticket: Ticket) -> None:
        """vLLM does not confirm a hang-up, and until it has acted on one, the request may take
        or hold blocks. We take the answer to a later request as that confirmation."""

        async def confirm() -> None:
            try:
                with contextlib.suppress(CagError):
                    await self._probe(Prefix(ticket.owner), 0)
            finally:
                self._free(ticket, ticket.kv_tokens)

        self._aborts.add(abort := asyncio.create_task(confirm()))
        abort.add_done_callback(self._aborts.discard)

    def _free(self, ticket: Ticket, written: int) -> None:
        self._written += written
        self.admission.free(ticket)

    async def _clear_way_for(self, resident: TrackedPrefix) -> None:
        """A prefill must not push the other residents out."""
        ticket = Ticket(resident.prefix.owner)
        await self.admission.enter(ticket, first=True)
        self.admission.leave(ticket)
        await self._refresh(but=resident)

    async def _refresh(self, but: TrackedPrefix | None) -> None:
        """Use again those that the admitted requests could evict. A request uses its own."""
        async with self._refreshing:  # only so many blocks are spare for probes
            for resident in list(self.residents.values()):
                # The first may be a check that was sent too early to help.
                for _ in range(2 if resident.unsure else 1):
                    if resident is not but and self._at_risk(resident):
                        await asyncio.wait([self._start_check(resident)])

    def _at_risk(self, resident: TrackedPrefix) -> bool:
        newer = self._written - resident.written_at_last_use + self.admission.reserved
        is_warm = not (resident.cold_cause or resident.failures) and resident.cacheable > 0
        return is_warm and newer > self.admission.room

    def _start_check(self, resident: TrackedPrefix) -> asyncio.Task[int]:
        if resident.check is None or resident.check.done():
            resident.check = asyncio.create_task(self._check(resident))
            # Whoever waits for it hears of a failure, but nobody may be waiting.
            resident.check.add_done_callback(lambda task: task.cancelled() or task.exception())
        return resident.check

    async def _check(self, resident: TrackedPrefix) -> int:
        if not resident.cacheable:
            resident.cold_cause = None
            self._note_use(resident, 0)
            return 0
        if resident.cold_cause:
            await self._clear_way_for(resident)
        written = self._written
        if resident.cold_cause and self.piece:
            found = cached = await pieces.prefill(
                resident.prefix, self.piece, self._block, self._probe, resident.report
            )
        else:
            found = cached = await self._probe(resident.prefix, 0)
        if not self._is_warm(resident, found) and not resident.failures:
            self._note_cold_start(resident, resident.cold_cause or "evicted")
        for token_id in range(1, 1 + _WARMING_PROBES):
            if not self._is_warm(resident, cached):
                cached = await self._probe(resident.prefix, token_id)
        resident.cold_cause = None
        resident.written_at_last_use = max(resident.written_at_last_use, written)
        self._note_use(resident, cached)
        if resident.cold_reason:
            resident.failures += 1
            log.warning("A corpus does not stay warm. %s", resident.cold_reason)
        return found

    def _observe(self, resident: TrackedPrefix, cached: int) -> None:
        if self._is_warm(resident, cached) or resident.failures:
            self._note_use(resident, cached)
        else:
            self._note_cold_start(resident, "evicted")
            self._start_check(resident)

    def _note_use(self, resident: TrackedPrefix, cached: int) -> None:
        resident.measured_at, resident.errors = time.monotonic(), 0
        if self._is_warm(resident, cached):
            resident.warm_share, resident.cold_reason, resident.failures = 1.0, None, 0
        else:
            resident.warm_share = cached / resident.cacheable
            resident.cold_reason = self._why_cold()

    def _note_cold_start(self, resident: TrackedPrefix, cause: str) -> None:
        resident.cold_starts[cause] += 1
        if cause == "evicted":
            log.warning("vLLM had dropped a corpus from its cache, and has prefilled it again.")

    def _is_warm(self, resident: TrackedPrefix, cached: int) -> bool:
        # With a draft model, vLLM computes the last cached block again.
        return cached >= max(resident.cacheable - self._block, min(resident.cacheable, 1))
