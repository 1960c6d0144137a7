"""Servers for tests, all on loopback and on free ports."""

import asyncio
import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx2
import openai
import uvloop

from cagserver.api.http.server import HttpServer, listen
from cagserver.app.service import Service
from cagserver.corpus.runtime import Runtime
from cagserver.keys import key_hash
from cagserver.models.embedding import Embedder
from cagserver.settings import load_settings
from support.model import TINY_MODEL, load_template
from support.programs import needs
from support.scripted import ScriptedEngine

CAG = str(Path(sys.executable).with_name("cag"))


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def write_tenants(folder, tenants):
    """Writes cag.toml. Unless told otherwise, tenant X reads `kb` and has the key `key-X`."""
    lines = []
    for name, options in tenants.items():
        table = {"kb": "kb", "keys": [key_hash(f"key-{name}")]} | options
        lines += [f"[tenants.{name}]", *(f"{k} = {json.dumps(v)}" for k, v in table.items())]
    (folder / "cag.toml").write_text("\n".join(lines))


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not come true in time"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_cag(folder, *args, env=None, **more):
    command = [CAG, *map(str, args)]
    env = os.environ | (env or {})
    return subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=300, **more
    )


def user(text):
    return [{"role": "user", "content": text}]


class Server:
    """What a test may do with any running server."""

    def __init__(self, folder, port, state):
        self.folder, self.port, self.state = folder, port, state
        self.url = f"http://127.0.0.1:{port}"
        self._clients = contextlib.ExitStack()
        self.http = self._clients.enter_context(
            httpx2.Client(base_url=self.url, timeout=120, trust_env=False)
        )

    @property
    def admin_key(self):
        return (self.state / "admin.key").read_text()

    def stored(self):
        """The content of each file in the state folder, where journals come and go."""
        files = {}
        for path in [Path(top, name) for top, _, names in os.walk(self.state) for name in names]:
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                files[path] = path.read_bytes()
        return files

    def openai(self, key="none"):
        client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)
        return self._clients.enter_context(client)

    def ask(self, question, key=None, headers=None, **fields):
        messages = user(question) if isinstance(question, str) else question
        headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
        body = {"messages": messages} | fields
        return self.http.post("/v1/chat/completions", json=body, headers=headers)

    def cache(self, question, **more):
        """How a question was served."""
        response = self.ask(question, **more)
        assert response.status_code == 200, response.text
        return response.headers["x-cag-cache"]

    def text(self, question, **more):
        response = self.ask(question, **more)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["message"]["content"]

    def stream(self, question, headers=None, **fields):
        body = {"messages": user(question), "stream": True} | fields
        return self.http.stream("POST", "/v1/chat/completions", json=body, headers=headers)

    def admin(self, route, body=None):
        headers = {"Authorization": f"Bearer {self.admin_key}"}
        method = "GET" if body is None else "POST"
        return self.http.request(method, f"/admin/{route}", json=body, headers=headers)

    def status(self):
        return self.admin("status").json()

    def reload(self, **body):
        response = self.admin("reload", body)
        assert response.status_code == 200, response.text
        return response.json()["tenants"][0]

    def cag(self, *args, **more):
        return run_cag(self.folder, *args, "--url", self.url, "--state-dir", self.state, **more)


class InProcess(Server):
    def __init__(self, folder, engine=None, fingerprint="weights", **flags):
        quiet = {"port": 0, "watch": False, "semantic": "off", "embedder": "off", "warm_top": 0}
        (folder / "cag.toml").touch()
        # A script's words would seldom be backed by the documents.
        quiet["grounding"] = "off"
        flags = quiet | {"config": folder / "cag.toml", "kb": folder / "kb"} | flags
        self.engine = engine or ScriptedEngine()
        self.service = Service(lambda: load_settings(flags))
        port = listen(self.service)
        super().__init__(folder, port.getsockname()[1], self.service.state.folder)
        embedder = None if flags["embedder"] == "off" else Embedder(flags["embedder"])
        runtime = Runtime(TINY_MODEL, fingerprint, load_template(), self.engine, embedder)
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._server = HttpServer(self.service)
        self._serving = asyncio.run_coroutine_threadsafe(self._server.serve([port]), self._loop)
        try:
            self.run(self.service.serve_with(runtime))
        except BaseException:
            self.stop()
            raise
        # A probe comes by a timer, and would turn up among the calls of some later test.
        self.service.parts.watchdog.clock = lambda: -math.inf

    @property
    def admin_key(self):
        return self.service.admin_key

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(120)

    def mend(self):
        """What each loader does every few seconds, now."""
        for loader in self.service.running().loaders:
            self.run(loader.mend())

    def stop(self):
        if self._loop.is_closed():
            return
        self._clients.close()
        eventually(lambda: self._server.started)
        self._server.should_exit = self._server.force_exit = True
        self._serving.result(30)
        self.run(self.service.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Process(Server):
    """`cag serve`, as a user runs it."""

    def __init__(self, folder, *args, env=None):
        super().__init__(folder, free_port(), folder / ".cag")
        self.log = folder / f"serve-{self.port}.log"
        command = [CAG, "serve", *map(str, args), "--port", str(self.port)]
        env = os.environ | {"CAG_MODEL": TINY_MODEL, "CAG_ENGINE": "embedded"} | (env or {})
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)

    def wait_until_ready(self, seconds=400):
        def is_ready():
            assert self.process.poll() is None, self.log.read_text()
            try:
                return self.http.get("/readyz").status_code == 200 or time.sleep(0.2)
            except httpx2.TransportError:
                return False

        try:
            eventually(is_ready, seconds)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self, how=signal.SIGTERM):
        self._clients.close()
        self.process.send_signal(how)
        return self.process.wait(60)


class Redis:
    def __init__(self, folder, *args):
        needs("redis-server")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--save", "", "--dir", str(folder), *map(str, args)]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        eventually(listens)

    def stop(self):
        self.process.kill()
        self.process.wait()
