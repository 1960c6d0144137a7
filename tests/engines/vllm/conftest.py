import contextlib
import itertools
import json
import shutil
import sys

import psutil
import pytest

import vllm_support
from cagserver.engines.vllm.engine import VllmEngine
from cagserver.engines.vllm.launch import VllmOptions
from engines.vllm import scripted


@pytest.fixture(scope="session")
def tiny_folder():
    return vllm_support.model_folder()


@pytest.fixture
async def closing():
    """Closes what it is given when the test ends."""
    async with contextlib.AsyncExitStack() as stack:

        def register(thing):
            stack.push_async_callback(thing.close)
            return thing

        yield register


@pytest.fixture
async def server(tiny_folder, closing):
    server = scripted.ScriptedVllm(tiny_folder)
    await server.listen()
    return closing(server)


@pytest.fixture
def attach(server, tiny_folder, closing):
    async def attach(name="org/model", api_key=None, folder=tiny_folder, **options):
        options = VllmOptions(**{"probe_seconds": 0.02, **options})
        return closing(await VllmEngine.attach(server.url, name, folder, api_key, options))

    return attach


class Box:
    """A folder with a scripted `vllm`, a 24 GB card that is partly in use, and a model."""

    def __init__(self, folder, tiny_folder, closing):
        self.folder, self.model, self._closing = folder, folder / "model", closing
        self.model.mkdir()
        shutil.copy(tiny_folder / "tokenizer.json", self.model)
        self._program("vllm", f'exec {sys.executable} -P {scripted.__file__} "$@"')
        self._program("nvidia-smi", "echo 8.9, 24576, 20480, 580.95.05, NVIDIA L4")
        self.options = {
            "command": str(folder / "vllm"),
            "environment": {"SCRIPT": str(folder)},
            "probe_seconds": 0.05,
            "start_seconds": 60,
        }

    def _program(self, name, body):
        (self.folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (self.folder / name).chmod(0o755)

    async def start(self, **options):
        options = VllmOptions(**self.options | options)
        return self._closing(await VllmEngine.start(self.model, options))

    @property
    def launches(self):
        return [json.loads(line) for line in (self.folder / "launches").read_text().splitlines()]

    def flag(self, name):
        return dict(itertools.pairwise(self.launches[-1]["arguments"]))[name]

    @property
    def transfer(self):
        return json.loads(self.flag("--kv-transfer-config"))

    def survivors(self):
        alive = {
            each.pid for each in psutil.process_iter(["status"]) if each.info["status"] != "zombie"
        }
        return alive & {pid for launch in self.launches for pid in launch["pids"]}


@pytest.fixture
def box(tmp_path, tiny_folder, closing):
    return Box(tmp_path, tiny_folder, closing)
