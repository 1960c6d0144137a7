import random

import numpy as np

from cagserver.cache.semantic import Neighbours
from cagserver.cache.semantic.neighbours import CANDIDATES


def test_agrees_with_a_plain_search_while_it_grows_and_empties():
    rng, normal = random.Random(0), np.random.default_rng(0).standard_normal
    neighbours, plain = Neighbours(), {}
    for step in range(3000):
        key, query = str(rng.randrange(60)), normal(8, np.float32)
        if rng.random() < (0.8, 0.0)[step // 500 % 2]:
            plain[key] = normal(8, np.float32)
            neighbours.add(key, plain[key])
        else:
            plain.pop(key, None)
            neighbours.discard(key)
        closest = sorted((-(vector @ query), name) for name, vector in plain.items())
        assert neighbours.nearest(query) == [name for _, name in closest[:CANDIDATES]]
        assert len(neighbours) == len(plain)
