"""Which requests are sent to one of vLLM's ranks, and when.

vLLM serves requests as they come, and never takes a running one's place or memory for a waiting
one. So they queue here, and part of the rank is kept from whichever owner fills it first. Of that
part, another owner may take about half of what is free, which leaves some for the next.

A first token waits for every prompt that vLLM was sent before it. Priorities would not end that:
vLLM fills each step from whatever prompts it has, and a full step takes many times as long as a
question alone. So it is sent few prompts of one owner's, and fewer while another is asking.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from cagserver.engines.fairness import FairQueue, RecentOwners

_BUSY_SHARE = 0.75
"""Of the room, for running requests. With all of it taken, each would need a round of probes."""
_SHARED_BATCH = 7 / 8
_PREFILL_TOKENS_IN_COMPANY = 384
"""With so many of an owner's in prefill, its next prompt waits. A step of these is still short."""
_PREFILL_SECONDS_ALONE = 0.75
"""Otherwise it is sent what the rank prefills in this time. That keeps a card of any speed busy,
and is all that a newcomer waits for, beside the last prompt that was sent."""


@dataclass(eq=False)
class Ticket:
    owner: str
    kv_tokens: int = 0
    prompt_tokens: int = 0
    """Those that vLLM has yet to prefill."""
    is_companion: bool = False
    """It shares the prompt of the request before it, which cannot go on without it."""
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    granted_at: float = 0
    prefilled_before: int = 0
    """The tokens that the rank had prefilled by then."""


class Admission:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.room = 0
        """Tokens of KV beside the resident prefixes."""
        self._batch = 1
        self._is_shared = False
        self._waiting: FairQueue[Ticket] = FairQueue()
        self._running: Counter[str] = Counter()
        self._reserved: Counter[str] = Counter()
        self._prefilling: Counter[str] = Counter()
        self._prefilled = 0
        self._tokens_a_second = 0.0
        self._recent = RecentOwners()
        self._clock = clock

    @property
    def reserved(self) -> int:
        return self._reserved.total()

    @property
    def most_for_one(self) -> int:
        """The KV that one request can reserve, and still leave other owners their part."""
        return int(self.room * _BUSY_SHARE)

    def resize(self, room: int, batch: int, *, is_shared: bool) -> None:
        self.room, self._batch, self._is_shared = room, batch, is_shared
        self._grant()

    async def enter(self, ticket: Ticket, *, first: bool = False) -> None:
        """Once this returns, the caller owes a `leave` and a `free`."""
        if ticket.prompt_tokens:  # a reload is no question
            self._recent.note(ticket.owner, self._clock())
        self._waiting.add(ticket.owner, ticket, first=first)
        self._grant()
        try:
            await ticket.granted.wait()
        except BaseException:
            if ticket.granted.is_set():
                self.leave(ticket)
                self.free(ticket)
            else:
                self._waiting.discard(ticket.owner, ticket)
                self._grant()
            raise

    def reserve(self, ticket: Ticket) -> None:
        """Count its KV memory, whether or not there is room. The caller owes a `free`."""
        self._reserved[ticket.owner] += ticket.kv_tokens

    def prefilled(self, ticket: Ticket) -> None:
        if ticket.prompt_tokens:
            # Too low while few prompts are sent, but then each sends more than the one before.
            self._prefilled += ticket.prompt_tokens
            seconds = max(self._clock() - ticket.granted_at, 0.001)
            self._tokens_a_second = (self._prefilled - ticket.prefilled_before) / seconds
        self._end_prefill(ticket)

    def leave(self, ticket: Ticket) -> None:
        """Give up its place in the batch."""
        self._running[ticket.owner] -= 1
        self._end_prefill(ticket)

    def free(self, ticket: Ticket) -> None:
        """Give up its KV memory."""
        self._reserved[ticket.owner] -= ticket.kv_tokens
        self._grant()

    def _end_prefill(self, ticket: Ticket) -> None:
        self._prefilling[ticket.owner] -= ticket.prompt_tokens
        ticket.prompt_tokens = 0
        self._grant()

    def _grant(self) -> None:
        while ticket := self._next():
            self._waiting.take(ticket.owner, ticket)
            self._running[ticket.owner] += 1
            self.reserve(ticket)
            self._prefilling[ticket.owner] += ticket.prompt_tokens
            ticket.granted_at, ticket.prefilled_before = self._clock(), self._prefilled
            ticket.granted.set()

    def _next(self) -> Ticket | None:
        is_draining = False
        for owner, queue in self._waiting.in_turn(self._running):
            if queue[0].is_companion:
                return queue[0]
            if is_draining and (self._running[owner] or self._reserved[owner]):
                continue
            if not self._has_memory(queue[0]):
                # If busy owners took all that came free, a large request would never fit.
                is_draining |= not self._running[owner]
            elif self._has_place(queue[0]):
                return queue[0]
        return None

    def _has_memory(self, ticket: Ticket) -> bool:
        # A request whose answer could outgrow the room runs alone: few answers do.
        return not self.reserved or _may_take(
            self._reserved, ticket.owner, ticket.kv_tokens, self.room, _BUSY_SHARE
        )

    def _has_place(self, ticket: Ticket) -> bool:
        if not self._is_shared:
            return self._running.total() < self._batch
        if self._prefilling[ticket.owner] >= self._prefill_limit(ticket.owner):
            return False
        return _may_take(self._running, ticket.owner, 1, self._batch, _SHARED_BATCH)

    def _prefill_limit(self, owner: str) -> float:
        if self._recent.has_company(owner, self._clock()):
            return _PREFILL_TOKENS_IN_COMPANY
        return max(self._tokens_a_second * _PREFILL_SECONDS_ALONE, _PREFILL_TOKENS_IN_COMPANY)


def _may_take(held: Counter[str], owner: str, amount: int, limit: int, open_share: float) -> bool:
    total = held.total()
    return total + amount <= limit * open_share or held[owner] + amount <= limit - total
