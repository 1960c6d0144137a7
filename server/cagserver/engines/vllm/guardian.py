"""Runs a command, and ends it with all its children when our parent is gone.

Usage: python guardian.py PARENT_PID FOLDER COMMAND...

A killed server cannot stop vLLM, whose workers would then hold the card for ever. This script
leads their process group and outlives the server just long enough. It also removes FOLDER,
and the shared memory that matches the pattern in $CAG_STAGING_FILES.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

GRACE_SECONDS = 10
STAGING_VARIABLE = "CAG_STAGING_FILES"


def main(parent: int, folder: str, command: list[str]) -> None:
    staging = os.environ.pop(STAGING_VARIABLE, "")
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
        # Read now, so that our own SIGKILL is not taken for the system's.
        status = child.poll()
        if os.getppid() != parent:
            shutil.rmtree(folder, ignore_errors=True)
        _end_workers()
        if staging:
            _delete(Path(staging))
        ending = "hung, and was ended" if status is None else f"exited with status {status}"
        print(f"vLLM {ending}", flush=True)
    finally:
        os.killpg(0, signal.SIGKILL)


def _end_workers() -> None:
    """Python's resource tracker is spared: it frees the others' shared memory, then exits."""
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline and (members := _group_members()):
        for member in members:
            with contextlib.suppress(psutil.Error):
                if "resource_tracker" not in " ".join(member.cmdline()):
                    member.kill()
        time.sleep(0.05)


def _delete(pattern: Path) -> None:
    for file in pattern.parent.glob(pattern.name):
        with contextlib.suppress(OSError):
            file.unlink()


def _group_members() -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            is_ours = os.getpgid(process.pid) == os.getpid() != process.pid
            if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
