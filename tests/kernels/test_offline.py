"""A sample of `offline.py`, for what Triton's interpreter cannot show."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "options",
    [
        "--cards 86 --kv fp8 --pages 16 --rows 128",
        "--cards 120 --kv bf16 --pages 528 --rows 64",
        "--cards 90 --kv bf16 --pages 128 --rows 256",
    ],
)
def test_kernels_compile_once_fit_their_card_and_spill_nothing_in_a_loop(options, tmp_path):
    pytest.importorskip("triton")
    # Triton chooses between its interpreter and its compiler when it is imported.
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("offline.py"), "--sizes", "128"]
    done = subprocess.run(
        command + options.split(), env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    own, shared = (line.split() for line in done.stdout.splitlines()[1:])
    assert own[-2:] == shared[-2:] == ["0", "ok"]
    if "--cards 90" in options:
        # Three stages of keys and values, and the queries. A slip in pipelining loses a stage.
        assert shared[8:10] == ["yes", "160.0"]
