"""Runs the converters in a process of their own, since native code can hang or crash.

A request is a line of JSON, then the file's bytes. A reply is a line of JSON: the conversion,
a library that does not load, or a message about OCR, which takes a line of JSON as its answer.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from cagserver.documents.conversion import Conversion
from cagserver.documents.selection import Limits
from cagserver.errors import CagError

COMMAND = [sys.executable, "-P", "-m", "cagserver.documents.worker"]
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # NumPy would take memory for a thread on every core
    "ORT_DISABLE_TELEMETRY": "1",  # ONNX Runtime would report to Microsoft
}
_START_SECONDS = 120
_STEPS_PER_PAGE = 5
"""Each step of OCR has `convert_seconds`, and a whole page so many times that."""

_Answer = Callable[[dict[str, Any]], object]
"""To a message about OCR. The child waits for it, and that time is not counted."""


class Interrupted(Exception):
    """The child died before it answered. Another try may go better."""


class TimedOut(Interrupted):
    pass


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


class Converter:
    """Starts its child at the first file, and another only after that one has died."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._child: subprocess.Popen[bytes] | None = None

    def convert(
        self, data: bytes, suffix: str, scans: Sequence[str] = (), answer: _Answer | None = None
    ) -> Conversion:
        """`scans` are the file's first, read already. With no `answer`, scans are only counted."""
        if self._child is None:
            self._start()
        header = {"suffix": suffix, "size": len(data), "scans": scans if answer else None}
        request, step_seconds = [_line(header), data], self._limits.convert_seconds
        left = page_seconds = _STEPS_PER_PAGE * step_seconds
        while True:
            began = time.monotonic()
            message = json.loads(self._exchange(min(step_seconds, left), *request))
            if "broken" in message:
                raise CagError(f"The document converter lacks a library: {message['broken']}.")
            if not answer or "conversion" in message:
                return Conversion(**message["conversion"])
            left = page_seconds if "scan" in message else left - (time.monotonic() - began)
            try:
                request = [_line(answer(message))]
            except BaseException:
                self.close()  # it is in the middle of a file
                raise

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
                env=os.environ | _ENVIRONMENT,
            )
            self._exchange(_START_SECONDS)  # its greeting, so that no file pays for the start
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
            limit = self._limits.convert_seconds
            raise TimedOut(f"not converted within {limit:g} s; split it or raise convert_seconds")
        raise Interrupted(
            "the converter crashed or ran out of memory; save the file anew, "
            "split it or raise max_unpacked_bytes"
        )
