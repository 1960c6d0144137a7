import subprocess
import sys

from cagserver.engines.embedded import kv_budget_bytes
from cagserver.engines.embedded.cores import ThreadPolicy


def test_threads_are_given_up_while_they_wait_and_taken_back_after():
    policy = ThreadPolicy(8)
    assert policy.update(0.0, waiting=0.1) == 8
    assert policy.update(0.3, waiting=2.5) == 5
    assert policy.update(0.6, waiting=0.0) == 5
    assert policy.update(2.0, waiting=0.0) == 8


def test_a_lasting_neighbour_is_seldom_disturbed():
    policy = ThreadPolicy(2)
    used = [policy.update(tick / 4, waiting=policy.threads - 1) for tick in range(800)]
    assert 5 < used.count(2) < 20


def test_the_default_budget_leaves_room_for_the_weights():
    gigabyte = 1 << 30
    assert 50 * gigabyte < kv_budget_bytes("cuda", 8 * gigabyte, memory_bytes=80 * gigabyte)
    assert kv_budget_bytes("cuda", 8 * gigabyte, memory_bytes=8 * gigabyte) == 0
    assert kv_budget_bytes("cpu", 8 * gigabyte, memory_bytes=12 * gigabyte) == 2 * gigabyte


def test_an_estimate_of_memory_does_not_import_torch():
    code = (
        "import sys; from cagserver.engines.embedded import kv_budget_bytes;"
        "assert kv_budget_bytes('cpu', 1) > 0 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
