"""`python -m cagserver.doctor.server`: runs the real server on vLLM, and checks what it promises.

It takes the operator's model and engine settings, and none of their documents, state or Redis.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from pydantic import SecretStr

from cagserver.cli.client import Client
from cagserver.errors import CagError
from cagserver.keys import new_key
from cagserver.settings import CONFIG_NAME, Settings, load_settings
from cagserver.state import State

_KEPT_SETTINGS = ("model", "dtype", "drafts", "kv_", "vllm_", "embedder")
_QUESTION = "What is the door code of the Zorvath laboratory?"
_OLD_CODE, _NEW_CODE = "7391", "5286"
# vLLM counts whole blocks, so the end of a warm corpus is always read again.
_WARM_SHARE = 0.8
_STOP_SECONDS = 60


@dataclass(frozen=True)
class Reply:
    text: str
    cache: str
    cached_tokens: int


def environment(settings: Settings, folder: Path) -> dict[str, str]:
    """The `CAG_*` variables of a private server in `folder`."""
    values = {
        name: value.get_secret_value() if isinstance(value, SecretStr) else value
        for name, value in settings
        if name in settings.model_fields_set and name.startswith(_KEPT_SETTINGS)
    }
    values |= {"config": str(folder / CONFIG_NAME), "kb": str(folder / "kb"), "api_key": new_key()}
    values |= {"engine": "vllm", "mode": "full", "host": "127.0.0.1", "port": 0}
    # Nothing but the checks may reload, or fill the answer cache.
    values |= {"watch": False, "warm_top": 0, "semantic": "off"}
    return {
        f"CAG_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
        for name, value in values.items()
    }


def check_warm(reply: Reply, corpus_tokens: int) -> str:
    found = f"{reply.cached_tokens:,} tokens came from KV, of a corpus of {corpus_tokens:,}"
    _require(
        reply.cached_tokens >= _WARM_SHARE * corpus_tokens,
        f"Only {found}. See Warmth in docs/vllm.md.",
    )
    return found


def check_answer(reply: Reply, code: str, cache: str) -> str:
    said = repr(reply.text[:120])
    _require(reply.cache == cache, f"{said} was served as {reply.cache!r}, not as {cache!r}.")
    _require(code in reply.text, f"The documents say {code}, but the answer was {said}.")
    return said


class Trial:
    """Each public method is one check. It says what it saw, or raises a `CagError`."""

    def __init__(self, folder: Path, server: subprocess.Popen[bytes]) -> None:
        self._folder = folder
        self._server = server

    def start(self) -> str:
        # No deadline: a download takes as long as it takes, and the server limits vLLM's start.
        while self._server.poll() is None:
            if url := State(self._folder / ".cag").recall("address"):
                self._client = Client(url, None, None)
                with contextlib.suppress(CagError):
                    if (status := self._client.admin("status"))["engine"]:
                        engine = status["engine"]
                        return (
                            f"{engine['model']} on {engine['name']}, window {engine['window']:,}, "
                            f"KV for {engine['kv_capacity']:,} tokens"
                        )
            time.sleep(0.5)
        last_words = _log_tail(self._folder)[-1:]
        raise CagError(
            " ".join([f"The server exited with {self._server.returncode}.", *last_words])
        )

    def warmth(self) -> str:
        self._first = self._ask()
        return check_warm(self._first, self._client.admin("status")["tenants"][0]["tokens"])

    def answer(self) -> str:
        return check_answer(self._first, _OLD_CODE, "miss")

    def repeat(self) -> str:
        return f"{check_answer(self._ask(), _OLD_CODE, 'exact')}, from the answer cache"

    def reload(self) -> str:
        _write_corpus(self._folder, _NEW_CODE)
        tokens = self._client.admin("reload", {})["tenants"][0]["tokens"]
        reply = self._ask()
        return f"{check_answer(reply, _NEW_CODE, 'miss')}; {check_warm(reply, tokens)}"

    def stop(self) -> str:
        left = _stop(self._server)
        _require(not left, f"Processes had to be killed: {left}.")
        _require(not self._server.returncode, f"The server exited with {self._server.returncode}.")
        return "no process is left"

    def _ask(self) -> Reply:
        *chunks, last = self._client.chat({"messages": [{"role": "user", "content": _QUESTION}]})
        return Reply(
            "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks),
            chunks[-1]["cag"]["cache"],
            last["usage"]["prompt_tokens_details"]["cached_tokens"],
        )


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise CagError(complaint)


def _write_corpus(folder: Path, code: str) -> None:
    (kb := folder / "kb").mkdir(exist_ok=True)
    shelves = (f"Shelf {n} of the archive holds the reports of week {n}." for n in range(1, 81))
    (kb / "archive.md").write_text("# Archive\n\n" + "\n\n".join(shelves))
    (kb / "laboratory.md").write_text(f"The door code of the Zorvath laboratory is {code}.\n")


def _log_tail(folder: Path) -> list[str]:
    return (folder / "log").read_text(errors="replace").splitlines()[-20:]


def _stop(server: subprocess.Popen[bytes]) -> list[int]:
    """End the server and all that it started. Returns the processes that would not go."""
    if server.poll() is not None:
        return []
    family = [parent := psutil.Process(server.pid), *parent.children(recursive=True)]
    server.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(_STOP_SECONDS)
    killed = []
    for process in psutil.wait_procs(family, timeout=5)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                process.kill()
                killed.append(process.pid)
    return killed


@contextlib.contextmanager
def _serving(folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Replaces this process's settings too, as its client reads the same ones."""
    variables = environment(load_settings({}), folder)
    for name in [name for name in os.environ if name.upper().startswith("CAG_")]:
        del os.environ[name]
    os.environ.update(variables)
    (folder / CONFIG_NAME).touch()
    _write_corpus(folder, _OLD_CODE)
    with (folder / "log").open("wb") as log:
        command = [sys.executable, "-P", "-m", "cagserver", "serve"]
        server = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        yield server
    finally:
        _stop(server)


def _prove(folder: Path) -> int:
    with _serving(folder) as server:
        print(f"Starting, which can take minutes. The log is {folder / 'log'}", file=sys.stderr)
        trial = Trial(folder, server)
        checks = (trial.start, trial.warmth, trial.answer, trial.repeat, trial.reload, trial.stop)
        for check in checks:
            try:
                print(f"ok    {check.__name__:<7} {check()}", flush=True)
            except CagError as error:
                print("The end of the log:", *_log_tail(folder), sep="\n  ", file=sys.stderr)
                print(f"FAIL  {check.__name__:<7} {error}", flush=True)
                return 1
    return 0


def main() -> int | str:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="cag-proof-") as folder:
        try:
            return _prove(Path(folder))
        except CagError as error:
            return str(error)


if __name__ == "__main__":
    sys.exit(main())
