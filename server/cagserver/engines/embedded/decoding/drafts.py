"""Guesses at the next tokens, from where the latest ones occur in texts seen before.

Those are the request itself and its prefix, never another request. A GPU waits while this runs for
every request in every step, so it makes few calls.
"""

import struct
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_LONGEST_DRAFT = 12
_LONGEST_MATCH = 8
_MOST_CANDIDATES = 32
_MEMORY = 200
"""About how many outcomes an acceptance rate reflects."""

_Kind = tuple[str, int, int]
"""The text that a guess comes from, the length of the match, and how far its places agree."""


class Guess(NamedTuple):
    token: int
    kind: _Kind
    chance: float
    """That this guess and all before it are right."""


class _Matches(NamedTuple):
    """The places in a text that most of the latest tokens lead to."""

    source: str
    text: Sequence[int]
    places: list[int]
    length: int


class NgramIndex:
    """A prefix's places, sorted by the tokens that lead to them, from the latest backwards."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        padded = np.array([2**31] * _LONGEST_MATCH + list(tokens), dtype=">u4")
        windows = sliding_window_view(padded, _LONGEST_MATCH)[1:-1, ::-1]
        keys = windows.copy().view(f"S{4 * _LONGEST_MATCH}")[:, 0]
        self._places = keys.argsort(kind="stable")
        self._keys = keys[self._places]

    def matches(self, tokens: list[int]) -> _Matches:
        latest = tokens[: -_LONGEST_MATCH - 1 : -1]
        key = struct.pack(f">{len(latest)}I", *latest)
        at = int(self._keys.searchsorted(key))
        neighbours = self._places[max(0, at - 1) : at + 1].tolist()
        length = max((_match_length(self._tokens, each, tokens) for each in neighbours), default=0)
        places: list[int] = []
        if key := key[: 4 * length]:
            first, end = self._keys.searchsorted([key, key + b"\xff"]).tolist()
            places = self._places[first : end : -(-(end - first) // _MOST_CANDIDATES)].tolist()
        return _Matches("prefix", self._tokens, places, length)


class Drafter:
    """Learns, for one owner, how often each kind of guess is right."""

    def __init__(self) -> None:
        self._rates: dict[_Kind, tuple[float, int]] = {}

    def guess(self, index: NgramIndex | None, tokens: list[int], least: float) -> list[Guess]:
        """Guesses up to and including the first whose chance is below `least`.

        That one is not worth verifying, but its outcome is still seen, so rates can recover.
        """
        found = [_own_matches(tokens), *([index.matches(tokens)] if index else [])]
        options = [self._follow(matches, least) for matches in found if matches.places]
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

    def _follow(self, matches: _Matches, least: float) -> list[Guess]:
        """Go on from the matches, at each token with the most of them."""
        source, text, places, length = matches
        guesses: list[Guess] = []
        chance, last = 1.0, len(text) - 1
        while chance >= least and len(guesses) < _LONGEST_DRAFT:
            if not (places := [place + 1 for place in places if place < last]):
                break
            token, agreement = text[places[0]], 2
            if len(places) > 1:
                votes = Counter([text[place] for place in reversed(places)])
                token = max(votes, key=votes.__getitem__)
                agreement = 3 * votes[token] // len(places)
                places = [place for place in places if text[place] == token]
            kind = source, min(length + len(guesses), _LONGEST_MATCH), agreement
            chance *= self._rate(kind)[0]
            guesses.append(Guess(token, kind, chance))
        return guesses


def _own_matches(tokens: list[int]) -> _Matches:
    places = [-1]
    with suppress(ValueError):
        while True:
            places.append(tokens.index(tokens[-1], places[-1] + 1, -1))
    lengths = {at: _match_length(tokens, at, tokens) for at in places[1:][-_MOST_CANDIDATES:]}
    length = max(lengths.values(), default=0)
    return _Matches("request", tokens, [at for at in lengths if lengths[at] == length], length)


def _match_length(text: Sequence[int], place: int, tokens: list[int]) -> int:
    """How many of the latest tokens stand in the text, ending at this place."""
    length, most = 0, min(_LONGEST_MATCH, place + 1, len(tokens))
    while length < most and text[place - length] == tokens[-1 - length]:
        length += 1
    return length
