"""An engine that is up but writes nonsense."""

import time

import pytest

import vllm_support
from cagserver.engines.embedded.engine import EmbeddedEngine
from cagserver.errors import CagError, Overloaded
from support.model import load_template
from support.scripted import pieces
from support.servers import eventually

QUESTION = "How many vacation days?"
SOUND = pieces("It is 25 days.")


def watched(server):
    server.skipped = 0
    server.service.parts.watchdog.clock = lambda: time.monotonic() + server.skipped
    return server


@pytest.fixture
def server(serve, monkeypatch):
    monkeypatch.setattr(load_template(), "first_token", "!")  # as in Qwen's vocabulary
    return watched(serve())


def prefills(server):
    return sum(fresh for _, fresh in server.engine.warmed)


def warnings(server):
    return " ".join(server.status()["warnings"])


def skip_until_next_probe(server, seconds):
    calls = len(server.engine.calls)
    server.skipped += seconds
    eventually(lambda: len(server.engine.calls) > calls)
    time.sleep(0.1)


@pytest.mark.parametrize("broken", [["!"], [""] * 16, ["<unk>"] * 16, [CagError("Overflowed.")]])
def test_nonsense_is_noticed_and_cured_by_a_fresh_prefill(server, broken, caplog):
    server.engine.script = lambda call: SOUND if prefills(server) else broken
    server.ask(QUESTION)
    eventually(lambda: "has recovered" in warnings(server))
    assert (server.text(QUESTION), prefills(server)) == ("It is 25 days.", 1)
    assert server.http.get("/readyz").status_code == 200
    assert "Prefilling the corpus afresh" in caplog.text
    server.skipped += 3 * 3600
    eventually(lambda: not warnings(server))


def test_a_client_that_asks_for_nonsense_causes_one_probe_and_no_prefill(server):
    server.engine.script = lambda call: ["!"] * 3 if call.sampling.logit_bias else SOUND
    for _ in range(6):
        assert server.cache(QUESTION, logit_bias={"0": 100}, max_tokens=3) == "miss"
    eventually(lambda: len(server.engine.calls) == 7)
    server.ask(QUESTION, logit_bias={"0": 100})
    time.sleep(1)
    assert (len(server.engine.calls), prefills(server), warnings(server)) == (8, 0, "")


@pytest.mark.parametrize(("text", "again"), [("Yes!!", "exact"), ("A" * 40 + "!" * 9, "miss")])
def test_an_answer_that_breaks_down_half_way_is_not_stored(server, text, again):
    server.engine.script = lambda call: [text]
    assert [server.cache(QUESTION), server.cache(QUESTION)] == ["miss", again]


def test_a_fault_that_persists_fails_readiness_and_is_retried_ever_more_rarely(server, caplog):
    server.engine.script = lambda call: SOUND if "vacation days?" in call.own_text else ["!"] * 16
    server.ask("Hello")
    eventually(lambda: server.http.get("/readyz").status_code == 503)
    assert "Restart the engine" in warnings(server)
    assert "Restart the engine" in caplog.text
    assert [server.cache(QUESTION), server.cache(QUESTION)] == ["miss", "miss"]
    for seconds, expected in [(20, 1), (60, 2), (100, 2), (220, 3)]:
        skip_until_next_probe(server, seconds)
        assert prefills(server) == expected

    server.engine.script = lambda call: SOUND
    skip_until_next_probe(server, 20)
    assert server.http.get("/readyz").status_code == 200


def test_a_probe_that_finds_the_engine_busy_is_repeated(server):
    script = {1: ["!"], 2: [Overloaded("Busy.")]}
    server.engine.script = lambda call: script.get(call.number, SOUND)
    server.ask(QUESTION)
    eventually(lambda: len(server.engine.calls) == 2)
    time.sleep(0.1)
    skip_until_next_probe(server, 20)
    assert (prefills(server), warnings(server)) == (0, "")


def test_without_a_resident_corpus_it_is_reported_at_once(serve):
    server = watched(serve(mode="retrieval"))
    server.engine.script = lambda call: ["!"]
    server.ask(QUESTION)
    eventually(lambda: server.http.get("/readyz").status_code == 503)
    assert server.engine.warmed == []


def test_a_nan_in_a_real_engines_kv_is_cured(serve):
    engine = EmbeddedEngine.load(vllm_support.model_folder(), kv_bytes=vllm_support.KV_BYTES)
    server = watched(serve(engine=engine, cache_ttl=0))
    sound = server.text(QUESTION, max_tokens=8)
    engine.loop.call(lambda: engine.loop.prefixes.residents[0].block.fill_(float("nan")))
    assert server.ask(QUESTION).status_code == 500
    eventually(lambda: "has recovered" in warnings(server), 120)
    assert server.text(QUESTION, max_tokens=8) == sound
