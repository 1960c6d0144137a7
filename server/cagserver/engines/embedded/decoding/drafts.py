"""Guesses at the next tokens, from where the latest ones occur in texts seen before.

Those are the request itself and its prefix, never another request.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_LONGEST_DRAFT = 12
_LONGEST_MATCH = 8
_MOST_CANDIDATES = 32
_MEMORY = 200
"""About how many outcomes an acceptance rate reflects."""

_Kind = tuple[str, int, int]
"""The text that a guess comes from, the length of the match, and how far its places agree."""


@dataclass(frozen=True, slots=True)
class Guess:
    token: int
    kind: _Kind
    chance: float
    """That this guess and all before it are right."""


class NgramIndex:
    """Where each token occurs in a prefix."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = np.array(tokens, dtype=np.int64)
        self._places = np.argsort(self.tokens[:-1], kind="stable")
        self._sorted = self.tokens[self._places]

    def places(self, token: int) -> NDArray[np.int64]:
        first, last = self._sorted.searchsorted((token, token + 1))
        return self._places[first:last]


class Drafter:
    """Learns, for one owner, how often each kind of guess is right."""

    def __init__(self) -> None:
        self._rates: dict[_Kind, tuple[float, int]] = {}

    def guess(self, index: NgramIndex | None, tokens: list[int], least: float) -> list[Guess]:
        """Guesses up to and including the first whose chance is below `least`.

        That one is not worth verifying, but its outcome is still seen, so rates can recover.
        """
        own = np.array(tokens, dtype=np.int64)
        sources = [("request", own, np.flatnonzero(own[:-1] == tokens[-1]))]
        if index:
            sources.append(("prefix", index.tokens, index.places(tokens[-1])))
        options = [
            self._follow(source, text, *_longest_matches(text, places, tokens), least)
            for source, text, places in sources
            if len(places)
        ]
        return max(options, key=lambda guesses: guesses[0].chance, default=[])

    def learn(self, guesses: list[Guess], tokens: list[int]) -> None:
        for guess, token in zip(guesses, tokens, strict=False):
            rate, seen = self._rate(guess.kind)
            seen = min(seen + 1, _MEMORY)
            self._rates[guess.kind] = rate + ((guess.token == token) - rate) / seen, seen
            if guess.token != token:
                break

    def _rate(self, kind: _Kind) -> tuple[float, int]:
        _, length, agreement = kind
        return self._rates.get(kind) or (length / (length + 2) * (agreement + 2) / 5, 6)

    def _follow(
        self, source: str, text: NDArray[np.int64], places: list[int], length: int, least: float
    ) -> list[Guess]:
        """Go on from the matches, at each token with the most of them."""
        runs = [text[place + 1 : place + 1 + _LONGEST_DRAFT].tolist() for place in places]
        guesses: list[Guess] = []
        chance = 1.0
        while chance >= least and (votes := [run[0] for run in runs if run]):
            token = max(reversed(votes), key=votes.count)
            agreement = 2 if len(votes) == 1 else 3 * votes.count(token) // len(votes)
            kind = source, min(length + len(guesses), _LONGEST_MATCH), agreement
            chance *= self._rate(kind)[0]
            guesses.append(Guess(token, kind, chance))
            runs = [run[1:] for run in runs if run and run[0] == token]
        return guesses


def _longest_matches(
    text: NDArray[np.int64], places: NDArray[np.int64], tokens: list[int]
) -> tuple[list[int], int]:
    """Of the places of the last token, those that most of the tokens before it also lead to."""
    length = 1
    while length < min(_LONGEST_MATCH, len(tokens)):
        longer = places[
            (places >= length) & (text.take(places - length, mode="clip") == tokens[-1 - length])
        ]
        if not len(longer):
            break
        places, length = longer, length + 1
    return places[-_MOST_CANDIDATES:].tolist(), length
