"""Which requests run, and who gets memory.

Slots are taken as an answer grows, since most answers are far shorter than their limit. If they
run out, a young request gives its slots back and is computed again later.
"""

import time
from collections import Counter, defaultdict
from concurrent.futures import Future

from cagserver.engines.embedded.decoding.drafts import Drafter
from cagserver.engines.embedded.kv import SlotPool, shared_length
from cagserver.engines.embedded.scheduling.batching import BatchPolicy, SchedulerConfig
from cagserver.engines.embedded.scheduling.costs import StepCosts
from cagserver.engines.embedded.scheduling.prefixes import CachedPrefix, Prefixes, PrefixState
from cagserver.engines.embedded.scheduling.request import Request
from cagserver.engines.embedded.scheduling.turns import TurnCache
from cagserver.engines.embedded.step import Span
from cagserver.engines.fairness import FairQueue, within_share
from cagserver.engines.protocol import Logprobs
from cagserver.errors import CagError, ContextTooLong, Overloaded

Work = tuple[Request | CachedPrefix, Span]

_GROWTH_ROOM = 32
"""Slots that must be free for each running request before another is let in."""
_FEW_REQUESTS = 8
"""With more, working out a schema's mask for each draft would take longer than it saves."""
_LOADING = "KV memory is short while documents load. Try again shortly."


