"""Runs the converters in a process of their own, since native code can hang or crash.

A request is a line of JSON, then the file's bytes. A reply is a line of JSON.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress

from cagserver.documents.conversion import Conversion
from cagserver.documents.selection import Limits
from cagserver.errors import CagError

COMMAND = [sys.executable, "-P", "-m", "cagserver.documents.worker"]
_START_SECONDS = 120


class Interrupted(Exception):
    """The child died before it answered. Another try may go better."""


class TimedOut(Interrupted):
    pass


class Converter:
    """Starts its child at the first file, and another only after that one has died."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._child: subprocess.Popen[bytes] | None = None

    def convert(self, data: bytes, suffix: str) -> Conversion:
        if self._child is None:
            self._start()
        header = json.dumps({"suffix": suffix, "size": len(data)}).encode() + b"\n"
        return Conversion(**json.loads(self._exchange(self._limits.convert_seconds, header, data)))

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with suppress(BrokenPipeError), child:
                child.kill()
            child.wait()

    def _start(self) -> None:
        try:
            self._child = subprocess.Popen(
                [*COMMAND, str(self._limits.max_unpacked_bytes), str(self._limits.convert_seconds)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                # openpyxl imports NumPy, which would take memory for a thread on every core.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
            self._exchange(_START_SECONDS)  # its greeting, so that no file pays for the imports
        except (OSError, Interrupted) as error:
            raise CagError(
                "The document converter does not start. To see why, run: "
                f"{sys.executable} -c 'import {COMMAND[-1]}'"
            ) from error

    def _exchange(self, seconds: float, *request: bytes) -> bytes:
        child = self._child
        assert child and child.stdin and child.stdout
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            child.kill()

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()
        reply = b""
        try:
            with suppress(BrokenPipeError):
                child.stdin.writelines(request)
                child.stdin.flush()
                reply = child.stdout.readline()
        finally:
            timer.cancel()
            timer.join()
        if reply.endswith(b"\n") and not expired.is_set():
            return reply
        self.close()
        if expired.is_set():
            raise TimedOut(f"not converted within {seconds:g} s; split it or raise convert_seconds")
        raise Interrupted(
            "the converter crashed or ran out of memory; save the file anew, "
            "split it or raise max_unpacked_bytes"
        )
