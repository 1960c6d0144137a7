import pytest

from cagserver.engines.embedded.budget import kv_budget_bytes
from cagserver.engines.embedded.cores import next_threads


@pytest.mark.parametrize(
    ("threads", "waiting", "available", "expected"),
    [
        (8, 0.1, 16.0, 8),
        (8, 0.1, 0.5, 8),
        (8, 2.5, 5.5, 5),
        (1, 3.0, 0.2, 1),
        (5, 0.0, 5.4, 5),
        (5, 0.0, 6.8, 7),
    ],
)
def test_threads_are_given_up_while_they_wait_and_taken_back_when_cores_idle(
    threads, waiting, available, expected
):
    assert next_threads(threads, 8, waiting, available) == expected


def test_the_default_budget_leaves_room_for_the_weights():
    gigabyte = 1 << 30
    assert 50 * gigabyte < kv_budget_bytes("cuda", 8 * gigabyte, memory_bytes=80 * gigabyte)
    assert kv_budget_bytes("cuda", 8 * gigabyte, memory_bytes=8 * gigabyte) == 0
    assert kv_budget_bytes("cpu", 8 * gigabyte, memory_bytes=12 * gigabyte) == 2 * gigabyte
