"""The KV plan: which corpora stay resident, and why the others are answered by retrieval."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from cagserver.engines.embedded.budget import prefix_room
from cagserver.engines.protocol import Engine
from cagserver.settings import Mode, ModeChoice

_ROOM_FOR_A_CONVERSATION = 1024
_LEAST_ROOM = 128
"""What `mode = "full"` must still leave for a question and its answer."""
PADDING = 64
"""What an engine may add to a resident prefix, to fill its last block."""

Wish = tuple[ModeChoice, int]
"""The mode that a tenant's settings ask for, and its corpus's tokens."""


@dataclass(frozen=True)
class Placement:
    mode: Mode
    reason: str
    refused: bool = False
    """Full mode was demanded and cannot be had."""
    temporary: bool = False
    """It is planned for full mode, and not yet warm."""

    @property
    def public_reason(self) -> str:
        """For a tenant's keys. A failed warm-up's own words may name the server's files."""
        return "the corpus is not warm yet" if self.temporary else self.reason

    @property
    def refusal(self) -> str:
        return (
            f"The corpus is too large for full mode: {self.reason}. "
            "Use --mode auto, fewer documents or a model with more room."
        )


WARMING = Placement("retrieval", "the corpus is being warmed", temporary=True)


def working_room(capacity: int) -> int:
    """KV that `auto` keeps free, for running requests and the changed part of a reload."""
    return max(_ROOM_FOR_A_CONVERSATION, capacity // 4)


def least_working_room(capacity: int) -> int:
    """What is kept free even of a corpus that demands full mode."""
    return capacity - prefix_room(capacity)


def plan(corpora: Mapping[str, Wish], window: int, capacity: int) -> dict[str, Placement]:
    """Place each tenant's corpus, given its wish and its tokens.

    Those that demand full mode go first, then the smallest, which keeps the most tenants warm.
    The order of arrival plays no part, so that servers which share an engine agree.
    """
    placements = {}
    free = capacity
    for name in sorted(corpora, key=lambda name: precedence(name, corpora[name])):
        wish, tokens = corpora[name]
        placements[name] = _place(wish, tokens, window, free, capacity)
        if placements[name].mode == "full":
            free -= tokens + PADDING
    return placements


def precedence(name: str, wish: Wish) -> tuple[bool, int, str]:
    return wish[0] != "full", wish[1], name


def _place(wish: ModeChoice, tokens: int, window: int, free: int, capacity: int) -> Placement:
    if wish == "retrieval":
        return Placement("retrieval", "the settings ask for retrieval")
    demanded = wish == "full"
    talk = _LEAST_ROOM if demanded else _ROOM_FOR_A_CONVERSATION
    spare = free - PADDING - (least_working_room if demanded else working_room)(capacity)
    if tokens + talk > window:
        reason = (
            f"{tokens:,} tokens and {talk:,} for a conversation exceed the window of {window:,}"
        )
    elif tokens > spare:
        reason = f"{tokens:,} tokens exceed the {max(spare, 0):,} that KV memory has to spare"
    else:
        return Placement("full", f"{tokens:,} tokens fit the window of {window:,} and KV memory")
    return Placement("retrieval", reason, refused=demanded)


class KvPlan:
    """The plan of a running server, which is all that its tenants' loaders share."""

    def __init__(self, engine: Engine) -> None:
        self.on_change: Callable[[str], None] = lambda name: None
        self._engine = engine
        self._wishes: dict[str, Wish] = {}
        self._placements: dict[str, Placement] = {}
        self._made_for: tuple[int, int] | None = None

    def placement(self, name: str) -> Placement | None:
        # An engine that restarts may come back with other sizes.
        if self._made_for != (sizes := (self._engine.window, self._engine.capacity)):
            self._placements, self._made_for = plan(self._wishes, *sizes), sizes
        return self._placements.get(name)

    def refusal(self, name: str, wish: Wish) -> str | None:
        """Why full mode cannot be had, if so. Nor may it cost another that demands it its place."""
        if wish[0] != "full":
            return None
        trial = plan(self._wishes | {name: wish}, self._engine.window, self._engine.capacity)
        return next((each.refusal for each in (trial[name], *trial.values()) if each.refused), None)

    def set(self, name: str, wish: Wish | None) -> None:
        if self._wishes.pop(name, None) != wish:
            self._made_for = None
        if wish:
            self._wishes[name] = wish
        self.on_change(name)
