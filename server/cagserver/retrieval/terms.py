"""What texts are matched by: stems, pairs of adjacent stems, fragments of words, and codes.

A term is a 32-bit hash, so documents need no shared vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, starmap
from zlib import crc32

import numpy as np
import numpy.typing as npt

from cagserver.retrieval.sentences import MOST_SENTENCES
from cagserver.retrieval.words import Stems, codes, fragments, function_words, words

_PAIR_WEIGHT = 0.3
_FRAGMENTS_WEIGHT = 1.0
_GRAMMAR_WEIGHT = 0.15


@dataclass(frozen=True, slots=True)
class Bag:
    """The terms of one passage."""

    terms: npt.NDArray[np.uint32]
    """Sorted."""
    masks: npt.NDArray[np.uint32]
    """For each term, a bit for each sentence that has it. The top bit stands for the context."""
    stems: npt.NDArray[np.uint32]
    """Those of its text, in their order."""
    sentences: int
    length: int
    """In words, with the context."""

    def masks_of(self, terms: npt.NDArray[np.uint32]) -> npt.NDArray[np.uint32]:
        if not len(self.terms):
            return np.zeros_like(terms)
        at = self.terms.searchsorted(terms)
        masks: npt.NDArray[np.uint32] = self.masks.take(at, mode="clip")
        masks *= self.terms.take(at, mode="clip") == terms
        return masks


def holds(bags: Sequence[Bag], terms: npt.NDArray[np.uint32]) -> npt.NDArray[np.float64]:
    """1 or 0, with a column for each term. Each bag has a row for each sentence, and then one for
    its context."""
    masks = np.array([bag.masks_of(terms) for bag in bags])
    masks = masks.repeat([bag.sentences + 1 for bag in bags], axis=0)
    bits = np.array([n for bag in bags for n in (*range(bag.sentences), MOST_SENTENCES)], np.uint32)
    return (masks >> bits[:, None] & 1).astype(np.float64)


class Bagger:
    """Makes bags, analysing each distinct word once."""

    def __init__(self) -> None:
        self.stems = Stems()
        self._terms_of: dict[str, list[int]] = {}

    def bag(self, sentences: Sequence[str], place: str = "", table_header: str = "") -> Bag:
        """The place and the header are the context, which every sentence is read in."""
        found = [self._terms(text) for text in (*sentences, f"{place}\n{table_header}")]
        found[-1][0].extend(map(place_term, self.stems.of(place)))
        terms = np.fromiter(chain.from_iterable(each for each, _ in found), np.uint32)
        bits = np.array([1 << n for n in (*range(len(sentences)), MOST_SENTENCES)], np.uint32)
        distinct, which = np.unique(terms, return_inverse=True)
        masks = np.zeros_like(distinct)
        np.bitwise_or.at(masks, which, bits.repeat([len(each) for each, _ in found]))
        stems = np.fromiter(chain.from_iterable(each for _, each in found[:-1]), np.uint32)
        return Bag(distinct, masks, stems, len(sentences), len(stems) + len(found[-1][1]))

    def _terms(self, text: str) -> tuple[list[int], list[int]]:
        """All of them, and the stems alone."""
        found = words(text)
        for word in set(found).difference(self._terms_of):
            self._terms_of[word] = [stem_term(self.stems[word]), *_fragment_terms(word)]
        singles = [self._terms_of[word] for word in found]
        stems = [terms[0] for terms in singles]
        pairs = starmap(_pair_term, pairwise(stems))
        return [*chain(*singles, pairs), *map(code_term, codes(text))], stems


class Query:
    """The terms of a question, by kind."""

    def __init__(self, text: str, stems: Stems) -> None:
        found = words(text)
        grammar = function_words(text, found)
        self.text = text
        self.stems = [stem_term(stems[word]) for word in found]
        """The terms of all its stems, in their order."""
        self.words = [word for word in dict.fromkeys(found) if word not in grammar]
        """The words that carry meaning."""
        self.subjects = {stems[word]: _fragment_terms(word) for word in self.words}
        """Their stems, each with the fragments of its word."""
        self.grammar = sorted({stem_term(stems[word]) for word in grammar})
        self.pairs = {
            _pair_term(stem_term(stems[first]), stem_term(stems[second])): (
                (first not in grammar) + (second not in grammar)
            )
            for first, second in pairwise(found)
        }
        """Each with the number of its words that carry meaning."""
        self.codes = list(dict.fromkeys(codes(text)))
        self.reliance = 2 / max(2, len(self.subjects))
        """On earlier turns, from 0 to 1: the less a question says, the more."""

    def weights(self) -> dict[int, float]:
        """Each term with its weight in BM25."""
        weights = dict.fromkeys(self.grammar, _GRAMMAR_WEIGHT)
        for stem, parts in self.subjects.items():
            weights[stem_term(stem)] = 1.0
            weights |= dict.fromkeys(parts, _FRAGMENTS_WEIGHT / len(parts))
        return weights | {pair: _PAIR_WEIGHT * said / 2 for pair, said in self.pairs.items()}


def stem_term(stem: str) -> int:
    return crc32(stem.encode())


def place_term(stem: str) -> int:
    """A stem as it stands in a path or a heading."""
    return crc32(f"/{stem}".encode())


def code_term(code: str) -> int:
    return crc32(f"={code}".encode())


def _fragment_terms(word: str) -> list[int]:
    return [crc32(f" {fragment}".encode()) for fragment in fragments(word)]


def _pair_term(first: int, second: int) -> int:
    return (first * 0x9E3779B1 + second) & 0xFFFFFFFF
