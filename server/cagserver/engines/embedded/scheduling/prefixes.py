"""The life of a prefix: waiting for room, filled, resident, and retired once nobody uses it."""

from collections import Counter
from collections.abc import Callable, Container
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto

from torch import Tensor

from cagserver.engines.embedded.budget import prefix_room
from cagserver.engines.embedded.decoding.drafts import NgramIndex
from cagserver.engines.embedded.kv import KvShape, block_size, copy_tokens, shared_length
from cagserver.engines.embedded.scheduling.jobs import OwnerJobs
from cagserver.engines.embedded.scheduling.snapshots import Snapshots
from cagserver.engines.embedded.step import Span
from cagserver.engines.protocol import OutOfRoom, Prefix, PrefixHealth, Warmth
from cagserver.errors import CagError, Unavailable

Watcher = Callable[[int | Warmth | CagError], None]
"""Told how many tokens are done, and in the end the outcome."""


class PrefixState(Enum):
    WAITING = auto()
    RESTORING = auto()
    FILLING = auto()
    READY = auto()
    ABANDONED = auto()


@dataclass(eq=False)
class CachedPrefix:
    prefix: Prefix
    fresh: bool
    watchers: list[Watcher]
    state: PrefixState = PrefixState.WAITING
    block: Tensor | None = None
    index: NgramIndex | None = None
    filled: int = 0
    reused: int = 0
    retired: bool = False
    """It takes no new requests, and goes when its last one has ended."""
    was_rolled_back: bool = False
    """It has given its block back to an answer, and takes one again only when it can keep it."""
    restoring: Future[int] | None = None
    storing: Future[None] | None = None
    cold_starts: Counter[str] = field(default_factory=Counter)

    @property
    def length(self) -> int:
        return len(self.prefix.token_ids)

    @property
    def size(self) -> int:
        return block_size(self.length)

    def span(self, most: int) -> Span:
        """The next tokens to prefill."""
        tokens = list(self.prefix.token_ids[self.filled : self.filled + most])
        return Span(self.prefix.owner, tokens, self.block, self.filled, None, 0)


