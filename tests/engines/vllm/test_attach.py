"""Verifying a vLLM that is not ours, and talking to it."""

import asyncio
import json

import aiohttp
import pytest
from tokenizers import normalizers

from cagserver.engines.protocol import Prefix, Sampling
from cagserver.engines.vllm.engine import VllmEngine
from cagserver.errors import BadRequest, CagError, ContextTooLong, Overloaded, Unavailable
from engines.conversations import answer, until
from engines.vllm.scripted import BlockCache

PREFIX = Prefix("owner", tuple(range(100)))


async def test_ids_are_sent_with_neutral_defaults_and_text_arrives_whole(server, attach):
    engine = await attach()
    text, finish = await answer(engine, PREFIX, [7, 8], logit_bias=((5, 1.5),))
    assert (text, finish.prompt_tokens) == ("café 🙂", 102)
    [body] = server.bodies
    assert body["prompt"] == [*PREFIX.token_ids, 7, 8]
    assert (body["repetition_penalty"], body["top_k"], body["logit_bias"]) == (1, 0, {"5": 1.5})
    assert body["skip_special_tokens"]


async def test_special_tokens_are_kept_on_request(server, attach):
    await answer(await attach(), PREFIX, spells_special_tokens=True)
    assert server.bodies[0]["skip_special_tokens"] is False


@pytest.mark.parametrize(
    ("name", "called", "root", "accepted"),
    [
        ("org/model", "alias", "org/model", True),
        ("org/model", "alias", "/hub/models--org--model/snapshots/12ab", True),
        ("org/model", "org/model", "/weights", True),
        ("/models/Model", "org/model", "org/model", True),
        ("org/model", "org/model", "org/other", False),
        ("org/model", "/weights", "/weights", False),
        ("org/model", "org/model-FP8", "org/model-FP8", False),
        ("org/model", "rival/model", "rival/model", False),
    ],
)
async def test_the_model_must_match(server, attach, name, called, root, accepted):
    server.card.update(id=called, root=root)
    if accepted:
        await answer(await attach(name), PREFIX)
        assert server.bodies[0]["model"] == called
    else:
        with pytest.raises(CagError, match=f"serves {root}, not {name}"):
            await attach(name)


async def test_another_tokenizer_is_refused(server, attach):
    server.tokenizer.normalizer = normalizers.Lowercase()
    with pytest.raises(CagError, match="another tokenizer"):
        await attach()


async def test_a_server_that_ignores_ids_is_refused(server, attach):
    server.honours_ids = False
    with pytest.raises(CagError, match="does not use the token ids"):
        await attach()


async def test_a_server_that_states_no_window_is_refused(server, attach):
    del server.card["max_model_len"]
    with pytest.raises(CagError, match="does not answer as vLLM does"):
        await attach()


async def test_the_api_key_is_sent(server, attach):
    server.api_key = "right"
    with pytest.raises(CagError, match="refused our API key"):
        await attach(api_key="wrong")
    assert (await attach(api_key="right")).fault is None


async def test_a_bad_address_is_explained(server, attach, tiny_folder):
    with pytest.raises(CagError, match="not an HTTP address"):
        await VllmEngine.attach("gpu-box:8000", "org/model", tiny_folder)
    server.url += "/v1/"
    await attach()
    await server.close()
    with pytest.raises(CagError, match=r"does not answer.*--vllm-url"):
        await attach()


async def test_identity_lasts_as_long_as_the_servers_process(server, attach):
    engine = await attach()
    first = engine.identity
    assert (await attach()).identity == first
    server.healthy = False
    await until(lambda: engine.fault)
    server.healthy = True
    await until(lambda: not engine.fault)
    assert engine.identity == first
    server.started += 1
    await until(lambda: engine.identity != first)


async def test_a_server_is_not_back_until_it_is_healthy(server, attach, caplog):
    await attach()
    server.healthy = False
    await until(lambda: caplog.text.count("returned 503") >= 3)
    assert "is back" not in caplog.text


