"""Finds the cached question, if any, that has the same answer as a new one."""

from collections.abc import Sequence

from cagserver.caching.matching.conflicts import conflict
from cagserver.caching.matching.glossary import Glossary
from cagserver.caching.matching.verifier import DEFAULT_VERIFIER, Verifier
from cagserver.caching.matching.wording import Wording, read, reconcile
from cagserver.embedding import Embedder, Vectors

DEFAULT_QUESTION_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class Matcher:
    def __init__(self, embedder: Embedder, verifier: str = DEFAULT_VERIFIER) -> None:
        self.embedder = embedder
        self._verifier = Verifier(verifier)

    def embed(self, question: str, glossary: Glossary) -> Vectors | None:
        wording = self._read(question, glossary)
        return None if wording is None else self.embedder.encode([wording.text])[0]

    def choose(self, question: str, candidates: Sequence[str], glossary: Glossary) -> int | None:
        knows = self._verifier.knows
        asked = self._read(question, glossary)
        for index, candidate in enumerate(candidates):
            cached = self._read(candidate, glossary)
            if asked is None or cached is None:
                continue
            a = reconcile(asked, cached, knows)
            b = reconcile(cached, a, knows)
            if not conflict(a, b) and self._verifier.infer(a.text, b.text)[:, 0].min() > 0:
                return index
        return None

    def _read(self, question: str, glossary: Glossary) -> Wording | None:
        wording = read(question, glossary, self._verifier.knows)
        return wording if wording and self.embedder.reads_whole(wording.text) else None
