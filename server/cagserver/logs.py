"""Log lines, as text or JSON. Each record is one line, whatever a file name holds."""

import contextlib
import json
import logging
import re
import sys
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")


def configure(log_format: str) -> None:
    logging.basicConfig(level=logging.WARNING, handlers=[_Handler(log_format)], force=True)
    logging.getLogger("cagserver").setLevel(logging.INFO)
    logging.captureWarnings(True)


def write(
    log_format: str, level: str, message: str, fields: Mapping[str, object], traceback: str = ""
) -> None:
    """The line for each request comes straight here, as `logging` would treble its cost.

    A field that is None is left out. No field may hold a client's text.
    """
    if log_format == "json":
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        every = {"time": now, "level": level, "message": message, **fields}
        every["traceback"] = traceback or None
        line = json.dumps({name: value for name, value in every.items() if value is not None})
    else:
        if not message.isprintable():
            message = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], message)
        words = [
            _local_time(int(time.time())),
            message if level == "info" else f"{level}: {message}",
        ]
        words += [f"{name}={value}" for name, value in fields.items() if value is not None]
        line = " ".join(words) + (traceback and f"\n{traceback}")
    # Looked up each time: a progress bar stands in for stderr, to keep lines above itself.
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(line + "\n")


@lru_cache(1)
def _local_time(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


class _Handler(logging.Handler):
    def __init__(self, log_format: str) -> None:
        super().__init__()
        self._log_format = log_format

    def emit(self, record: logging.LogRecord) -> None:
        try:
            traceback = record.exc_info and logging.Formatter().formatException(record.exc_info)
            level, fields = record.levelname.lower(), getattr(record, "fields", {})
            write(self._log_format, level, record.getMessage(), fields, traceback or "")
        except Exception:
            self.handleError(record)
