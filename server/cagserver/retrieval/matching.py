"""Compares a question with a few passages, word by word and sentence by sentence.

Weights are in log-odds. Most were fitted by conditional logistic regression on the tuning half of
the sets of benchmarks/retrieval.py, and rounded.
"""

import re
from collections.abc import Sequence
from itertools import accumulate, chain, compress, islice, pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from cagserver.retrieval.bm25 import Bm25
from cagserver.retrieval.terms import Bag, Query, code_term, holds, stem_term
from cagserver.retrieval.words import codes, is_identifier

_Array = npt.NDArray[np.float64]
"""Wider than a score, so that equal passages tie whichever rows of a product they take."""

# That a passage answers: the shares of the question in its best sentence, and in all of it.
_IN_BEST_SENTENCE = 4.0
_IN_PASSAGE = 3.0
_IN_ORDER = 5.5
_NOT_IN_BEST = 4.0
# That a sentence is the one in its passage.
_IN_SENTENCE = 7.0
_IN_NO_OTHER = 3.5
_IN_PREVIOUS = 3.5
_IN_NEXT = 2.0
_GRAMMAR = 3.5
_GIVES_NUMBER = 2.0
_HAS_CODE = 2.0
_RECALLS = 3.0

_BY_FRAGMENTS = 0.9
_FRAGMENTS_OF_A_WORD = 3
_MOST_WORDS = 100
_ASKS_NUMBER = re.compile(
    r"\b(?:when|how (?:many|much|long|old|large|far|big)|year|date|percent\w*"
    r"|wann|wie ?(?:viel\w*|lange?|alt|hoch|groß)|jahr|prozent\w*"
    r"|quand|combien|cu[áa]ndo|cu[áa]nt[oa]s?|quando|quant[oaie]s?|wanneer|hoeveel|когда|сколько)\b"
    r"|多少|几|哪一?年|何时|什么时候|多[长大久]|いつ|いくら|언제|얼마|몇",
    re.IGNORECASE,
)


class _Match(NamedTuple):
    """Rows are a passage's sentences. Columns are the question's words, held from 0 to 1."""

    own: _Array
    in_context: _Array
    """Also through the path, the headings and a table's header."""
    anywhere: _Array
    """One row for the whole passage."""
    terms: _Array
    """Columns are all of the question's terms. A last row is the context."""


