"""What staff and the operator see when `cag serve` has a vLLM that fails."""

import asyncio
import threading

import pytest

import vllm_support
from engines.vllm.scripted import ScriptedVllm
from support.page import ask, button, expect, operate, region
from support.servers import Process


@pytest.fixture
def vllm():
    """On a loop of its own, as Playwright holds this thread's."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    server = ScriptedVllm(vllm_support.model_folder(), capacity=16_000)
    server.card = {"id": vllm_support.MODEL, "root": vllm_support.MODEL, "max_model_len": 4096}
    thread.start()
    asyncio.run_coroutine_threadsafe(server.listen(), loop).result()
    yield server
    asyncio.run_coroutine_threadsafe(server.close(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def server(tmp_path, kb, vllm):
    quiet = {f"CAG_{name}": "off" for name in ("GROUNDING", "SEMANTIC", "EMBEDDER")}
    server = Process(tmp_path, kb, "--vllm-url", vllm.url, env=quiet | {"CAG_ENGINE": "vllm"})
    yield server.wait_until_ready()
    server.stop()


def test_an_engine_that_goes_down_and_comes_back_cold(visit, server, vllm):
    staff, operator = visit(server), operate(visit, server)
    state, problems = operator.locator(".title .badge"), operator.locator(".warnings .notice")
    tenant = region(operator, "Tenants").locator(".badge")
    expect(tenant).to_have_text("In memory")

    vllm.api_key = "so that every call fails"
    expect(state).to_have_text("Engine down")
    expect(tenant).to_have_text("Engine down")
    expect(problems.first).to_have_class("notice bad")
    turn = ask(staff, "Hotel?", "failed")
    expect(turn.locator(".notice")).to_contain_text("model server is down")
    expect(turn).not_to_contain_text(vllm.url)

    vllm.report = lambda body, cached: {"cached_tokens": 0}
    vllm.api_key = None
    expect(tenant).to_have_text("Slow, not in memory")
    expect(state).to_have_text("Not ready")
    expect(problems.first).to_have_class("notice warn")
    button(staff, "Try again").click()
    expect(turn).to_have_attribute("data-state", "done")
    expect(turn.locator(".provenance")).to_contain_text(", 0 of them read in advance")

    vllm.report = lambda body, cached: {"cached_tokens": cached}
    ask(staff, "Leave?")
    expect(tenant).to_have_text("In memory")
    expect(state).to_contain_text("Ready")
