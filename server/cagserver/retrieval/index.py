"""The searchable form of one corpus."""

import copy
import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from cagserver.documents.corpus import Corpus, Document
from cagserver.models.embedding import Embedder
from cagserver.models.reranker import Reranker
from cagserver.retrieval import vectors
from cagserver.retrieval.copies import Copies, fingerprints
from cagserver.retrieval.languages import language_of
from cagserver.retrieval.matching import QueryMatcher
from cagserver.retrieval.packing import Candidate, Sentences, pack
from cagserver.retrieval.passages import CountTokens, Passage, counted
from cagserver.retrieval.paths import matching_paths
from cagserver.retrieval.ranking import Mask, Ranker, Ranking, reranked
from cagserver.retrieval.relevance import Embedded, Similarity, bears_on, relevance
from cagserver.retrieval.sentences import sentence_spans, table_headers
from cagserver.retrieval.splitting import split
from cagserver.retrieval.terms import Bag, Bagger, Query, stem_term
from cagserver.retrieval.titles import Title, titles_of
from cagserver.retrieval.words import Stems

# In characters. Of a longer text, both ends are read: that is where people put the question.
_LONGEST_QUERY = 4000
_LONGEST_TURN = 600
_TURNS = 6
_CACHED_RESULTS = 1024
_CACHED_PASSAGES = 4096


@dataclass(frozen=True)
class _Analysed:
    """One document's passages, and the terms, titles and fingerprint of each."""

    passages: list[Passage]
    bags: list[Bag]
    titles: list[frozenset[Title]]
    fingerprints: list[int]


