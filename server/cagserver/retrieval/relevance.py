"""Whether a corpus bears on a query at all, and how much, on a scale that every query shares."""

import math
from dataclasses import dataclass

from cagserver.models.embedding import Embedder, Vectors
from cagserver.retrieval.bm25 import Scores
from cagserver.retrieval.matching import QueryMatcher
from cagserver.retrieval.terms import Query

# Embedders differ in what they give to unrelated texts: about 0 for some, and 0.7 for others.
_UNRELATED = (
    "The ferry to the island was cancelled because of fog.",
    "Knead the dough until it is smooth.",
    "Every prime number above two is odd.",
    "She sold her violin to pay the rent.",
    "Beetles have two pairs of wings.",
    "The treaty was signed after a long war.",
)
# The vector of a query in a script that the embedder lacks is mostly noise.
_TRUST_IN_HALF_READ = 0.2
# The deviation of the cosines of unrelated texts.
_NOISE = 0.05
_PLAINLY_SIMILAR = 0.45
_PLAINLY_COVERED = 0.5
_CLOSEST = 5


@dataclass(frozen=True)
class Similarity:
    """Of a query to every passage."""

    cosines: Scores
    """0 for an unrelated text, whichever the embedder."""
    is_trusted: bool
    has_real_words: bool
    """Made-up words get a vector too, and it is as close to some passage as a paraphrase's is."""


class Embedded:
    """The passages' vectors."""

    def __init__(self, embedder: Embedder, matrix: Vectors) -> None:
        self.embedder, self._matrix = embedder, matrix
        first, second = embedder.encode(_UNRELATED).reshape(2, len(_UNRELATED) // 2, -1)
        self._unrelated = max(0.0, float((first @ second.T).mean()) - _NOISE)

    def similarity(self, query: Query) -> Similarity:
        cosines = self._matrix @ self.embedder.encode([query.text])[0]
        cosines = (cosines - self._unrelated) / (1 - self._unrelated)
        is_trusted = self.embedder.reads_whole(query.text)
        return Similarity(
            cosines if is_trusted else _TRUST_IN_HALF_READ * cosines,
            is_trusted,
            2 * self.embedder.count_known(query.words) >= len(query.words),
        )


def bears_on(matcher: QueryMatcher, ranked: list[int], similarity: Similarity | None) -> bool:
    """Whether any of the ranked passages is more like the query than chance would make it."""
    closest = ranked[:_CLOSEST]
    shares_word = any(map(matcher.shares_word, closest))
    if similarity is None or not closest:
        return shares_word
    cosine = float(similarity.cosines[ranked].max())
    if not similarity.is_trusted:
        return shares_word or cosine >= _TRUST_IN_HALF_READ * _PLAINLY_SIMILAR
    # The largest of so many draws from a normal distribution.
    by_chance = _NOISE * math.sqrt(2 * math.log(len(similarity.cosines) + 10))
    return (
        cosine >= (by_chance if shares_word or similarity.has_real_words else _PLAINLY_SIMILAR)
        or max(map(matcher.coverage, closest)) >= _PLAINLY_COVERED
        or any(map(matcher.shares_identifier, closest))
    )


def relevance(matcher: QueryMatcher, number: int, similarity: Similarity | None) -> float:
    """From 0 to 1: the share of the query's words that the passage holds, averaged with the
    cosine if there is one."""
    coverage = matcher.coverage(number)
    if similarity is None or not similarity.is_trusted:
        return coverage
    return (coverage + min(1.0, max(0.0, float(similarity.cosines[number])))) / 2
