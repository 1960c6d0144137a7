import shutil
import subprocess
import sys

import pytest


def test_a_short_soak_has_no_breach(pytestconfig):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    soak = pytestconfig.rootpath / "benchmarks/soak.py"
    command = [sys.executable, soak, "--seconds", "35", "--clients", "24", "--seed", "1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("fault: ") == 5
