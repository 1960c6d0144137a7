"""A private `cag serve`: the operator's model and engine, and none of their documents or state."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
from pydantic import SecretStr

from cagserver.api.client import Client, Reply, fetch_reply
from cagserver.errors import CagError
from cagserver.keys import new_key
from cagserver.settings import CONFIG_NAME, Settings, inherited_environment
from cagserver.state import State

_KEPT_SETTINGS = (
    *("model", "engine", "dtype", "weight_dtype", "device", "drafts"),
    *("attention", "kv_", "vllm_", "embedder", "reranker"),
)
_STOP_SECONDS = 60


def environment(settings: Settings, folder: Path, changes: Mapping[str, Any]) -> dict[str, str]:
    """The `CAG_*` variables of a private server in `folder`."""
    values = {
        name: value.get_secret_value() if isinstance(value, SecretStr) else value
        for name, value in settings
        if name in settings.model_fields_set and name.startswith(_KEPT_SETTINGS)
    }
    values |= {"config": str(folder / CONFIG_NAME), "kb": str(folder / "kb")}
    values |= {"mode": "full", "host": "127.0.0.1", "port": 0, "shutdown_seconds": 0}
    # Nothing but the checks may reload, or fill the answer cache.
    values |= {"watch": False, "warm_top": 0, "semantic": "off"}
    values["grounding"] = "off"  # it is the engine that is examined
    # A running server may need the same disk.
    values["kv_disk_bytes"] = min(settings.kv_disk_bytes, shutil.disk_usage(folder).free // 4)
    return {
        f"CAG_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
        for name, value in (values | dict(changes)).items()
    }


class ScratchServer:
    def __init__(self, settings: Settings, folder: Path, changes: Mapping[str, Any]) -> None:
        self.log = folder / "log"
        self._folder = folder
        self._keys = {"api_key": new_key(), "admin_key": new_key()}
        self._variables = environment(settings, folder, self._keys | dict(changes))
        self._process: subprocess.Popen[bytes] | None = None
        (folder / CONFIG_NAME).touch()

    def replace_documents(self, documents: Mapping[str, str]) -> None:
        shutil.rmtree(kb := self._folder / "kb", ignore_errors=True)
        kb.mkdir()
        for name, text in documents.items():
            (kb / name).write_text(text)

    def start(self, tell: Callable[[str], None]) -> None:
        with self.log.open("wb") as log:
            command = [sys.executable, "-P", "-m", "cagserver", "serve"]
            self._process = process = subprocess.Popen(
                command, stdout=log, stderr=log, env=inherited_environment() | self._variables
            )
        told = None
        # No deadline: a download takes as long as it takes, and the server limits vLLM's start.
        while process.poll() is None:
            state = self._folder / ".cag"
            if url := State(state).recall("address"):
                self._client = Client(url, self._folder / CONFIG_NAME, state, **self._keys)
                with contextlib.suppress(CagError):
                    if (status := self.status())["engine"]:
                        return
                    if status["step"] and status["step"]["label"] != told:
                        tell(told := status["step"]["label"])
            time.sleep(0.5)
        errors = [line for line in self.log_tail() if line.startswith("error: ")]
        if errors:
            raise CagError(errors[-1].removeprefix("error: "))
        raise CagError(
            f"The server exited with {process.returncode} and gave no reason. -9 is often a lack "
            "of memory; otherwise report this, with the end of its log."
        )

    def status(self) -> Any:
        return self._client.admin("status")

    def reload(self) -> int:
        """Returns the tokens of the new corpus."""
        return int(self._client.admin("reload", {})["tenants"][0]["tokens"])

    def ask(self, question: str, cache_control: str = "", **fields: Any) -> Reply:
        body = {"messages": [{"role": "user", "content": question}], **fields}
        return fetch_reply(self._client, body, cache_control)

    def log_tail(self) -> list[str]:
        return self.log.read_text(errors="replace").splitlines()[-20:]

    def stop(self) -> str | None:
        """End the server and all that it started. Returns what went wrong with that."""
        process, self._process = self._process, None
        if process is None:
            return None
        if process.poll() is not None:
            return f"The server had exited with {process.returncode}."
        family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        killed = []
        for survivor in psutil.wait_procs(family, timeout=5)[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                if survivor.status() != psutil.STATUS_ZOMBIE:
                    killed.append(survivor.name())
                    survivor.kill()
        if killed:
            return f"Processes had to be killed: {', '.join(killed)}."
        return f"The server exited with {process.returncode}." if process.returncode else None


@contextlib.contextmanager
def scratch_server(settings: Settings, **changes: Any) -> Iterator[ScratchServer]:
    """It is not yet started, as it needs documents first."""
    with tempfile.TemporaryDirectory(prefix="cag-doctor-") as folder:
        server = ScratchServer(settings, Path(folder), changes)
        try:
            yield server
        finally:
            server.stop()
