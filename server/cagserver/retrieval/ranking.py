"""Ranks passages for a question: by words, meaning, titles, codes and the conversation so far."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from pathlib import PurePosixPath

import numpy as np
import numpy.typing as npt

from cagserver.models.reranker import Reranker
from cagserver.retrieval.bm25 import Bm25, Scores
from cagserver.retrieval.copies import Copies
from cagserver.retrieval.matching import QueryMatcher
from cagserver.retrieval.passages import Passage
from cagserver.retrieval.terms import Bag, Query, code_term, place_term
from cagserver.retrieval.titles import Title, Titles
from cagserver.retrieval.words import Stems, is_identifier

Mask = npt.NDArray[np.bool_]
Ranking = dict[int, float]
"""Passages by their numbers, best first, each with the log-odds that it is the one that answers.
Only the differences between the odds mean something."""

# Relative to the best match by words, which scores 1.
_MEANING_WEIGHT = 1.2
_GOOD_MATCH = 0.6
_NAMED_WEIGHT = 0.3
_NAMED_DILUTION = 0.3
_HOP_WEIGHT = 0.7
_BACK_HOP_WEIGHT = 0.3
_HOP_SOURCES = 3
_MOST_NAMING = 100
_CONTEXT_WEIGHT = 0.7
_TURN_DECAY = 0.7
_IDENTIFIER_WEIGHT = 1.0
_NUMBER_WEIGHT = 0.25
# In log-odds, beside those of matching.py.
_FIRST_PASS = 6.0
_COSINE = 12.0
_RIVALS_WITHIN = 5.0
_OWN_WEIGHT = 0.5
_RERANKER_WEIGHT = 0.65
_MOST_OF_GAP = 0.9
_MATCHED_CLOSELY = 12
_MOST_RIVALS = 5


class Ranker:
    def __init__(
        self,
        passages: Sequence[Passage],
        bags: Sequence[Bag],
        titles: Sequence[frozenset[Title]],
        copies: Copies,
    ) -> None:
        self._passages = passages
        self.bm25 = Bm25(bags)
        self._bags = bags
        self._titles = Titles(titles)
        self._copies = copies
        self._named_by: dict[str, npt.NDArray[np.int32]] = {}

    def matcher(self, query: Query, earlier: Sequence[str]) -> QueryMatcher:
        before = self.matcher(Query("\n".join(earlier[-2:]), Stems()), ()) if earlier else None
        return QueryMatcher(query, self.bm25, self._bags, before)

    def rank(
        self,
        matcher: QueryMatcher,
        earlier: Sequence[str],
        cosines: Scores | None,
        allowed: Mask,
        count: int,
        rerank: Callable[[Ranking], Ranking] | None,
    ) -> Ranking:
        """Scores all passages roughly, and then the best few closely."""
        query = matcher.query
        meaning = None if cosines is None else (cosines - cosines.mean()).clip(0)
        context = self._context(earlier) * allowed
        exact = self._by_codes(query)
        first = _scaled(self._first_pass(query, meaning) * allowed)
        rough = _in_context(first + exact, context, query) * allowed
        allowed = allowed & self._copies.distinct(rough, self._places_named(query))
        if not (close := best(rough * allowed, _MATCHED_CLOSELY)):
            return {}

        odds = (_FIRST_PASS * first + (0 if meaning is None else _COSINE * meaning)) * allowed
        odds[close] += matcher.passage_odds(close)
        # The reranker knows no earlier turns, and takes one code for another.
        if rerank and not context.any() and not matcher.shares_identifier(close[0]):
            revised = rerank({n: float(odds[n]) for n in sorted(close, key=lambda n: -odds[n])})
            odds[list(revised)] = list(revised.values())
        leader = max(close, key=lambda number: odds[number])
        gaps = odds[leader] - odds[close]
        odds[close] += np.minimum(matcher.complement_odds(close, leader), _MOST_OF_GAP * gaps)

        scores = _in_context(_scaled(odds) + exact, context, query) * allowed
        scores = self._with_second_hop(_scaled(scores), allowed)
        numbers = best(scores, count)
        scale = max(_FIRST_PASS, float(odds.max()))
        return dict(zip(numbers, (scale * scores[numbers]).tolist(), strict=True))

    def _first_pass(self, query: Query, meaning: Scores | None) -> Scores:
        scores = self.bm25.scores(query.weights())
        if meaning is not None:
            # Where even the best match has few of the question's words, meaning counts for more.
            scores = scores / max(_GOOD_MATCH, scores.max()) + _MEANING_WEIGHT * meaning
        scores = _scaled(scores)
        for title, under in self._titles.named_in(query.stems):
            # An opening says what the thing is, and so holds the plain facts about it.
            openings = under[np.diff(under, prepend=-2) > 1]
            scores[openings] += (
                _NAMED_WEIGHT * self._distinctiveness(title) / len(under) ** _NAMED_DILUTION
            )
        return scores

    def _by_codes(self, query: Query) -> Scores:
        """Codes that differ in one character share most words and mean the same to an embedder."""
        scores = np.zeros(len(self._passages), np.float32)
        for code in query.codes:
            weight = _IDENTIFIER_WEIGHT if is_identifier(code) else _NUMBER_WEIGHT
            holders = self.bm25.holders(code_term(code))
            usual, rarest = self.bm25.idf(np.array([len(holders), 1]))
            scores[holders] += weight * usual / rarest
        return scores / max(1, scores.max())

    def _context(self, earlier: Sequence[str]) -> Scores:
        """How well each passage matches the earlier turns, the latest most."""
        context, stems = np.zeros(len(self._passages), np.float32), Stems()
        for age, turn in enumerate(reversed(earlier)):
            context += _TURN_DECAY**age * _scaled(self.bm25.scores(Query(turn, stems).weights()))
        return context

    def _places_named(self, query: Query) -> Iterator[npt.NDArray[np.int32]]:
        return (self.bm25.holders(place_term(stem)) for stem in query.subjects)

    def _with_second_hop(self, scores: Scores, allowed: Mask) -> Scores:
        """Draws what the best passages name towards them: "the director of X" is described under
        a name that the question lacks. Less strongly, it draws the passages that name them."""
        lifted = scores.copy()
        for source in best(scores, _HOP_SOURCES):
            for title, under in self._titles.named_in(self._bags[source].stems.tolist()):
                target = under[scores[under].argmax()]
                if source in under or not allowed[target]:
                    continue
                pull = _HOP_WEIGHT * self._distinctiveness(title) * scores[source]
                gap = scores[source] - scores[target]
                lifted[target] = max(lifted[target], scores[target] + pull * gap)
            naming = self._naming(self._passages[source].path)
            if (naming := naming[allowed[naming]]).size:
                gaps = (scores[source] - scores[naming]).clip(0)
                pull = _BACK_HOP_WEIGHT * scores[source] / len(naming) ** _NAMED_DILUTION
                lifted[naming] = np.maximum(lifted[naming], scores[naming] + pull * gaps)
        return lifted

    def _naming(self, path: str) -> npt.NDArray[np.int32]:
        """The passages elsewhere that hold the name of this file, if it is a rare phrase."""
        if path not in self._named_by:
            name, naming = Query(PurePosixPath(path).stem, Stems()), np.zeros(0, np.int32)
            if len(name.subjects) > 1:
                holders = reduce(np.intersect1d, map(self.bm25.holders, name.pairs))
                naming = np.setdiff1d(holders, self._titles.under(tuple(name.stems)))
            self._named_by[path] = naming if len(naming) <= _MOST_NAMING else naming[:0].copy()
        return self._named_by[path]

    def _distinctiveness(self, title: Title) -> float:
        """Near 0 for "Overview" in a corpus full of overviews; 1 for a name."""
        idf = self.bm25.idf(self.bm25.frequencies(list(set(title))))
        return min(1.0, float(idf.sum() / self.bm25.idf(np.zeros(1, np.intp))[0]))


def reranked(
    reranker: Reranker, question: str, passages: Sequence[Passage], budget: int, ranking: Ranking
) -> Ranking:
    """A cross-encoder's second opinion, for when the budget cannot hold all the likely passages.
    It takes far longer than all the rest, so it reads only the best passage's rivals.
    Returns the new odds of those that it read."""
    numbers = list(ranking)[:_MOST_RIVALS]
    rivals = [n for n in numbers if ranking[n] > ranking[numbers[0]] - _RIVALS_WITHIN]
    if len(rivals) < 2 or sum(passages[n].tokens for n in rivals) <= budget:
        return {}
    opinions = reranker.odds(question, [passages[n].searched for n in rivals])
    odds = {
        n: _OWN_WEIGHT * ranking[n] + _RERANKER_WEIGHT * opinion
        for n, opinion in zip(rivals, opinions, strict=True)
    }
    # The last of them stays above those that the model did not read.
    shift = ranking[rivals[-1]] - min(odds.values())
    return {n: odds[n] + shift for n in sorted(odds, key=lambda n: -odds[n])}


def _in_context(scores: Scores, context: Scores, query: Query) -> Scores:
    """The earlier turns decide among a question's matches. They never lift a passage that ignores
    the question above its best match, unless the question names nothing at all ("Why?")."""
    if not context.any():
        return scores
    if not query.subjects:
        return context
    scores = _scaled(scores)
    lift: Scores = query.reliance * _scaled(context) * (_CONTEXT_WEIGHT + scores)
    return scores + lift


def best(scores: Scores, count: int) -> list[int]:
    """The passages that score highest and above zero. Ties go to the earlier."""
    floor = np.partition(scores, -count)[-count] if count < len(scores) else 0
    contenders = np.flatnonzero((scores >= floor) & (scores > 0))
    return list(contenders[np.argsort(-scores[contenders], kind="stable")[:count]].tolist())


def _scaled(scores: Scores) -> Scores:
    return scores / (scores.max(initial=0) or np.float32(1))
