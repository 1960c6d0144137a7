"""Which tokens each step runs, and who gets memory.

Slots are taken as an answer grows, since most answers are far shorter than their limit. If they
run out, the youngest request gives its slots back and is computed again later.
"""

from collections import defaultdict, deque
from concurrent.futures import Future
from dataclasses import dataclass

from cagserver.engines.embedded.decoding.drafts import Drafter, worthwhile_chance
from cagserver.engines.embedded.kv import SlotPool
from cagserver.engines.embedded.scheduling.prefixes import CachedPrefix, Prefixes, PrefixState
from cagserver.engines.embedded.scheduling.request import Request
from cagserver.engines.embedded.scheduling.turns import TurnCache
from cagserver.engines.embedded.step import Span
from cagserver.errors import CagError, ContextTooLong, Overloaded

Work = tuple[Request | CachedPrefix, Span]

_GROWTH_ROOM = 32
"""Slots that must be free for each running request before another is let in."""


@dataclass(frozen=True)
class SchedulerConfig:
    running: int
    queue: int
    prompt_rows: int
    """Prompt tokens in one step."""
    enough_rows: int
    """Beyond these, one more prompt in a step gains no speed and only delays the others."""
    warming_rows: int
    """Tokens of a prefix in a step that also serves requests."""
    fixed_rows: int
    """What a step costs whatever its size, as a number of rows."""
    drafts: bool


