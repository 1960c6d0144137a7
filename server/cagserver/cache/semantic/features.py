"""Weighs what the models and the wording say about two questions that no rule parts."""

import math
from collections import Counter
from typing import NamedTuple

from cagserver.cache.semantic.wording import Wording
from cagserver.models.verifier import Verifier


class Features(NamedTuple):
    cosine: float
    agreement: float  # log odds of entailment less those of contradiction, each at its worst
    frame: float  # small words in common around differing content: the difference is deliberate
    rarity: float  # of the rarest shared word, which raises the cosine whatever is asked about it
    length: float  # log of the shorter's words: a long question is less often alike by chance


# From `benchmarks/semantic.py fit`, for the default embedder and verifier.
WEIGHTS = Features(cosine=8.53, agreement=0.18, frame=-2.31, rarity=-1.46, length=1.44)
THRESHOLD = 9.76

# Entailment, as log odds, that no other evidence can make up for.
_SURE = 2.0
_POSSIBLE = -2.5

_SMALL_EDIT_WORDS = 3
_LONGEST_CREDITED = 30


def gather(a: Wording, b: Wording, cosine: float, verifier: Verifier) -> Features | None:
    """None if the verifier doubts the pair too much."""
    odds = verifier.infer([(a.text, b.text), (b.text, a.text)])
    entailment, contradiction = float(odds[:, 0].min()), float(odds[:, 1].max())
    if entailment < _least_entailment(a, b):
        return None
    ours, theirs = (
        {word.key for word in side.words if word.key.isalpha() and not word.content}
        for side in (a, b)
    )
    differs = bool(a.beyond(b) or b.beyond(a))
    frame = len(ours & theirs) / max(len(ours | theirs), 1) if differs else 0.0
    length = math.log(min(len(a.words), len(b.words), _LONGEST_CREDITED))
    rarity = max((verifier.rarity(w.text) for w in a.content if w.key in b.keys), default=0.0)
    return Features(cosine, entailment - contradiction, frame, rarity, length)


def score(features: Features, weights: Features = WEIGHTS) -> float:
    return sum(value * weight for value, weight in zip(features, weights, strict=True))


def _least_entailment(a: Wording, b: Wording) -> float:
    """Cosine is high for any small edit, reordering or added qualifier, and so says nothing."""
    edit = a.edit(b)
    ours, theirs = (Counter(word.key for word in side) for side in edit)
    if ours == theirs:
        return _SURE
    ours, theirs = (Counter(word.key for word in side if word.content) for side in edit)
    if ours != theirs and max(map(len, edit)) <= _SMALL_EDIT_WORDS:
        return _SURE
    return _POSSIBLE if ours < theirs or theirs < ours else -math.inf
