"""A real vLLM on the CPU: reset, flooded, killed, and with two data-parallel ranks."""

import asyncio
import os
import random
import re
import socket
import subprocess
import sys

import aiohttp
import psutil
import pytest

import vllm_support
from cagserver.engines.protocol import Prefix, Sampling
from cagserver.engines.vllm import attention, guardian
from cagserver.engines.vllm.engine import VllmEngine
from cagserver.engines.vllm.launch import VllmOptions, environment
from cagserver.engines.vllm.plugin import reports
from cagserver.errors import CagError, Unavailable
from engines.conversations import answer, corpus, question, until

pytestmark = pytest.mark.asyncio(loop_scope="session")

START_SECONDS = 600


@pytest.fixture
def prefix(vllm_engine):
    prefix = corpus()
    yield prefix
    vllm_engine.release(prefix)


async def assert_answered_warm(engine, prefix):
    text, finish = await answer(engine, prefix)
    assert "4721" in text
    assert finish.cached_tokens >= len(prefix.token_ids) // 128 * 128


async def running_requests(engine):
    metrics = await engine.supervisor.client.get("/metrics")
    return float(re.search(r"^vllm:num_requests_running\S* (.*)", metrics, re.MULTILINE)[1])


async def test_hanging_up_stops_the_work(vllm_engine):
    events = vllm_engine.generate(
        Prefix("owner"), question(), Sampling(8000, logit_bias=((81, 100),))
    )
    for _ in range(3):
        await anext(events)
    assert await running_requests(vllm_engine) == 1
    await events.aclose()
    async with asyncio.timeout(30):
        while await running_requests(vllm_engine):
            await asyncio.sleep(0.1)


async def test_a_reset_cache_is_warmed_again_unasked(vllm_engine, prefix):
    await vllm_engine.warm(prefix)
    while not (await vllm_engine.supervisor.client.post("/reset_prefix_cache", {}))["success"]:
        await asyncio.sleep(0.1)
    await until(lambda: vllm_engine.health(prefix).cold_starts == {"new": 1, "evicted": 1}, 120)
    await assert_answered_warm(vllm_engine, prefix)


async def test_a_killed_vllm_is_restarted_and_warmed(vllm_engine, prefix):
    await vllm_engine.warm(prefix)
    identity = vllm_engine.identity
    socket = str(vllm_engine.supervisor.process.socket)
    children = (each for each in psutil.Process().children() if each.status() != "zombie")
    [leader] = [each for each in children if socket in each.cmdline()]
    family = leader.children(recursive=True)
    mapped = {area.path for each in family for area in each.memory_maps()}
    shared_memory = [path for path in mapped if path.startswith("/dev/shm/psm_")]
    events = vllm_engine.generate(prefix, question(), Sampling(4000, logit_bias=((81, 100),)))
    await anext(events)
    leader.children()[0].kill()
    with pytest.raises(Unavailable):
        [event async for event in events]
    await until(lambda: vllm_engine.fault)
    with pytest.raises(Unavailable):
        await answer(vllm_engine, prefix)

    await until(lambda: vllm_engine.health(prefix).warm_share == 1, START_SECONDS)
    assert vllm_engine.health(prefix).cold_starts == {"new": 1, "restart": 1}
    assert vllm_engine.identity == identity
    assert not [each for each in family if each.is_running() and each.status() != "zombie"]
    assert shared_memory
    assert not any(map(os.path.exists, shared_memory))
    await assert_answered_warm(vllm_engine, prefix)


async def test_a_bad_argument_is_explained():
    with pytest.raises(CagError, match=r"extra arguments.*unrecognized arguments: --fastest"):
        await VllmEngine.start(vllm_support.model_folder(), vllm_support.options("--fastest"))


async def test_a_flood_does_not_evict_the_corpus():
    small = vllm_support.options(
        kv_bytes=1536 * vllm_support.KV_BYTES_PER_TOKEN, drafts=True, probe_seconds=1000
    )
    engine = await VllmEngine.start(vllm_support.model_folder(), small)
    rng, prefix, strangers = random.Random(0), corpus(), Prefix("retrieval")

    def flood():
        return [[rng.randrange(100, 40_000) for _ in range(380)] for _ in range(5)]

    try:
        assert engine.window <= 1536
        assert engine.attention.kind == "shared"
        await engine.warm(prefix)
        await asyncio.gather(*(answer(engine, strangers, each, 1) for each in flood()))
        await assert_answered_warm(engine, prefix)
        assert engine.health(prefix).cold_starts == {"new": 1}

        # The same flood, sent past the engine, does evict it.
        for each in flood():
            await engine.supervisor.client.post(
                "/v1/completions", {"prompt": each, "max_tokens": 1}
            )
        assert (await answer(engine, prefix))[1].cached_tokens == 0
    finally:
        await engine.close()


@pytest.fixture
def two_ranks(tmp_path):
    """The process and the address of a vLLM that someone else might have started."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [vllm_support.executable(), "serve", vllm_support.model_folder()]
    command += ["--host", "127.0.0.1", "--port", port, "--api-key", "key"]
    command += ["--data-parallel-size", 2, "--api-server-count", 2, "--max-model-len", 1024]
    command += ["--kv-cache-memory-bytes", 2048 * vllm_support.KV_BYTES_PER_TOKEN]
    command += ["--gpu-memory-utilization", vllm_support.MEMORY_SHARE]
    command += ["--dtype", vllm_support.DTYPE]
    command += ["--enable-prompt-tokens-details", *vllm_support.EXTRA_ARGS]
    command[:0] = [sys.executable, "-P", guardian.__file__, os.getpid(), tmp_path]
    variables = attention.with_plugin(environment(vllm_support.options()), tmp_path / "plugin")
    del variables[reports.FOLDER_VARIABLE]  # which no operator sets
    with subprocess.Popen(map(str, command), env=variables, start_new_session=True) as process:
        yield process, f"http://127.0.0.1:{port}"
        process.terminate()


async def test_attaching_to_two_ranks_warms_both(two_ranks):
    process, url = two_ranks
    async with asyncio.timeout(START_SECONDS), aiohttp.ClientSession() as session:
        while process.poll() is None:
            try:
                async with session.get(f"{url}/health", raise_for_status=True):
                    break
            except aiohttp.ClientError:
                await asyncio.sleep(0.5)
    folder = vllm_support.model_folder()
    with pytest.raises(CagError, match="refused our API key"):
        await VllmEngine.attach(url, vllm_support.MODEL, folder)
    with pytest.raises(CagError, match="not HuggingFaceTB/SmolLM2-360M"):
        await VllmEngine.attach(url, "HuggingFaceTB/SmolLM2-360M-Instruct", folder, "key")

    options = VllmOptions(probe_seconds=1000)
    engine, prefix = (
        await VllmEngine.attach(url, vllm_support.MODEL, folder, "key", options),
        corpus(),
    )
    try:
        assert (engine.window, engine.attention.kind) == (1024, "shared")
        assert engine.capacity <= 2048
        await engine.warm(prefix)
        assert engine.health(prefix).cold_starts == {"new": 2}
        await asyncio.gather(*(assert_answered_warm(engine, prefix) for _ in range(4)))
    finally:
        await engine.close()
