"""Finding the passages that answer a question, and those that support an answer."""

from cagserver.knowledge.retrieval.index import Index
from cagserver.knowledge.retrieval.passages import Passage

__all__ = ["Index", "Passage"]