class Scheduler:
    def __init__(self, pool: SlotPool, prefixes: Prefixes, config: SchedulerConfig) -> None:
        self._pool = pool
        self._capacity = pool.size
        self._prefixes = prefixes
        self._config = config
        self._turns = TurnCache(pool, self._capacity // 6)
        self._drafters: defaultdict[str, Drafter] = defaultdict(Drafter)
        self._policy = BatchPolicy(config)
        self.costs = StepCosts()
        self.waiting: FairQueue[Request] = FairQueue()
        self.running: list[Request] = []
        """Oldest first."""

    def submit(self, request: Request) -> None:
        owner = request.prefix.owner
        request.bind(*self._prefixes.find(request.prefix, request.suffix))
        might_not_fit = request.most_slots > self._capacity - self._prefixes.claimed
        if might_not_fit and self._prefixes.would_hold_up(request.resident):
            request.emit(Overloaded(_LOADING))
            return
        self._policy.note_request(owner, time.monotonic())
        may_wait = within_share(self.waiting.lengths, owner, self._config.queue)
        self.waiting.add(owner, request)
        self._admit()
        if not may_wait and request in self.waiting:
            self.fail(request, Overloaded("The engine's queue is full. Try again shortly."))

    def end(self, request: Request) -> None:
        """Remove a request that has finished or was cancelled, and keep its KV."""
        if request in self.running:
            self.running.remove(request)
            self._trim(request, request.computed if request.is_kept else 0)
            prompt_length = len(request.tokens) - len(request.answer)
            self._turns.keep(request.scope, request.tokens, prompt_length, request.slots)
            request.slots = []
        else:
            self.waiting.discard(request.prefix.owner, request)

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
        while not self.running and self._settle_what_cannot_fit():
            self._tend_prefixes()
            self._admit()
        now, resting = time.monotonic(), self._policy.sitting_out(self.running)
        requests = [request for request in self.running if request.prefix.owner not in resting]
        counts = self._policy.request_rows(requests, now)
        work = self._spans(counts | self._start_probes(counts))
        if filling := self._prefixes.next_to_fill(but=resting):
            rows = self._policy.warming_rows(filling.prefix.owner, now, alone=not work)
            work.append((filling, filling.span(rows)))
        self._policy.note_step(span for _, span in work)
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

    def record_scores(self, request: Request, logprobs: Logprobs) -> None:
        request.computed = len(request.tokens)
        request.emit(logprobs)
        self.end(request)

    def record_prefill(self, resident: CachedPrefix, span: Span) -> None:
        self._prefixes.record(resident, len(span.tokens))
        self._complete_prefixes()

    def _tend_prefixes(self) -> None:
        used = {request.resident for request in self._accepted() if request.resident}
        if gone := self._prefixes.sweep(used):
            self._turns.drop(lambda turn: turn.scope[1] in gone)
        self._prefixes.advance(self._make_room)
        self._leave_to_prefixes(self._prefixes.held)
        self._complete_prefixes()
        for request in self.waiting:
            if request.resident and request.resident.state is PrefixState.ABANDONED:
                request.bind(*self._prefixes.find(request.prefix, request.suffix))

    def _complete_prefixes(self) -> None:
        """A prefix in use cannot be rolled back, so it waits while an answer may need its room."""
        if (filled := self._prefixes.filled) and self._all_can_end_in(self._pool.size):
            for resident in filled:
                self._prefixes.complete(resident)

    def _make_room(self, resident: CachedPrefix) -> bool:
        """Unless an answer would have to stop for it."""
        held = self._prefixes.held + resident.size
        size = self._capacity - held
        if any(request.answer and len(request.tokens) > size for request in self._accepted()):
            return False
        if resident.was_rolled_back and not self._all_can_end_in(size):
            return False
        self._leave_to_prefixes(held)
        return True

    def _all_can_end_in(self, slots: int) -> bool:
        return all(request.most_slots <= slots for request in self._accepted())

    def _accepted(self) -> list[Request]:
        return [request for request in (*self.running, *self.waiting) if request.can_start]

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
                    self._preempt(self._victim())

    def _admit(self) -> None:
        while self._admit_next():
            pass

    def _admit_next(self) -> bool:
        running = Counter(request.prefix.owner for request in self.running)
        size, is_draining = self._pool.size, False
        for owner, queue in self.waiting.in_turn(running):
            if is_draining and running[owner]:
                break
            request = next((r for r in queue if r.can_start and len(r.tokens) <= size), None)
            if request and within_share(running, owner, self._config.running):
                if self._start(request):
                    return True
                # If busy owners took each slot that came free, a large prompt would never fit.
                is_draining |= not running[owner]
        return False

    def _start(self, request: Request) -> bool:
        reused = self._turns.reuse(request.scope, request.tokens[:-1], request.control_tokens)
        needed = len(request.tokens) - len(reused)
        fits = self._free_up(needed + _GROWTH_ROOM * len(self.running))
        if not fits and not self._reclaim(request, needed):
            self._pool.give_back(reused)
            return False
        request.slots, request.computed = reused + self._pool.take(needed), len(reused)
        if request.cached_tokens is None:
            request.cached_tokens = request.resident_length + len(reused)
        self.waiting.take(request.prefix.owner, request)
        self.running.append(request)
        return True

    def _start_probes(self, counts: dict[Request, int]) -> dict[Request, int]:
        """A step stores all KV of a layer before it attends, so a probe can read what its
        request computes in the same step."""
        started = {}
        for request, count in counts.items():
            if not (probe := request.probe) or count < request.pending:
                continue
            request.probe = None
            probe.bind(request.resident, request.resident_length)
            shared = shared_length(request.tokens, probe.tokens[:-1])
            if self._free_up(own := len(probe.tokens) - shared):
                probe.slots = self._pool.share(request.slots[:shared]) + self._pool.take(own)
                probe.computed, started[probe] = shared, own
                self.running.append(probe)
            else:
                self.waiting.add(probe.prefix.owner, probe, first=True)
        return started

    def _reclaim(self, request: Request, needed: int) -> bool:
        """Free slots for a request within its owner's share, from owners that are beyond theirs."""
        owner, held = request.prefix.owner, self._held()
        owners = len(held.keys() | {owner})
        share = self._pool.size // owners
        if owners == 1 or held[owner] + len(request.tokens) > share:
            return False
        growth = _GROWTH_ROOM * sum(each.prefix.owner == owner for each in self.running)
        short = needed + growth - self._pool.free
        victims = []
        for victim in self._preemptible():
            if short > 0 and held[victim.prefix.owner] > share:
                victims.append(victim)
                held[victim.prefix.owner] -= len(victim.slots)
                short -= len(victim.slots)
        if short > 0:
            return False
        for victim in victims:
            self._preempt(victim)
        return self._free_up(needed)

    def _victim(self) -> Request:
        held = self._held()
        return max(
            self._preemptible(),
            key=lambda request: held[request.prefix.owner],
            default=self.running[-1],
        )

    def _preemptible(self) -> list[Request]:
        """Youngest first. Each owner's oldest is spared, or it might be recomputed for ever."""
        youngest_first = self.running[::-1]
        oldest = {request.prefix.owner: request for request in youngest_first}
        return [each for each in youngest_first if oldest[each.prefix.owner] is not each]

    def _held(self) -> Counter[str]:
        held: Counter[str] = Counter()
        for request in self.running:
            held[request.prefix.owner] += len(request.slots)
        return held

    def _settle_what_cannot_fit(self) -> bool:
        """With nothing running, a request that was not let in is larger than the whole pool.

        Returns False if all that is left to do is wait.
        """
        if not (requests := self._accepted()):
            return False
        if any(request.answer for request in requests) and self._prefixes.roll_back():
            return True
        request = next((each for each in requests if not each.answer), requests[0])
        if not request.answer and self._prefixes.changing:
            self.fail(request, Overloaded(_LOADING))
            return True
        if request.answer and self._prefixes.will_free_memory({r.resident for r in requests}):
            return False
        message = (
            f"This request needs more than the {self._pool.size:,} tokens of KV memory left beside "
            "the documents. Shorten it, or raise the KV budget."
        )
        self.fail(request, ContextTooLong(message))
        return True

    def _spans(self, counts: dict[Request, int]) -> list[Work]:
        answering = {
            each for each, count in counts.items() if each.answer and count == each.pending
        }
        rows, spans = sum(counts.values()), list[Work]()
        for request, count in counts.items():
            drafts = self._draft(request, rows, len(answering)) if request in answering else []
            spans.append((request, request.span(count, drafts)))
        return spans

    def _draft(self, request: Request, rows: int, requests: int) -> list[int]:
        grammar = request.sampler.grammar
        if not self._config.drafts or (grammar and requests > _FEW_REQUESTS):
            return []
        index = request.resident.index if request.resident else None
        drafter = self._drafters[request.prefix.owner]
        request.guesses = guesses = drafter.guess(
            index, request.tokens, self.costs.least_chance(rows)
        )
        count = self.costs.paying_drafts([guess.chance for guess in guesses], rows, requests)
        drafts = [guess.token for guess in guesses[:count]]
        del drafts[request.max_tokens - len(request.answer) - 1 :]
        drafts = grammar.allowed_start(drafts) if grammar else drafts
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
        self.waiting.add(request.prefix.owner, request, first=True)

    def _trim(self, request: Request, length: int) -> None:
        self._pool.give_back(request.slots[length:])
        del request.slots[length:]