class QueryMatcher:
    """For one question. A word is held by its stem, or in part by its fragments.
    `before` matches the exchange that came before it."""

    def __init__(
        self, query: Query, bm25: Bm25, bags: Sequence[Bag], before: "QueryMatcher | None"
    ) -> None:
        self.query, self._bags, self._before = query, bags, before
        self._matches: dict[int, _Match] = {}
        # Of a long paste, the end is matched: that is where the question most often stands.
        subjects = dict(islice(reversed(query.subjects.items()), _MOST_WORDS))
        kinds = [
            [stem_term(stem) for stem in subjects],
            list(chain.from_iterable(subjects.values())),
            list(query.pairs)[-2 * _MOST_WORDS :],
            query.grammar,
            [code_term(code) for code in query.codes[-_MOST_WORDS:]],
        ]
        self._terms = np.fromiter(chain(*kinds), np.uint32)
        edges = list(accumulate(map(len, kinds), initial=0))
        self._stems, self._fragments, self._pairs, self._grammar, self._codes = (
            slice(start, end) for start, end in pairwise(edges)
        )
        idf = bm25.idf(bm25.frequencies(self._terms.tolist())).astype(np.float64)
        # fragments x words
        belongs = np.eye(len(subjects)).repeat([len(each) for each in subjects.values()], axis=0)
        self._belongs, self._enough = belongs, belongs.sum(axis=0).clip(max=_FRAGMENTS_OF_A_WORD)
        self._fragment_shares = _shares(belongs * idf[self._fragments, None])
        self._pair_shares = _shares(idf[self._pairs])
        self._word_shares = _shares(idf[self._stems])

    def passage_odds(self, numbers: Sequence[int]) -> _Array:
        """All in one pass, as the calls to numpy cost more than their arithmetic."""
        bags = [self._bags[number] for number in numbers]
        rows = np.array([bag.sentences + 1 for bag in bags])
        ends = rows.cumsum()
        starts, contexts = ends - rows, ends - 1
        terms = holds(bags, self._terms)
        in_part = _BY_FRAGMENTS * (terms[:, self._fragments] @ self._fragment_shares) ** 2
        own = np.maximum(terms[:, self._stems], in_part)
        in_context = np.maximum(own, own[contexts].repeat(rows, axis=0))
        anywhere = np.maximum.reduceat(in_context, starts)
        for n, start, end, whole in zip(numbers, starts, contexts, anywhere, strict=True):
            self._matches[n] = _Match(
                own[start:end], in_context[start:end], whole, terms[start : end + 1]
            )
        in_order = terms[:, self._pairs] @ self._pair_shares
        in_order[contexts] = 0
        odds: _Array = (
            _IN_BEST_SENTENCE * np.maximum.reduceat(in_context @ self._word_shares, starts)
            + _IN_PASSAGE * (anywhere @ self._word_shares)
            + _IN_ORDER * np.maximum.reduceat(in_order, starts)
        )
        return odds

    def complement_odds(self, numbers: Sequence[int], best: int) -> _Array:
        """For the words that the best passage lacks: a question may have several parts."""
        held = np.array([self._match(number).anywhere for number in numbers])
        odds: _Array = (held - self._match(best).anywhere).clip(0) @ self._word_shares
        return _NOT_IN_BEST * odds

    def coverage(self, number: int) -> float:
        """The share of the question that a passage holds. Words that no passage has count most."""
        return float(self._match(number).anywhere @ self._word_shares)

    def shares_word(self, number: int) -> bool:
        """Whether a passage has a word of the question, or enough of one for a compound's part."""
        terms = self._match(number).terms
        if not self.query.words:
            return bool(terms[:, self._pairs].any())
        fragments = terms[:, self._fragments].max(axis=0) @ self._belongs
        return bool(terms[:, self._stems].any() or (fragments >= self._enough).any())

    def shares_identifier(self, number: int) -> bool:
        held = self._match(number).terms[:, self._codes].max(axis=0).tolist()
        return any(map(is_identifier, compress(self.query.codes[-_MOST_WORDS:], held)))

    def sentence_odds(self, number: int, sentences: Sequence[str]) -> _Array:
        match = self._match(number)
        held, nothing = match.in_context, np.zeros_like(match.own[:1])
        previous = (np.vstack([nothing, match.own[:-1]]) - held).clip(0)
        following = (np.vstack([match.own[1:], nothing]) - held).clip(0)
        alone = match.own / match.own.sum(axis=0).clip(1)
        grammar, exact = match.terms[:-1, self._grammar], match.terms[:-1, self._codes]
        odds: _Array = (
            _IN_SENTENCE * held.sum(axis=1) / max(1, held.shape[1])
            + (_IN_NO_OTHER * alone + _IN_PREVIOUS * previous + _IN_NEXT * following)
            @ self._word_shares
            + _GRAMMAR * grammar.sum(axis=1) / max(1, len(self.query.stems))
            + _HAS_CODE * exact.sum(axis=1) / max(1, exact.shape[1])
        )
        if _ASKS_NUMBER.search(self.query.text):
            gives = [bool(set(codes(text)).difference(self.query.codes)) for text in sentences]
            odds += _GIVES_NUMBER * np.array(gives)
        if self._before:
            recalled = self._before._match(number).own @ self._before._word_shares
            odds += _RECALLS * self.query.reliance * recalled / max(1e-9, recalled.max())
        return odds

    def _match(self, number: int) -> _Match:
        if number not in self._matches:
            self.passage_odds([number])
        return self._matches[number]


def _shares(weights: _Array) -> _Array:
    """Each column sums to 1, unless it is all zeros."""
    shares: _Array = weights / weights.sum(axis=0).clip(1e-9)
    return shares
