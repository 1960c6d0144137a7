"""Passages that say the same, as when every team keeps its own copy of a policy."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt

from cagserver.retrieval.bm25 import Scores
from cagserver.retrieval.passages import HEADING_SEPARATOR, Passage


def fingerprints(passages: Sequence[Passage]) -> list[int]:
    """For one document's passages. Equal for the same text, however it is wrapped, under the same
    heading: "Not allowed." says one thing under Staff and another under Managers. A heading over
    the whole document does not count, as copies are often given a new title."""
    trails = [passage.heading.split(HEADING_SEPARATOR) for passage in passages]
    has_title = len({trail[0] for trail in trails}) == 1
    texts = (
        " ".join([*trail[has_title:], *passage.body.split()])
        for trail, passage in zip(trails, passages, strict=True)
    )
    return [int.from_bytes(hashlib.blake2b(t.encode(), digest_size=8).digest()) for t in texts]


class Copies:
    def __init__(self, fingerprints: Sequence[int]) -> None:
        """Takes that of each passage."""
        times = Counter(fingerprints)
        self._texts = np.array(fingerprints, np.uint64)
        self._is_single = np.array([times[each] == 1 for each in fingerprints], np.bool_)

    def distinct(
        self, scores: Scores, places: Iterable[npt.NDArray[np.int32]]
    ) -> npt.NDArray[np.bool_]:
        """Which passages to keep: the best copy of each text, and the best in each of the places
        that the question names. Who compares two products wants the warranty of both."""
        kept = self._is_single.copy()
        if kept.all():
            return kept
        for place in (np.arange(len(kept), dtype=np.int32), *places):
            among = place[~self._is_single[place]]
            ranked = among[np.lexsort((among, -scores[among]))]
            kept[ranked[np.unique(self._texts[ranked], return_index=True)[1]]] = True
        return kept
