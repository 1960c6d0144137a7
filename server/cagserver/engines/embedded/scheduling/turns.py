"""The KV of finished requests, kept for the next turn of their conversations."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from cagserver.engines.embedded.kv import SlotPool, shared_length

_MOST_TURNS = 256

Scope = tuple[str, object, int]
"""What comes before a turn's tokens: the owner, a resident prefix, and how much of it."""


@dataclass(frozen=True, eq=False)
class CachedTurn:
    scope: Scope
    tokens: list[int]
    prompt_length: int
    slots: list[int]

    def reusable(self, tokens: list[int], control_tokens: Collection[int]) -> int:
        """Whole messages only. What is reused shows in `cached_tokens` and in the time taken, so
        with part of a message, one user could spell out another's prompt token by token."""
        length = shared_length(self.tokens, tokens)
        if length >= self.prompt_length - 1:
            return length
        return next((end for end in range(length, 0, -1) if tokens[end - 1] in control_tokens), 0)


class TurnCache:
    def __init__(self, pool: SlotPool, most_tokens: int) -> None:
        self._pool = pool
        self._most_tokens = most_tokens
        self._turns: list[CachedTurn] = []

    def keep(self, scope: Scope, tokens: list[int], prompt_length: int, slots: list[int]) -> None:
        """Take over a request's slots."""
        if not 0 < len(slots) <= self._most_tokens:
            self._pool.give_back(slots)
            return
        self.drop(lambda turn: turn.scope == scope and turn.tokens == tokens[: len(turn.tokens)])
        self._turns.append(CachedTurn(scope, tokens[: len(slots)], prompt_length, slots))
        while (
            len(self._turns) > _MOST_TURNS
            or sum(len(turn.slots) for turn in self._turns) > self._most_tokens
        ):
            self.drop_oldest()

    def reuse(self, scope: Scope, tokens: list[int], control_tokens: Collection[int]) -> list[int]:
        """A share in the slots of as many leading tokens as any turn holds."""
        best: list[int] = []
        for turn in self._turns:
            more = len(best) + 1
            if turn.tokens[:more] == tokens[:more] and turn.scope == scope:
                best = max(best, turn.slots[: turn.reusable(tokens, control_tokens)], key=len)
        return self._pool.share(best)

    def drop_oldest(self) -> bool:
        if not self._turns:
            return False
        self._pool.give_back(self._turns.pop(0).slots)
        return True

    def drop(self, condition: Callable[[CachedTurn], bool]) -> None:
        for turn in [turn for turn in self._turns if condition(turn)]:
            self._turns.remove(turn)
            self._pool.give_back(turn.slots)
