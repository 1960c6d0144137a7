"""Decides whether two questions have the same answer. Every call blocks."""

from cagserver.caching.matching.evaluation import PairReport, evaluate_pairs
from cagserver.caching.matching.glossary import Glossary
from cagserver.caching.matching.matcher import DEFAULT_QUESTION_EMBEDDER, Matcher
from cagserver.caching.matching.neighbours import Neighbours
from cagserver.caching.matching.verifier import DEFAULT_VERIFIER

__all__ = [
    "DEFAULT_QUESTION_EMBEDDER",
    "DEFAULT_VERIFIER",
    "Glossary",
    "Matcher",
    "Neighbours",
    "PairReport",
    "evaluate_pairs",
]