class Scheduler:
    def __init__(self, pool: SlotPool, prefixes: Prefixes, limits: SchedulerConfig) -> None:
        self._pool = pool
        self._capacity = pool.size
        self._prefixes = prefixes
        self._limits = limits
        self._turns = TurnCache(pool, self._capacity // 6)
        self._drafters: defaultdict[str, Drafter] = defaultdict(Drafter)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        """Oldest first."""

    def submit(self, request: Request) -> None:
        request.bind(*self._prefixes.find(request.prefix, request.suffix))
        self.waiting.append(request)
        self._admit()
        if len(self.waiting) > self._limits.queue and self.waiting[-1] is request:
            self.fail(request, Overloaded("The engine's queue is full. Try again shortly."))

    def end(self, request: Request) -> None:
        """Remove a request that has finished or was cancelled, and keep its KV."""
        if request in self.running:
            self.running.remove(request)
            self._trim(request, request.computed if request.is_kept else 0)
            prompt_length = len(request.tokens) - len(request.answer)
            self._turns.keep(request.scope, request.tokens, prompt_length, request.slots)
            request.slots = []
        elif request in self.waiting:
            self.waiting.remove(request)

    def fail(self, request: Request, error: CagError) -> None:
        request.computed = 0
        self.end(request)
        request.emit(error)

    def erase(self, owner: str) -> Future[None]:
        """Memory is given up at once. The future is the disk's."""
        self._drafters.pop(owner, None)
        self._turns.drop(lambda turn: turn.scope[0] == owner)
        for request in (*self.running, *self.waiting):
            if request.prefix.owner == owner:
                request.is_kept = False
        return self._prefixes.erase_snapshots(owner)

    def schedule(self) -> list[Work]:
        """The next step. It is empty only if nothing can be done until a new command comes."""
        self._tend_prefixes()
        self._grow()
        self._admit()
        while not self.running and self._refuse_what_cannot_fit():
            self._tend_prefixes()
            self._admit()
        work = self._spans(self._prompt_chunks())
        rows = self._limits.warming_rows if work else self._limits.prompt_rows
        if chunk := self._prefixes.next_chunk(rows):
            work.append(chunk)
        return sorted(work, key=lambda item: (item[1].prefix_identity, len(item[1].tokens)))

    def record(self, request: Request, span: Span, chosen: list[int]) -> None:
        """Take the tokens chosen for a span's wanted rows, as far as its drafts were right."""
        if not span.wanted:
            request.computed += len(span.tokens)
            return
        drafts = span.drafts
        right = next((at for at, draft in enumerate(drafts) if draft != chosen[at]), len(drafts))
        accepted = chosen[: right + 1]
        self._drafters[request.prefix.owner].learn(request.guesses, accepted)
        request.guesses = []
        if request.accept(accepted):
            self.end(request)
        else:
            self._trim(request, len(request.tokens))

    def _tend_prefixes(self) -> None:
        requests = (*self.running, *self.waiting)
        used = {
            r.resident for r in requests if r.resident and r.resident.state is PrefixState.READY
        }
        if gone := self._prefixes.sweep(used):
            self._turns.drop(lambda turn: turn.scope[1] in gone)
        self._prefixes.advance(self._leave_to_prefixes)
        self._leave_to_prefixes(self._prefixes.held)
        for request in self.waiting:
            if request.resident and request.resident.state is PrefixState.ABANDONED:
                request.bind(*self._prefixes.find(request.prefix, request.suffix))

    def _leave_to_prefixes(self, tokens: int) -> None:
        size = self._capacity - tokens
        if size == self._pool.asked_size:
            return
        self._turns.drop(lambda turn: max(turn.slots) >= size)
        for request in self.running[::-1]:
            if max(request.slots) >= size:
                self._preempt(request)
        self._pool.resize(size)

    def _grow(self) -> None:
        """Give each running request a slot for its newest token."""
        for request in self.running[:]:
            while request in self.running and len(request.slots) < len(request.tokens):
                if self._free_up(1):
                    request.slots += self._pool.take(1)
                else:
                    self._preempt(self.running[-1])

    def _admit(self) -> None:
        for request in self._startable():
            if len(self.running) >= self._limits.running:
                return
            reused = self._turns.reuse(request.scope, request.tokens[:-1], request.control_tokens)
            needed = len(request.tokens) - len(reused)
            if not self._free_up(needed + _GROWTH_ROOM * len(self.running)):
                self._pool.give_back(reused)
                return
            request.slots, request.computed = reused + self._pool.take(needed), len(reused)
            if request.cached_tokens is None:
                request.cached_tokens = request.resident_length + len(reused)
            self.waiting.remove(request)
            self.running.append(request)

    def _startable(self) -> list[Request]:
        return [
            r for r in self.waiting if r.resident is None or r.resident.state is PrefixState.READY
        ]

    def _refuse_what_cannot_fit(self) -> bool:
        """With nothing running, a request that was not let in is larger than the whole pool."""
        if not (startable := self._startable()):
            return False
        if self._prefixes.changing:
            busy = Overloaded("KV memory is short while documents load. Try again shortly.")
            self.fail(startable[0], busy)
            return True
        message = (
            f"This request needs more than the {self._pool.size:,} tokens of KV memory left beside "
            "the documents. Shorten it, or raise the KV budget."
        )
        self.fail(startable[0], ContextTooLong(message))
        return True

    def _prompt_chunks(self) -> dict[Request, int]:
        """How many of its pending tokens each request runs.

        Short prompts go first, but a quarter of the rows are the oldest one's, so none starves.
        """
        counts = {request: 1 for request in self.running if request.pending == 1}
        prompts = [request for request in self.running if request.pending > 1]
        rows = self._limits.prompt_rows
        if prompts:
            counts[prompts[0]] = min(prompts[0].pending, rows // 4)
            rows -= counts[prompts[0]]
        for request in sorted(prompts, key=lambda request: request.pending):
            more = min(rows, request.pending - counts.get(request, 0))
            counts[request] = counts.get(request, 0) + more
            rows -= more
            if self._limits.prompt_rows - rows >= self._limits.enough_rows:
                break
        return counts

    def _spans(self, counts: dict[Request, int]) -> list[Work]:
        least = worthwhile_chance(len(counts), self._limits.fixed_rows)
        spans: list[Work] = []
        for request, count in counts.items():
            answering = request.answer and count == request.pending
            drafts = self._draft(request, least) if answering else []
            spans.append((request, request.span(count, drafts)))
        return spans

    def _draft(self, request: Request, least: float) -> list[int]:
        if not self._limits.drafts or request.sampler.grammar:
            return []
        index = request.resident.index if request.resident else None
        request.guesses = self._drafters[request.prefix.owner].guess(index, request.tokens, least)
        drafts = [guess.token for guess in request.guesses if guess.chance >= least]
        del drafts[request.max_tokens - len(request.answer) - 1 :]
        if not self._free_up(len(drafts)):
            return []
        request.slots += self._pool.take(len(drafts))
        return drafts

    def _free_up(self, count: int) -> bool:
        while self._pool.free < count:
            if not self._turns.drop_oldest():
                return False
        return True

    def _preempt(self, request: Request) -> None:
        self._trim(request, 0)
        request.computed = 0
        self.running.remove(request)
        self.waiting.appendleft(request)

    def _trim(self, request: Request, length: int) -> None:
        self._pool.give_back(request.slots[length:])
        del request.slots[length:]
