"""Checks of what a real server promises: a warm corpus, a right answer, a hit and a reload."""

from collections.abc import Callable
from typing import Any

from cagserver.api.client import Reply
from cagserver.doctor.report import Finding
from cagserver.doctor.scratch import ScratchServer
from cagserver.errors import CagError

_QUESTION = "What is the door code of the Zorvath laboratory?"
_OLD_CODE, _NEW_CODE = "7391", "5286"
# vLLM counts whole blocks, so the end of a warm corpus is always read again.
_WARM_SHARE = 0.8
_REPORT_IT = "Report this as a bug, with the end of the server's log."


def check_warm(reply: Reply, corpus_tokens: int) -> str:
    cached = reply.usage["prompt_tokens_details"]["cached_tokens"]
    found = f"{cached:,} tokens came from KV, of a corpus of {corpus_tokens:,}"
    if cached < _WARM_SHARE * corpus_tokens:
        raise CagError(f'Only {found}. See "Answers are slow" in docs/troubleshooting.md.')
    return found


def check_answer(reply: Reply, code: str, cache: str) -> str:
    said = repr(reply.answer[:120])
    if reply.cag["cache"] != cache:
        raise CagError(f"{said} was served as {reply.cag['cache']}, not as {cache}. {_REPORT_IT}")
    if code not in reply.answer:
        raise CagError(
            f"The documents say {code}, but the answer was {said}. "
            'Try attention = "stock", kv_dtype = "model", another dtype or another model.'
        )
    return said


def check_attention(status: Any) -> Finding:
    seen = f"{status['attention']}. {status['engine']['attention_detail']}".strip()
    if status["engine"]["attention_is_fallback"]:
        fix = 'Answers are right but slower. Report this; attention = "stock" skips the attempt.'
        return Finding("FAIL", "attention", f"Fell back to {seen} {fix}")
    return Finding("ok", "attention", seen)


class ServingChecks:
    """Each public method is one check. It says what it saw, or raises a `CagError`."""

    def __init__(self, server: ScratchServer, tell: Callable[[str], None]) -> None:
        self._server = server
        self._tell = tell

    def start(self) -> str:
        self._write_corpus(_OLD_CODE)
        self._server.start(self._tell)
        engine = self._server.status()["engine"]
        dtype = f" in {engine['kv_dtype']}" if engine["kv_dtype_reason"] else ""
        return (
            f"{engine['name']}, window {engine['window']:,}, "
            f"KV for {engine['kv_capacity']:,} tokens{dtype}"
        )

    def warmth(self) -> str:
        self._first = self._server.ask(_QUESTION)
        return check_warm(self._first, self._server.status()["tenants"][0]["tokens"])

    def answer(self) -> str:
        return check_answer(self._first, _OLD_CODE, "miss")

    def repeat(self) -> str:
        said = check_answer(self._server.ask(_QUESTION), _OLD_CODE, "exact")
        return f"{said}, from the answer cache"

    def reload(self) -> str:
        self._write_corpus(_NEW_CODE)
        tokens = self._server.reload()
        reply = self._server.ask(_QUESTION)
        return f"{check_answer(reply, _NEW_CODE, 'miss')}; {check_warm(reply, tokens)}"

    def stop(self) -> str:
        if trouble := self._server.stop():
            raise CagError(f"{trouble} {_REPORT_IT}")
        return "no process is left"

    def _write_corpus(self, code: str) -> None:
        shelves = (f"Shelf {n} of the archive holds the reports of week {n}." for n in range(1, 81))
        archive = "# Archive\n\n" + "\n\n".join(shelves)
        laboratory = f"The door code of the Zorvath laboratory is {code}.\n"
        self._server.replace_documents({"archive.md": archive, "laboratory.md": laboratory})