async def test_identity_is_never_reused_if_the_process_is_unknown(server, attach):
    server.started = None
    assert (await attach()).identity != (await attach()).identity


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda server: server.card.update(root="org/other"), "serves org/other"),
        (lambda server: server.card.update(max_model_len=512), "another window"),
        (lambda server: server.caches.append(BlockCache(1600)), "number of ranks"),
        (lambda server: setattr(server, "honours_ids", False), "token ids"),
    ],
)
async def test_a_server_that_returns_changed_gets_no_documents(server, attach, change, reason):
    engine = await attach()
    server.healthy = False
    await until(lambda: engine.fault)
    change(server)
    server.healthy = True
    await until(lambda: reason in engine.fault)
    assert reason in (await engine.warm(PREFIX)).cold_reason
    with pytest.raises(Unavailable):
        await answer(engine, PREFIX)
    assert server.bodies == []


@pytest.mark.parametrize("stage", ["answering", "proceed"])
async def test_requests_do_not_wait_on_a_lost_server(server, attach, stage):
    engine = await attach()
    getattr(server, stage).clear()
    request = asyncio.create_task(answer(engine, PREFIX))
    await until(lambda: server.bodies)
    server.healthy = False
    with pytest.raises(Unavailable):
        await asyncio.wait_for(request, 10)


async def test_a_server_that_is_healthy_but_silent_counts_as_down(server, attach, monkeypatch):
    patience = aiohttp.ClientTimeout(sock_read=0.5)
    monkeypatch.setattr("cagserver.engines.vllm.client._PATIENT", patience)
    engine = await attach(probe_seconds=0.2)
    server.proceed.clear()
    with pytest.raises(Unavailable):
        await answer(engine, PREFIX)
    await until(lambda: "stopped generating" in (engine.fault or ""))


def failing(code, message="no", **more):
    return lambda events: [events[0], {"error": {"code": code, "message": message, **more}}]


def with_usage(**changes):
    return lambda events: [*events[:2], {"usage": events[2]["usage"] | changes}]


@pytest.mark.parametrize(
    ("rewrite", "kind"),
    [
        (lambda events: events[:1], Unavailable),
        (lambda events: events[:2], Unavailable),
        (
            lambda events: [{"choices": [{"text": "", "finish_reason": "abort"}]}, events[2]],
            Unavailable,
        ),
        (lambda events: [{"choices": [{}]}], Unavailable),
        (with_usage(prompt_tokens=3), CagError),
        (failing(500), Unavailable),
        (failing(429), Overloaded),
        (failing(400), BadRequest),
        (failing(400, param="input_tokens"), ContextTooLong),
    ],
)
async def test_a_broken_stream_never_finishes(server, attach, rewrite, kind):
    engine = await attach()
    server.rewrite = rewrite
    with pytest.raises(CagError) as caught:
        await answer(engine, PREFIX)
    assert type(caught.value) is kind


async def test_too_many_stop_strings_name_the_fix(attach):
    with pytest.raises(BadRequest, match=r"four at most.*VLLM_MAX_STOP_STRINGS=16"):
        await answer(await attach(), PREFIX, stop=tuple("abcde"))


async def test_a_block_that_spans_cards_is_counted_whole(server, attach):
    server.labels = {"effective_attention_block_size": 64, "hash_block_size": None}
    server.report = lambda body, cached: {"cached_tokens": cached // 64 * 64}
    assert (await (await attach()).warm(PREFIX)).cold_reason is None


async def test_errors_never_show_the_salt(server, attach):
    engine = await attach()
    server.rewrite = lambda events: failing(400, json.dumps(server.bodies[0]["cache_salt"]))(events)
    with pytest.raises(BadRequest) as caught:
        await answer(engine, PREFIX)
    assert server.bodies[0]["cache_salt"] not in str(caught.value)


async def test_closing_the_generator_hangs_up(server, attach):
    engine = await attach()
    server.proceed.clear()
    events = engine.generate(PREFIX, [1], Sampling(50))
    await anext(events)
    assert server.running == 1
    await events.aclose()
    await until(lambda: server.running == 0)


async def test_a_client_is_not_told_the_address(server, attach):
    engine = await attach(probe_seconds=1000)
    server.api_key = "changed"
    with pytest.raises(CagError, match=r"^vLLM refused our API key"):
        await answer(engine, Prefix("owner"))
    await server.close()
    with pytest.raises(Unavailable, match=r"^vLLM does not answer"):
        await answer(engine, Prefix("owner"))
