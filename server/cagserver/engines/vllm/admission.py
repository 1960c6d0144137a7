"""Which requests are sent to one of vLLM's ranks, and when.

vLLM serves requests as they come, and never takes a running one's place or memory for a waiting
one. So they queue here, and part of the rank is kept from whichever owner fills it first. Of that
part, another owner may take about half of what is free, which leaves some for the next.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from cagserver.engines.fairness import FairQueue

_BUSY_SHARE = 0.75
"""Of the room, for running requests. With all of it taken, each would need a round of probes."""
_SHARED_BATCH = 7 / 8
_SHARED_PREFILL_TOKENS = 4096
"""Of an owner's prompts that may stand in vLLM's queue before another's: a step or two."""


@dataclass(eq=False)
class Ticket:
    owner: str
    kv_tokens: int = 0
    prompt_tokens: int = 0
    """Those that vLLM has yet to prefill."""
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class Admission:
    def __init__(self) -> None:
        self.room = 0
        """Tokens of KV beside the resident prefixes."""
        self._batch = 1
        self._is_shared = False
        self._waiting: FairQueue[Ticket] = FairQueue()
        self._running: Counter[str] = Counter()
        self._reserved: Counter[str] = Counter()
        self._prefilling: Counter[str] = Counter()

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
        self._prefilling[ticket.owner] -= ticket.prompt_tokens
        ticket.prompt_tokens = 0
        self._grant()

    def leave(self, ticket: Ticket) -> None:
        """Give up its place in the batch."""
        self._running[ticket.owner] -= 1
        self.prefilled(ticket)

    def free(self, ticket: Ticket) -> None:
        """Give up its KV memory."""
        self._reserved[ticket.owner] -= ticket.kv_tokens
        self._grant()

    def _grant(self) -> None:
        while ticket := self._next():
            self._waiting.take(ticket.owner, ticket)
            self._running[ticket.owner] += 1
            self.reserve(ticket)
            self._prefilling[ticket.owner] += ticket.prompt_tokens
            ticket.granted.set()

    def _next(self) -> Ticket | None:
        is_draining = False
        for owner, queue in self._waiting.in_turn(self._running):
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
        ahead = self._prefilling[ticket.owner]
        if ahead and ahead + ticket.prompt_tokens > _SHARED_PREFILL_TOKENS:
            return False
        return _may_take(self._running, ticket.owner, 1, self._batch, _SHARED_BATCH)


def _may_take(held: Counter[str], owner: str, amount: int, limit: int, open_share: float) -> bool:
    total = held.total()
    return total + amount <= limit * open_share or held[owner] + amount <= limit - total