class Prefixes:
    """Belongs to the step loop's thread. Only `health` may be called from another."""

    def __init__(
        self, shape: KvShape, capacity: int, snapshots: Snapshots | None, wake: Callable[[], None]
    ) -> None:
        self._shape = shape
        self._room = prefix_room(capacity)
        self._snapshots = snapshots
        self._wake = wake
        # In order, so that an erasure never overtakes the write before it.
        self._disk = OwnerJobs()
        self.residents: list[CachedPrefix] = []
        if snapshots:
            snapshots.erase_unfinished()

    @property
    def held(self) -> int:
        """The tokens of KV memory that blocks take now."""
        return sum(resident.size for resident in self.residents if resident.block is not None)

    @property
    def claimed(self) -> int:
        """What blocks will take once those that wait only for requests to end have theirs."""
        claimed = self.held
        for resident in self._current():
            if resident.state is PrefixState.WAITING and claimed + resident.size <= self._room:
                claimed += resident.size
        return claimed

    @property
    def changing(self) -> bool:
        """Whether a prefix is on its way in or out, so that memory may soon be free again."""
        replacing = len({r.prefix.owner for r in self.residents}) < len(self.residents)
        return replacing or any(
            r.retired or r.state is not PrefixState.READY for r in self.residents
        )

    @property
    def filled(self) -> list[CachedPrefix]:
        """Those that lack only `complete`."""
        filling = (each for each in self.residents if each.state is PrefixState.FILLING)
        return [each for each in filling if each.filled == each.length]

    def would_hold_up(self, resident: CachedPrefix | None) -> bool:
        """Whether a reload needs a request on this prefix to make do with the memory left now."""
        if resident and self._is_leaving(resident):
            return True
        unready = (each for each in self._current() if each.state is not PrefixState.READY)
        return bool(self.filled) or any(each.was_rolled_back for each in unready)

    def will_free_memory(self, used: Container[CachedPrefix | None]) -> bool:
        """Whether a block will go, or can soon be rolled back, while these stay in use."""
        return any(
            self._is_leaving(each) or each.state is PrefixState.RESTORING
            for each in self.residents
            if each.block is not None and each not in used
        )

    def health(self, prefix: Prefix) -> PrefixHealth:
        if not (same := self._same(prefix)):
            return PrefixHealth(0.0, "it is not resident")
        resident = same[0]
        reason = None if resident.state is PrefixState.READY else "it is being prefilled"
        return PrefixHealth(resident.filled / resident.length, reason, dict(resident.cold_starts))

    def warm(self, prefix: Prefix, fresh: bool, watcher: Watcher) -> None:
        same = self._same(prefix)
        for resident in same:
            if resident.state is PrefixState.READY and not fresh:
                watcher(Warmth(resident.length))
                return
            if resident.state is not PrefixState.READY and (resident.fresh or not fresh):
                resident.watchers.append(watcher)
                return
        new = CachedPrefix(prefix, fresh, [watcher])
        others = sum(resident.size for resident in self._current() if resident not in same)
        if others + new.size > self._room:
            watcher(_out_of_room(new.length, self._room - others))
            return
        for old in same:
            new.cold_starts = old.cold_starts.copy()
            if old.state is not PrefixState.READY:
                new.watchers += old.watchers
                self._abandon(old)
            elif others + 2 * new.size > self._room:
                old.retired = True
        self.residents.append(new)

    def unwatch(self, watcher: Watcher) -> None:
        for resident in self.residents:
            if watcher in resident.watchers:
                resident.watchers.remove(watcher)
                if not resident.watchers:
                    self._abandon(resident)

    def release(self, prefix: Prefix) -> None:
        for resident in self._same(prefix):
            resident.retired = True
            if resident.state is not PrefixState.READY:
                self.fail(resident, Unavailable("The documents changed while warming. Try again."))
        # One that leaves to make room for its successor still has most of that one's KV on disk.
        if any(each.prefix.owner == prefix.owner for each in self._current()):
            self.erase_snapshots(prefix.owner)

    def erase_snapshots(self, owner: str) -> Future[None]:
        """All of the owner's but those of its resident prefixes."""
        if not self._snapshots:
            nothing: Future[None] = Future()
            nothing.set_result(None)
            return nothing
        current = [resident.prefix for resident in self._current()]
        return self._disk.submit(owner, self._snapshots.keep_only, owner, current)

    def find(self, prefix: Prefix, suffix: list[int]) -> tuple[CachedPrefix | None, int]:
        """The resident that serves a prompt best, and how many of its tokens do."""
        if same := self._same(prefix):
            resident, length = same[0], same[0].length
        else:
            closest, length = self._closest(prefix)
            # Attention reads a whole block, however little of it is used.
            if closest is None or length < closest.length // 4:
                return None, 0
            resident = closest
        # The prompt's last token has to be run, for its logits.
        length = min(length, len(prefix.token_ids) + len(suffix) - 1)
        return (resident, length) if length else (None, 0)

    def sweep(self, used: set[CachedPrefix]) -> list[CachedPrefix]:
        """Drop, and return, the retired residents that nothing uses."""
        gone = [
            resident
            for resident in self.residents
            if resident.retired
            and resident not in used
            and (resident.restoring is None or resident.restoring.done())
            and not (resident.storing and resident.storing.running())
        ]
        for resident in gone:
            self.residents.remove(resident)
            resident.block = resident.index = None
        return gone

    def advance(self, make_room: Callable[[CachedPrefix], bool]) -> None:
        """Move prefixes on, as far as that takes no forward pass."""
        for resident in self._current():
            if resident.state is PrefixState.WAITING and self.held + resident.size <= self._room:
                if make_room(resident):
                    self._begin(resident)
            elif (
                resident.state is PrefixState.RESTORING
                and (job := resident.restoring)
                and job.done()
            ):
                self._start_filling(resident, job.result())

    def next_to_fill(self, but: Container[str]) -> CachedPrefix | None:
        """The nearest to its end, so that a small edit need not wait for another's whole corpus."""
        filling = [
            resident
            for resident in self.residents
            if resident.state is PrefixState.FILLING
            and resident.filled < resident.length
            and resident.prefix.owner not in but
        ]
        return min(filling, key=lambda resident: resident.length - resident.filled, default=None)

    def record(self, resident: CachedPrefix, count: int) -> None:
        resident.filled += count
        for watcher in resident.watchers:
            watcher(resident.filled)

    def roll_back(self) -> bool:
        """Take back the block of a prefix that is not in use yet, if there is one."""
        filling = [each for each in self._current() if each.state is PrefixState.FILLING]
        if not filling:
            return False
        resident = min(filling, key=lambda resident: resident.filled - resident.reused)
        resident.state, resident.block, resident.filled = PrefixState.WAITING, None, 0
        resident.was_rolled_back = True
        return True

    def complete(self, resident: CachedPrefix) -> None:
        assert resident.block is not None
        resident.state = PrefixState.READY
        resident.index = NgramIndex(resident.prefix.token_ids)
        for old in self._same(resident.prefix):
            old.retired = old is not resident
        self.erase_snapshots(resident.prefix.owner)
        if self._snapshots:
            resident.storing = self._disk.submit(
                resident.prefix.owner, _store, self._snapshots, resident
            )
            resident.storing.add_done_callback(lambda _: self._wake())
        for watcher in resident.watchers:
            watcher(Warmth(resident.reused))
        resident.watchers = []
        self._wake()  # to drop the one that it replaces

    def fail(self, resident: CachedPrefix, error: CagError) -> None:
        for watcher in resident.watchers:
            watcher(error)
        self._abandon(resident)

    def close(self) -> None:
        self._disk.join()
        self.residents.clear()

    def _begin(self, resident: CachedPrefix) -> None:
        try:
            block = resident.block = self._shape.new_block(resident.length)
        except (RuntimeError, OSError):
            self.fail(resident, OutOfRoom("The device is out of memory. Lower the KV budget."))
            return
        source, length = (None, 0) if resident.fresh else self._closest(resident.prefix)
        if source and source.block is not None:
            copy_tokens(source.block, block, length)
        elif self._snapshots and not resident.fresh:
            resident.state = PrefixState.RESTORING
            resident.restoring = self._disk.submit(
                resident.prefix.owner, self._snapshots.restore, resident.prefix, block
            )
            resident.restoring.add_done_callback(lambda _: self._wake())
            return
        self._start_filling(resident, length)

    def _start_filling(self, resident: CachedPrefix, reused: int) -> None:
        resident.state, resident.reused = PrefixState.FILLING, reused
        if reused < resident.length and not resident.was_rolled_back:
            cause = "forced" if resident.fresh else "edit" if reused else "start"
            resident.cold_starts = resident.cold_starts + Counter([cause])
        self.record(resident, reused)

    def _abandon(self, resident: CachedPrefix) -> None:
        resident.state, resident.retired, resident.watchers = PrefixState.ABANDONED, True, []

    def _is_leaving(self, resident: CachedPrefix) -> bool:
        later = self.residents[self.residents.index(resident) + 1 :]
        return resident.retired or any(
            each.prefix.owner == resident.prefix.owner
            and each.state is PrefixState.READY
            and not each.retired
            for each in later
        )

    def _current(self) -> list[CachedPrefix]:
        return [resident for resident in tuple(self.residents) if not resident.retired]

    def _same(self, prefix: Prefix) -> list[CachedPrefix]:
        """At most two: one that is ready, then the one that is to replace it."""
        return [resident for resident in self._current() if resident.prefix.key == prefix.key]

    def _closest(self, prefix: Prefix) -> tuple[CachedPrefix | None, int]:
        matches = [
            (resident, shared_length(resident.prefix.token_ids, prefix.token_ids))
            for resident in reversed(self.residents)
            if resident.state is PrefixState.READY and resident.prefix.owner == prefix.owner
        ]
        return max(matches, key=lambda match: match[1], default=(None, 0))


def _store(snapshots: Snapshots, resident: CachedPrefix) -> None:
    # The block is fetched only now, so that writes queued on a slow disk keep no old one alive.
    if (block := resident.block) is not None and not resident.retired:
        snapshots.store(resident.prefix, block, replace=resident.fresh)


def _out_of_room(tokens: int, room: int) -> OutOfRoom:
    return OutOfRoom(
        f"A prefix of {tokens:,} tokens does not fit in KV memory, which has room for "
        f"{max(room, 0):,} more. Raise the KV budget, or use retrieval."
    )
