import random

from cagserver.corpus.planning import PADDING, plan, working_room
from cagserver.engines.embedded.budget import prefix_room
from cagserver.engines.embedded.kv import block_size


def test_a_plan_fits_wastes_nothing_and_ignores_order():
    rng = random.Random(0)
    for _ in range(500):
        window, capacity = rng.randint(2000, 50_000), rng.randint(2000, 100_000)
        wishes = ["auto", "auto", "retrieval"]
        corpora = {f"t{n}": (rng.choice(wishes), rng.randint(1, 40_000)) for n in range(6)}
        placements = plan(corpora, window, capacity)
        assert placements == plan(dict(reversed(corpora.items())), window, capacity)
        resident = sum(
            corpora[name][1] + PADDING for name, p in placements.items() if p.mode == "full"
        )
        spare = capacity - working_room(capacity) - resident
        assert spare >= 0
        for name, (wish, tokens) in corpora.items():
            if placements[name].mode == "full":
                assert (wish, tokens < window) == ("auto", True)
            elif wish == "auto":
                assert tokens + PADDING > spare or tokens + 1024 > window


def test_a_demand_for_full_mode_goes_first_or_is_refused():
    corpora = {"small": ("auto", 3000), "big": ("full", 7000), "huge": ("full", 9000)}
    placements = plan(corpora, window=8192, capacity=10_500)
    assert {name: (p.mode, p.refused) for name, p in placements.items()} == {
        "small": ("retrieval", False),
        "big": ("full", False),
        "huge": ("retrieval", True),
    }


def test_the_embedded_engine_holds_whatever_is_planned():
    rng = random.Random(1)
    for _ in range(500):
        capacity = rng.randint(2000, 40_000)
        corpora = {f"t{n}": (rng.choice(["auto", "full"]), rng.randint(1, 3000)) for n in range(20)}
        placements = plan(corpora, 8192, capacity)
        sizes = [block_size(corpora[name][1]) for name, p in placements.items() if p.mode == "full"]
        assert sum(sizes) <= prefix_room(capacity)
