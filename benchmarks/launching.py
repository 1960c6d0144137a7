"""Starts the servers that the benchmarks measure, on loopback, and talks to them."""

import contextlib
import http.client
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from cagserver.api.client import Client, Reply, fetch_reply

ADMIN_KEY = os.environ.get("CAG_ADMIN_KEY") or secrets.token_hex()
"""Stored KV belongs to it, so set it to start a second run warm."""
TINY_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


@contextlib.contextmanager
def running(command: Sequence[object], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with tempfile.TemporaryFile() as log:
        arguments = [str(part) for part in command]
        process = subprocess.Popen(arguments, stdout=log, stderr=log, process_group=0, **options)
        try:
            yield process
        except Exception:
            log.seek(0)
            sys.stderr.buffer.write(log.read()[-3000:])
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait()


def wait_for(port: int, path: str, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        with contextlib.suppress(OSError), contextlib.closing(connection):
            connection.request("GET", path)
            if connection.getresponse().status == 200:
                return
        time.sleep(0.05)
    raise RuntimeError(f"The server on port {port} exited.")


@dataclass
class Cag:
    port: int
    process: subprocess.Popen[bytes]
    client: Client
    start_seconds: float

    def ask(self, question: str | list[Any], control: str = "no-store", **fields: Any) -> Reply:
        turns = [{"role": "user", "content": question}] if isinstance(question, str) else question
        return fetch_reply(self.client, {"messages": turns} | fields, control)

    def tenant(self) -> Any:
        return self.client.admin("status")["tenants"][0]

    def resident_mb(self) -> float:
        return float(psutil.Process(self.process.pid).memory_info().rss / 1e6)


def as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name} = {as_toml(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_toml, value))}]"
    return json.dumps(value, default=str)


@contextlib.contextmanager
def cag(home: Path, **settings: Any) -> Iterator[Cag]:
    """`cag serve` in `home`, once it is ready. The settings go into a file beside the state."""
    port = free_port()
    home.mkdir(exist_ok=True)
    settings = {"model": TINY_MODEL, "port": port, "admin_key": ADMIN_KEY} | settings
    tenants = settings.pop("tenants", {})
    lines = [f"{name} = {as_toml(value)}" for name, value in settings.items()]
    for tenant, table in tenants.items():
        lines += [f"tenants.{tenant}.{k} = {as_toml(v)}" for k, v in table.items()]
    (home / "cag.toml").write_text("\n".join(lines))
    began = time.perf_counter()
    with running([sys.executable, "-m", "cagserver", "serve"], cwd=home) as process:
        wait_for(port, "/readyz", process)
        client = Client(f"http://127.0.0.1:{port}", home / "cag.toml", None)
        yield Cag(port, process, client, time.perf_counter() - began)


def timed(work: Any, *args: Any, **options: Any) -> float:
    began = time.perf_counter()
    work(*args, **options)
    return time.perf_counter() - began
