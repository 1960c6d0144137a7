"""Real engines on the tiny model. vLLM is slow to start, so the whole session shares one."""

import asyncio

import pytest
import pytest_asyncio

import vllm_support
from cagserver.engines.vllm import plugin
from cagserver.engines.vllm.engine import VllmEngine


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def vllm_engine():
    # Development mode adds the route that resets the prefix cache. Other tests run the kernels.
    environment = vllm_support.ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1", plugin.VARIABLE: "plain"}
    options = vllm_support.options(attention="shared", environment=environment, probe_seconds=3)
    engine = await VllmEngine.start(vllm_support.model_folder(), options)
    yield engine
    await engine.close()


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def embedded_engine():
    from cagserver.engines.embedded.engine import EmbeddedEngine

    folder = vllm_support.model_folder()
    engine = await asyncio.to_thread(
        EmbeddedEngine.load, folder, dtype=vllm_support.DTYPE, kv_bytes=vllm_support.KV_BYTES
    )
    yield engine
    await engine.close()


@pytest.fixture(params=["embedded", "vllm"])
def any_engine(request):
    return request.getfixturevalue(f"{request.param}_engine")
