"""The processes and documents of a soak: two servers and all that they share."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import mock_vllm
import psutil
from launching import ADMIN_KEY, TINY_MODEL, free_port, wait_for

import vllm_support
from cagserver.engines.vllm import attention, guardian, launch
from cagserver.models import files
from soaking.checks import Checks, Fact
from support.keys import entry
from support.postgres import Postgres
from support.provider import CLIENT, SECRET, Provider
from support.servers import Process, Redis, write_files

TENANTS = {"a": "on", "b": "off", "c": "off"}
"""With their grounding."""
FILE, SYNCED, UPLOAD = "files/gate.md", "news/locker.md", "uploads/printer.md"
SUBJECTS = {FILE: "gate", SYNCED: "locker", UPLOAD: "printer"}
_ROOMS = ("kitchen", "library", "garage", "garden", "hall", "cellar")
_RULES = "".join(
    f"## The {room}\n\nKeep the {room} tidy. The last person to leave the {room} shuts its "
    "windows and turns off the lights. Report any damage to the caretaker on the same day.\n\n"
    for room in _ROOMS
)
"""Enough to fill blocks of KV, so that requests have a prefix to share."""
_KV_BYTES = 300_000_000
_START_SECONDS = 1800


class Server:
    def __init__(self, number: int, folder: Path, environment: dict[str, str]) -> None:
        self.number, self.folder, self._environment = number, folder, environment
        self.up_since = math.inf
        self.running: Process | None = None
        folder.mkdir()

    def start(self) -> None:
        self.running = Process(self.folder, env=self._environment)
        self.running.wait_until_ready(_START_SECONDS)
        self.up_since = time.time()

    def kill(self) -> None:
        self.up_since = math.inf
        if self.running:
            self.running.stop(signal.SIGKILL)


class Vllm:
    """The real one or the mock. Its guardian ends the workers of one that is killed."""

    def __init__(self, folder: Path, is_mock: bool, dtype: str) -> None:
        self.port, self._environment = free_port(), None
        self.model = files.fetch(TINY_MODEL, weights=not is_mock)
        command = mock_vllm.command(self.model, self.port, "--quote")
        if not is_mock:
            command = [vllm_support.executable(), "serve", self.model, *vllm_support.EXTRA_ARGS]
            command += ["--host", "127.0.0.1", "--port", self.port, "--dtype", dtype]
            command += ["--kv-cache-memory-bytes", _KV_BYTES, "--enable-prompt-tokens-details"]
            command += ["--gpu-memory-utilization", vllm_support.MEMORY_SHARE]
            environment = launch.environment(vllm_support.options())
            self._environment = attention.with_plugin(environment, folder)
        command = [sys.executable, "-P", guardian.__file__, os.getpid(), folder, *command]
        self._command, self._log = list(map(str, command)), folder.with_suffix(".log")

    def start(self) -> None:
        with self._log.open("a") as log:
            options = {"env": self._environment, "stdout": log, "stderr": log}
            self.guardian = subprocess.Popen(self._command, start_new_session=True, **options)
        try:
            wait_for(self.port, "/health", self.guardian)
        except RuntimeError as error:
            raise RuntimeError(self._log.read_text()[-3000:]) from error

    def kill(self) -> None:
        for process in psutil.Process(self.guardian.pid).children(recursive=True):
            if "resource_tracker" not in " ".join(process.cmdline()):
                process.kill()
        self.close()

    def close(self) -> None:
        self.guardian.terminate()
        self.guardian.wait()


class Rig:
    def __init__(
        self, home: Path, engine: str, dtype: str, checks: Checks, stack: ExitStack
    ) -> None:
        self.home, self.engine = home, engine
        self.codes: dict[Fact, str | None] = {}
        """What each document holds now."""
        self.guest_keys = {tenant: f"guest-{tenant}" for tenant in TENANTS}
        for tenant in TENANTS:
            write_files(home / tenant, {"files/rules.md": _RULES, SYNCED: ""})
            for fact in (Fact(tenant, FILE), Fact(tenant, SYNCED)):
                self.codes[fact] = checks.new_code(fact)
                self.write(fact)
        self.redis = Redis(home)
        stack.callback(self.redis.stop)
        self.postgres = Postgres()
        stack.callback(self.postgres.remove)
        self.provider = Provider()
        stack.callback(self.provider.stop)
        environment = {"CAG_ADMIN_KEY": ADMIN_KEY, "CAG_SIGN_IN_SECRET": SECRET}
        environment |= {"CAG_REDIS_URL": self.redis.url}
        environment |= {"CAG_DATABASE_URL": self.postgres.new_database()}
        self.vllm = None if engine == "embedded" else Vllm(home / "vllm", engine == "mock", dtype)
        if self.vllm:
            stack.callback(self.vllm.close)
            self.vllm.start()
            environment |= {"CAG_ENGINE": "vllm", "CAG_MODEL": str(self.vllm.model)}
            environment |= {"CAG_VLLM_URL": f"http://127.0.0.1:{self.vllm.port}"}
            environment |= {"CAG_ATTENTION": "shared" if engine == "vllm" else "stock"}
        else:
            environment |= {"CAG_KV_BYTES": str(_KV_BYTES)}
        self.servers = [Server(number, home / f"server{number}", environment) for number in (0, 1)]
        self.write_settings()
        for server in self.servers:
            stack.callback(server.kill)
        with ThreadPoolExecutor() as pool:
            list(pool.map(Server.start, self.servers))

    def write_settings(self) -> None:
        lines = ["max_concurrent = 6", "max_queue = 4", "max_public = 1", "warm_top = 2"]
        lines += ["max_tokens = 24", 'trusted_proxies = ["127.0.0.1"]']
        lines += ["[sign_in]", f'issuer = "{self.provider.url}"', f'client_id = "{CLIENT}"']
        for name, grounding in TENANTS.items():
            keys = [entry(f"editor-{name}", role="editor"), entry(self.guest_keys[name])]
            keys += [entry(f"public-{name}", role="public", rate="10/minute", daily=10**6)]
            kb = json.dumps(
                [str(self.home / name / "files"), f"git+file://{self.home / name}/news"]
            )
            lines += [f"[tenants.{name}]", f"kb = {kb}", f'grounding = "{grounding}"']
            lines += [f'groups = ["staff-{name}"]', f"keys = [{', '.join(keys)}]"]
        for server in self.servers:
            _replace_file(server.folder / "cag.toml", "\n".join(lines))

    def text(self, fact: Fact) -> str:
        return f"The {SUBJECTS[fact.path]} code is {self.codes[fact]}.\n"

    def write(self, fact: Fact) -> None:
        _replace_file(file := self.home / fact.tenant / fact.path, self.text(fact))
        if fact.path == SYNCED:
            git = ["git", "-C", file.parent, "-c", "user.name=a", "-c", "user.email=a@example.com"]
            for arguments in (["init"], ["add", "--all"], ["commit", "--message=change"]):
                subprocess.run([*git, *arguments], check=True, capture_output=True)


def _replace_file(file: Path, text: str) -> None:
    (draft := file.with_name(f".{file.name}")).write_text(text)
    draft.replace(file)
