"""Log lines, as text or JSON. Each record is one line, whatever a file name holds."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        message = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], record.message)
        fields = "".join(f" {k}={v}" for k, v in getattr(record, "fields", {}).items())
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {level}{message}{fields}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _CurrentStderr(logging.Handler):
    """A progress bar stands in for stderr while it shows, to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except (OSError, ValueError):
            self.handleError(record)


def configure(log_format: str) -> None:
    handler = _CurrentStderr()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("cagserver").setLevel(logging.INFO)
    logging.captureWarnings(True)
    # No line shows these, and finding them out is most of the cost of a line.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None
