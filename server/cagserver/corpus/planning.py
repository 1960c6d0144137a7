"""The KV plan: which corpora stay resident, and why the others are answered by retrieval."""

from collections.abc import Mapping
from dataclasses import dataclass

from cagserver.engines.embedded import prefix_room
from cagserver.settings import Mode, ModeChoice

_ROOM_FOR_A_CONVERSATION = 1024
_LEAST_ROOM = 128
"""What `mode = "full"` must still leave for a question and its answer."""
PADDING = 64
"""What an engine may add to a resident prefix, to fill its last block."""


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


def working_room(capacity: int) -> int:
    """KV that `auto` keeps free, for running requests and the changed part of a reload."""
    return max(_ROOM_FOR_A_CONVERSATION, capacity // 4)


def least_working_room(capacity: int) -> int:
    """What is kept free even of a corpus that demands full mode."""
    return capacity - prefix_room(capacity)


def plan(
    corpora: Mapping[str, tuple[ModeChoice, int]], window: int, capacity: int
) -> dict[str, Placement]:
    """Place each tenant's corpus, given its wish and its tokens.

    Those that demand full mode go first, then the smallest, which keeps the most tenants warm.
    The order of arrival plays no part, so that servers which share an engine agree.
    """
    placements = {}
    free = capacity
    for name in sorted(corpora, key=lambda n: (corpora[n][0] != "full", corpora[n][1], n)):
        wish, tokens = corpora[name]
        placements[name] = _place(wish, tokens, window, free, capacity)
        if placements[name].mode == "full":
            free -= tokens + PADDING
    return placements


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
