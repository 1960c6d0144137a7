"""Runs a command, and ends it with all its children when our parent is gone.

Usage: python guardian.py PARENT_PID FOLDER COMMAND...

A killed server cannot stop vLLM, whose workers would then hold the card for ever. This script
leads their process group and outlives the server just long enough. It also removes FOLDER.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

GRACE_SECONDS = 10


def main(parent: int, folder: str, command: list[str]) -> None:
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    child = subprocess.Popen(command)
    try:
        while child.poll() is None and os.getppid() == parent and not stopping.is_set():
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(0.2)
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(GRACE_SECONDS)
        if os.getppid() != parent:
            shutil.rmtree(folder, ignore_errors=True)
        # Workers that are asked first get to free their shared memory.
        os.killpg(0, signal.SIGTERM)
        time.sleep(0.5)
        print(f"vLLM exited with status {child.poll()}", flush=True)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
