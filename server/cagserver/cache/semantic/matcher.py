"""Finds the cached question, if any, that has the same answer as a new one."""

from collections.abc import Sequence

from cagserver.cache.semantic.conflicts import conflict
from cagserver.cache.semantic.features import THRESHOLD, Features, gather, score
from cagserver.cache.semantic.glossary import Glossary
from cagserver.cache.semantic.wording import Wording, read, reconcile
from cagserver.models.embedding import Embedder, Vectors
from cagserver.models.verifier import Verifier

DEFAULT_QUESTION_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

_LEAST_COSINE = 0.65

# In a crowded topic some entry is always fairly close. Short of this cosine, a candidate must
# also be clearly closer than every other.
_CLOSE_COSINE = 0.89
_LEAD = 0.15


class Matcher:
    """The models load on first use. Call it from one thread at a time."""

    def __init__(self, embedder: Embedder, verifier: Verifier) -> None:
        self.embedder = embedder
        self._verifier = verifier

    def embed(self, question: str, glossary: Glossary) -> Vectors | None:
        """The vector to file and find the question by, or None if it may never match."""
        wording = self._read(question, glossary)
        return None if wording is None else self.embedder.encode([wording.text])[0]

    def choose(self, question: str, candidates: Sequence[str], glossary: Glossary) -> int | None:
        """The index of the candidate that has the same answer as the question, if there is one."""
        found = self.examine(question, candidates, glossary)
        return found[0] if found and score(found[1]) >= THRESHOLD else None

    def examine(
        self, question: str, candidates: Sequence[str], glossary: Glossary
    ) -> tuple[int, Features] | None:
        """The closest candidate that no rule excludes. Only that one costs a verifier call."""
        pairs = self._pair(question, candidates, glossary)
        eligible = [index for index, pair in pairs.items() if not conflict(*pair)]
        if not eligible:
            return None
        texts = list(dict.fromkeys(side.text for pair in pairs.values() for side in pair))
        vectors = dict(zip(texts, self.embedder.encode(texts), strict=True))
        cosines = {i: float(vectors[a.text] @ vectors[b.text]) for i, (a, b) in pairs.items()}
        best = max(eligible, key=cosines.__getitem__)
        cosine = cosines.pop(best)
        rival = max(cosines.values(), default=0.0)
        if cosine < max(_LEAST_COSINE, min(_CLOSE_COSINE, rival + _LEAD)):
            return None
        features = gather(*pairs[best], cosine, self._verifier)
        return (best, features) if features else None

    def _pair(
        self, question: str, candidates: Sequence[str], glossary: Glossary
    ) -> dict[int, tuple[Wording, Wording]]:
        asked = self._read(question, glossary)
        pairs = {}
        for index, candidate in enumerate(candidates):
            if asked and (cached := self._read(candidate, glossary)):
                ours = reconcile(asked, cached, self._verifier)
                pairs[index] = ours, reconcile(cached, ours, self._verifier)
        return pairs

    def _read(self, question: str, glossary: Glossary) -> Wording | None:
        wording = read(question, glossary, self._verifier)
        return wording if wording and self.embedder.reads_whole(wording.text) else None