class Index:
    """Immutable and thread-safe. `previous` must have counted with the same tokenizer."""

    def __init__(
        self, corpus: Corpus, count_tokens: CountTokens, previous: "Index | None" = None
    ) -> None:
        known = previous._documents if previous else {}
        bagger = Bagger()
        self._documents: dict[Document, _Analysed] = {
            document: known.get(document) or _analyse(document, bagger, count_tokens)
            for document in sorted(corpus.documents, key=lambda document: document.path)
        }
        parts = self._documents.values()
        self.passages = tuple(passage for part in parts for passage in part.passages)
        self._ranker = Ranker(
            self.passages,
            [bag for part in parts for bag in part.bags],
            [titles for part in parts for titles in part.titles],
            Copies([each for part in parts for each in part.fingerprints]),
        )
        self._count_tokens = count_tokens
        self._sentences = lru_cache(_CACHED_PASSAGES)(partial(Sentences.of, count_tokens))
        self._embedded: Embedded | None = None
        self._reranker: Reranker | None = None
        self._results: OrderedDict[bytes, list[Passage]] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def kind(self) -> str:
        """Differs between indexes of one corpus that may rank differently."""
        models = (self._embedded and self._embedded.embedder, self._reranker)
        return "+".join(["bm25", *(model.name for model in models if model)])

    def search(
        self,
        query: str,
        max_tokens: int,
        earlier: Sequence[str] = (),
        *,
        lexical: bool = False,
        sparing: bool = False,
        path: str | None = None,
    ) -> list[Passage]:
        """Best first, and none if nothing bears on the query. Their `quote` fits `max_tokens`.

        `earlier` holds the turns before the query, oldest first. `lexical` skips the models.
        `sparing` stops short of the budget once more would add little. `path` is a gitignore
        pattern for the documents to search.
        """
        if max_tokens <= 0:
            return []
        query = _ends(query, _LONGEST_QUERY)
        turns = _turns(earlier)
        asked = json.dumps([query, max_tokens, turns, lexical, sparing, path])
        key = hashlib.sha256(asked.encode()).digest()
        with self._lock:
            if key in self._results:
                self._results.move_to_end(key)
                return list(self._results[key])
        parsed = Query(query, Stems())
        ranked = self._candidates(parsed, turns, max_tokens, lexical=lexical, path=path)
        wanted, count = set(parsed.subjects), self._count_tokens
        found = pack(ranked, max_tokens, wanted, count, self._sentences, sparing=sparing)
        with self._lock:
            self._results[key] = found
            if len(self._results) > _CACHED_RESULTS:
                self._results.popitem(last=False)
        return list(found)

    def likeliest(self, query: str, earlier: Sequence[str] = ()) -> list[Passage]:
        """Up to ten whole passages, best first, by words alone. No tokens are counted."""
        turns = _turns(earlier)
        matcher = self._ranker.matcher(Query(_ends(query, _LONGEST_QUERY), Stems()), turns)
        ranking = self._ranking(matcher, turns, 0, self._allowed(None))
        return [self.passages[number] for number in ranking]

    def lacks(self, stem: str) -> bool:
        """No passage, heading or path has a word with this stem."""
        return not len(self._ranker.bm25.holders(stem_term(stem)))

    def with_vectors(
        self,
        embedder: Embedder,
        folder: Path,
        pause: Callable[[], bool],
        reranker: Reranker | None = None,
    ) -> "Index | None":
        """An index that also ranks by meaning, or None if `pause` returned False.

        `pause` is called before each small batch. Every batch is stored as soon as it is done.
        """
        matrix = vectors.embed([p.searched for p in self.passages], embedder, folder, pause)
        if matrix is None:
            return None
        fused = copy.copy(self)
        fused._embedded, fused._results = Embedded(embedder, matrix), OrderedDict()
        fused._reranker = reranker if reranker and reranker.load() else None
        return fused

    def forget_others(self, folder: Path) -> None:
        """Erases the stored vectors of passages that are not in this index."""
        vectors.keep_only([passage.searched for passage in self.passages], folder)

    def _candidates(
        self, query: Query, turns: list[str], budget: int, *, lexical: bool, path: str | None
    ) -> list[Candidate]:
        matcher, similarity, rerank = self._ranker.matcher(query, turns), None, None
        if self._embedded and query.stems and not lexical:
            similarity = self._embedded.similarity(query)
        if self._reranker and not lexical and language_of(query.text) == "en":
            rerank = partial(reranked, self._reranker, query.text, self.passages, budget)
        ranking = self._ranking(matcher, turns, budget, self._allowed(path), similarity, rerank)
        if not ranking:
            return []
        best = next(iter(ranking))
        scale = relevance(matcher, best, similarity) / ranking[best]
        return [
            Candidate(
                replace(self.passages[number], score=round(scale * odds, 3)),
                odds,
                partial(matcher.sentence_odds, number),
            )
            for number, odds in ranking.items()
        ]

    def _ranking(
        self,
        matcher: QueryMatcher,
        turns: list[str],
        budget: int,
        allowed: Mask,
        similarity: Similarity | None = None,
        rerank: Callable[[Ranking], Ranking] | None = None,
    ) -> Ranking:
        """Empty if nothing bears on the query."""
        if not allowed.any():
            return {}
        cosines = similarity.cosines if similarity else None
        ranking = self._ranker.rank(matcher, turns, cosines, allowed, 10 + budget // 25, rerank)
        return ranking if turns or bears_on(matcher, list(ranking), similarity) else {}

    def _allowed(self, pattern: str | None) -> Mask:
        if pattern is None:
            return np.ones(len(self.passages), np.bool_)
        matches = matching_paths(pattern, [document.path for document in self._documents])
        sizes = [len(part.passages) for part in self._documents.values()]
        return np.array(matches, np.bool_).repeat(sizes)


def _analyse(document: Document, bagger: Bagger, count_tokens: CountTokens) -> _Analysed:
    passages = counted(split(document), count_tokens)
    sections = {passage.heading: passage for passage in passages}
    titles = {heading: titles_of(passage, bagger.stems) for heading, passage in sections.items()}
    bags = [
        bagger.bag(
            [passage.text[start:end] for start, end in sentence_spans(passage.text)],
            passage.place,
            f"{passage.table_header}\n{table_headers(passage.text)}",
        )
        for passage in passages
    ]
    return _Analysed(passages, bags, [titles[p.heading] for p in passages], fingerprints(passages))


def _turns(earlier: Sequence[str]) -> list[str]:
    return [_ends(turn, _LONGEST_TURN) for turn in earlier[-_TURNS:]]


def _ends(text: str, limit: int) -> str:
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n{text[-limit // 2 :]}"
    # JSON can carry half a surrogate pair, which tokenizers refuse.
    return text.encode(errors="replace").decode()
