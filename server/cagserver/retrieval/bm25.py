"""BM25 over three kinds of term: stems, pairs of adjacent stems, and fragments of words."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from zlib import crc32

import numpy as np
import numpy.typing as npt

from cagserver.retrieval.words import Stems, fragments, function_words, words

Scores = npt.NDArray[np.float32]
"""One for each passage."""

_SATURATION = 0.6
_LENGTH_PENALTY = 0.75
_PAIR_WEIGHT = 0.3
_FRAGMENTS_WEIGHT = 1.0
_GRAMMAR_WEIGHT = 0.15
_MOST_QUERY_TERMS = 500


@dataclass(frozen=True, slots=True)
class Bag:
    """The terms of one passage. A term is a 32-bit hash, so bags need no shared vocabulary."""

    terms: npt.NDArray[np.uint32]
    counts: npt.NDArray[np.uint8]
    length: int


class Bagger:
    """Makes bags, analysing each distinct word once."""

    def __init__(self) -> None:
        self.stems = Stems()
        self._terms_of: dict[str, list[int]] = {}

    def bag(self, text: str) -> Bag:
        found = words(text)
        for word in set(found).difference(self._terms_of):
            self._terms_of[word] = [_stem_term(self.stems[word]), *_fragment_terms(word)]
        singles = [self._terms_of[word] for word in found]
        pairs = (_pair_term(first[0], second[0]) for first, second in pairwise(singles))
        terms = np.fromiter(chain(*singles, pairs), np.uint32)
        distinct, counts = np.unique(terms, return_counts=True)
        return Bag(distinct, counts.clip(max=255).astype(np.uint8), len(found))


def query_terms(text: str, stems: Stems) -> dict[int, float]:
    """Each term of a query with its weight."""
    found = words(text)
    grammar = function_words(text, found)
    weights: dict[int, float] = {}
    for word in dict.fromkeys(found):
        weights[_stem_term(stems[word])] = _GRAMMAR_WEIGHT if word in grammar else 1.0
        if word not in grammar:
            terms = _fragment_terms(word)
            for term in terms:
                weights[term] = _FRAGMENTS_WEIGHT / len(terms)
    for first, second in pairwise(found):
        content = (first not in grammar) + (second not in grammar)
        term = _pair_term(_stem_term(stems[first]), _stem_term(stems[second]))
        weights[term] = _PAIR_WEIGHT * content / 2
    return weights


class Bm25:
    def __init__(self, bags: Sequence[Bag]) -> None:
        self._size = len(bags)
        terms = np.concatenate([np.zeros(0, np.uint32), *(bag.terms for bag in bags)])
        counts = np.concatenate([np.zeros(0, np.uint8), *(bag.counts for bag in bags)])
        owners = np.repeat(np.arange(len(bags), dtype=np.int32), [len(bag.terms) for bag in bags])
        lengths = np.array([bag.length for bag in bags], np.float32)
        relative = lengths * (len(bags) / max(1.0, float(lengths.sum())))
        self._damping = _SATURATION * (1 - _LENGTH_PENALTY + _LENGTH_PENALTY * relative)
        # Postings: parallel arrays sorted by term.
        order = np.argsort(terms)
        self._terms, self._owners, self._counts = terms[order], owners[order], counts[order]

    def scores(self, query: dict[int, float]) -> Scores:
        """1 for a passage of average length that has every term once."""
        starts, ends = self._postings(list(query))
        weights = np.fromiter(query.values(), np.float32) * self._idf(ends - starts)
        weights /= weights.sum() or 1
        weights[starts == ends] = 0
        chosen = np.argsort(-weights, kind="stable")[:_MOST_QUERY_TERMS]
        starts, lengths = starts[chosen], (ends - starts)[chosen]
        # The postings of all those terms, end to end.
        at = np.arange(lengths.sum()) + np.repeat(starts + lengths - lengths.cumsum(), lengths)
        owners, counts = self._owners[at], self._counts[at]
        gains = np.repeat(weights[chosen], lengths) * counts / (counts + self._damping[owners])
        return (np.bincount(owners, gains, self._size) * (1 + _SATURATION)).astype(np.float32)

    def rarity(self, stems: Sequence[str]) -> dict[str, float]:
        """Each stem's inverse document frequency, where one that occurs nowhere has 1."""
        starts, ends = self._postings([_stem_term(stem) for stem in stems])
        rarities = self._idf(ends - starts) / self._idf(np.zeros(1, np.intp))
        return dict(zip(stems, rarities.tolist(), strict=True))

    def _postings(self, terms: list[int]) -> tuple[npt.NDArray[np.intp], npt.NDArray[np.intp]]:
        wanted = np.array(terms, np.uint32)
        return self._terms.searchsorted(wanted), self._terms.searchsorted(wanted, "right")

    def _idf(self, holders: npt.NDArray[np.intp]) -> Scores:
        return np.log((self._size + 2) / (holders + 0.5)).astype(np.float32)


def _stem_term(stem: str) -> int:
    return crc32(stem.encode())


def _fragment_terms(word: str) -> list[int]:
    return [crc32(f" {fragment}".encode()) for fragment in fragments(word)]


def _pair_term(first: int, second: int) -> int:
    return (first * 0x9E3779B1 + second) & 0xFFFFFFFF
