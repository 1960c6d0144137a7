"""The converter's process. See `child` for the other end."""

import json
import math
import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict

from cagserver.documents.formats.dispatch import convert


def _confine(max_unpacked_bytes: int) -> None:
    memory = 2**30 + 6 * max_unpacked_bytes
    for kind, limit in ((resource.RLIMIT_DATA, memory), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OverflowError):  # the system's own limit is lower
            resource.setrlimit(kind, (limit, limit))
    threading.Thread(target=_exit_with, args=[os.getppid()], daemon=True).start()


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def main(max_unpacked_bytes: int, convert_seconds: float) -> None:
    _confine(max_unpacked_bytes)
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints must not pass for a reply
    print(file=replies, flush=True)
    while line := sys.stdin.buffer.readline():
        request = json.loads(line)
        # Ends an orphan that is stuck in native code, where no Python thread can run.
        signal.alarm(math.ceil(min(convert_seconds, 2**30)) + 5)
        data = sys.stdin.buffer.read(request["size"])
        result = convert(data, request["suffix"], max_unpacked_bytes)
        print(json.dumps(asdict(result)), file=replies, flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
