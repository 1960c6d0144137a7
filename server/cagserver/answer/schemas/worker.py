"""The process that compiles schemas on trial. See `checker` for the other end.

A request is a schema on one line. The reply is a line of JSON: why it is refused, or null. A schema
that takes too much time, stack or memory ends the process with a signal instead.
"""

import json
import resource
import select
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from cagserver.answer.schemas.bounds import excess

_IDLE_SECONDS = 60
_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 2 << 20
"""A quarter of what an engine's thread has on Linux, so what passes here has room to spare."""


def _try_out(schema: bytes, tokenizer: LLTokenizer) -> str | None:
    """Only the cost is judged. Each engine says for itself which keywords it supports."""
    if reason := excess(json.loads(schema)):
        return reason
    if not _compiles(json.loads(schema), tokenizer):
        # vLLM takes more keywords and patterns, and so would go on to what lies behind them.
        _compiles(json.loads(schema, object_hook=_without_pattern), tokenizer, lenient=True)
    return None


def _compiles(schema: Any, tokenizer: LLTokenizer, **options: Any) -> bool:
    overrides: Any = options
    try:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=overrides)
    except ValueError:
        return False
    return not LLMatcher(tokenizer, grammar, log_level=0).is_error()


def _without_pattern(schema: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in schema.items() if k != "pattern" or not isinstance(v, str)}


def main(cpu_seconds: float) -> None:
    for kind, limit in ((resource.RLIMIT_DATA, _MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # the system's own limit is lower
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    tokenizer, requests = LLTokenizer("byte"), sys.stdin.buffer
    with ThreadPoolExecutor(1) as thread:
        while select.select([requests], [], [], _IDLE_SECONDS)[0] and (line := requests.readline()):
            # Processor time, so that a busy machine refuses no more than an idle one.
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            reason = thread.submit(_try_out, line, tokenizer).result()
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(json.dumps(reason), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
