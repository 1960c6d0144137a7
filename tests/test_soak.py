import shutil
import subprocess
import sys

import pytest


@pytest.mark.usefixtures("postgres")  # for its skip
def test_a_short_soak_has_no_breach(pytestconfig):
    for program in ("redis-server", "git"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    soak = pytestconfig.rootpath / "benchmarks/soak.py"
    command = [sys.executable, soak, "--seconds", "0", "--clients", "16", "--seed", "1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("fault: ") == 14
