"""The vectors of one scope's cached questions."""

import numpy as np

from cagserver.models.embedding import Vectors

CANDIDATES = 4


class Neighbours:
    """Exact search by one matrix product. Memory follows the number of entries, both ways."""

    def __init__(self) -> None:
        self._keys: list[str] = []
        self._rows: dict[str, int] = {}
        self._vectors: Vectors = np.zeros((0, 0), np.float32)  # (capacity, dimensions)

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, key: str, vector: Vectors) -> None:
        row = self._rows.get(key, len(self))
        if row == len(self._vectors):
            self._resize(row + row // 2 + 1, len(vector))
        self._vectors[row] = vector
        if row == len(self):
            self._rows[key] = row
            self._keys.append(key)

    def discard(self, key: str) -> None:
        row = self._rows.pop(key, None)
        if row is None:
            return
        last = self._keys.pop()
        if last != key:
            self._keys[row], self._rows[last] = last, row
            self._vectors[row] = self._vectors[len(self)]
        self._vectors[len(self)] = 0  # a purged question leaves no trace
        if len(self) <= len(self._vectors) // 4:
            self._resize(2 * len(self), self._vectors.shape[1])

    def nearest(self, vector: Vectors) -> list[str]:
        """The closest keys, best first.

        There is no least similarity: an abbreviation lies far from the words it stands for.
        """
        if not self._keys:
            return []
        # A wider query would have numpy convert the whole matrix.
        distances = -(self._vectors[: len(self)] @ vector.astype(np.float32))
        count = min(CANDIDATES, len(self))
        best = np.argpartition(distances, count - 1)[:count]
        return [self._keys[row] for row in best[np.argsort(distances[best])]]

    def _resize(self, capacity: int, dimensions: int) -> None:
        vectors = np.zeros((capacity, dimensions), np.float32)
        if self._keys:
            vectors[: len(self)] = self._vectors[: len(self)]
        self._vectors = vectors
