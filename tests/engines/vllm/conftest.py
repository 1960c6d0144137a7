import contextlib

import pytest

import vllm_support
from cagserver.engines.vllm.engine import VllmEngine
from cagserver.engines.vllm.launch import VllmOptions
from engines.vllm.scripted import ScriptedVllm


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
    scripted = ScriptedVllm(tiny_folder)
    await scripted.listen()
    return closing(scripted)


@pytest.fixture
def attach(server, tiny_folder, closing):
    async def attach(name="org/model", api_key=None, folder=tiny_folder, **options):
        options = VllmOptions(**{"probe_seconds": 0.02, **options})
        return closing(await VllmEngine.attach(server.url, name, folder, api_key, options))

    return attach
