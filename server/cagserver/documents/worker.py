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
from dataclasses import asdict, replace
from typing import Any

from cagserver.documents.formats.dispatch import convert
from cagserver.documents.ocr.session import Session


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

    def exchange(message: object) -> Any:
        signal.alarm(0)
        print(json.dumps(message), file=replies, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            sys.exit()
        # Ends an orphan that is stuck in native code, where no Python thread can run.
        signal.alarm(math.ceil(min(convert_seconds, 2**30)) + 5)
        return json.loads(line)

    request = exchange("ready")
    while True:
        data, ocr = sys.stdin.buffer.read(request["size"]), Session(request["scans"], exchange)
        try:
            result = convert(data, request["suffix"], max_unpacked_bytes, ocr.recognize)
        except ImportError as error:
            request = exchange({"broken": str(error)})
            continue
        result = replace(result, unread_scans=ocr.postponed, scan_digests=ocr.digests)
        request = exchange({"conversion": asdict(result)})


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
