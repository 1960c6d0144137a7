"""Scores every passage for a question: by words, meaning, titles and the conversation so far."""

from collections.abc import Sequence

import numpy as np

from cagserver.retrieval.bm25 import Bag, Bm25, Scores, query_terms
from cagserver.retrieval.passages import Passage
from cagserver.retrieval.titles import Title, Titles
from cagserver.retrieval.words import Stems, function_words, words

# Weights are relative to the best match by words, which scores 1.
_MEANING_WEIGHT = 1.2
_GOOD_MATCH = 0.6
_NAMED_WEIGHT = 0.3
_NAMED_DILUTION = 0.3
_HOP_WEIGHT = 0.7
_HOP_SOURCES = 3
_CONTEXT_WEIGHT = 0.7
_TURN_DECAY = 0.7


class Ranker:
    def __init__(
        self, passages: Sequence[Passage], bags: Sequence[Bag], titles: Sequence[frozenset[Title]]
    ) -> None:
        self.passages = passages
        self.bm25 = Bm25(bags)
        self._titles = Titles(titles)

    def by_words(self, text: str, stems: Stems) -> Scores:
        return _scaled(self.bm25.scores(query_terms(text, stems)))

    def scores(self, query: str, earlier: Sequence[str], similarity: Scores | None) -> Scores:
        """`similarity` is each passage's cosine to the query, if there are vectors."""
        stems = Stems()
        scores = self.bm25.scores(query_terms(query, stems))
        if similarity is None:
            scores = _scaled(scores)
        else:
            # Where even the best match has few of the question's words, meaning counts for more.
            scores /= max(_GOOD_MATCH, scores.max())
            scores = _scaled(scores + _MEANING_WEIGHT * (similarity - similarity.mean()).clip(0))
        for title, under in self._titles.named_in(stems.of(query)):
            # An opening says what the thing is, and so holds the plain facts about it.
            openings = under[np.diff(under, prepend=-2) > 1]
            scores[openings] += (
                _NAMED_WEIGHT * self._distinctiveness(title) / len(under) ** _NAMED_DILUTION
            )
        if earlier:
            scores = self._in_context(_scaled(scores), query, earlier, stems)
        return self._with_second_hop(_scaled(scores), stems)

    def _in_context(
        self, scores: Scores, query: str, earlier: Sequence[str], stems: Stems
    ) -> Scores:
        """The less a question says, the more the earlier turns decide among its matches. They
        never lift a passage that ignores the question above its best match, unless the question
        names nothing at all ("Why?")."""
        context = np.zeros_like(scores)
        for age, turn in enumerate(reversed(earlier)):
            context += _TURN_DECAY**age * self.by_words(turn, stems)
        found = words(query)
        said = len(set(found) - function_words(query, found))
        if not said:
            return context
        reliance = min(1.0, 2 / said)
        lift: Scores = reliance * _scaled(context) * (_CONTEXT_WEIGHT + scores)
        return scores + lift

    def _with_second_hop(self, scores: Scores, stems: Stems) -> Scores:
        """Draws what the best passages name towards them: "the director of X" is described under
        a name that the question lacks."""
        lifted = scores.copy()
        for source in best(scores, _HOP_SOURCES):
            for title, under in self._titles.named_in(stems.of(self.passages[source].text)):
                if source in under:
                    continue
                target = under[scores[under].argmax()]
                pull = _HOP_WEIGHT * self._distinctiveness(title) * scores[source]
                gap = scores[source] - scores[target]
                lifted[target] = max(lifted[target], scores[target] + pull * gap)
        return lifted

    def _distinctiveness(self, title: Title) -> float:
        """Near 0 for "Overview" in a corpus full of overviews; 1 for a name."""
        return min(1.0, sum(self.bm25.rarity(title).values()))


def best(scores: Scores, count: int) -> list[int]:
    """The passages that score highest and above zero. Ties go to the earlier."""
    floor = np.partition(scores, -count)[-count] if count < len(scores) else 0
    contenders = np.flatnonzero((scores >= floor) & (scores > 0))
    return list(contenders[np.argsort(-scores[contenders], kind="stable")[:count]].tolist())


def _scaled(scores: Scores) -> Scores:
    return scores / (scores.max(initial=0) or np.float32(1))
