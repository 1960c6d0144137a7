"""The doctor's verdicts, on things that no test machine has."""

import pytest

from cagserver.api.client import Reply
from cagserver.app.choice import Choice
from cagserver.doctor import machine
from cagserver.doctor.comparison import Load, Measurement, Workload, compare
from cagserver.doctor.report import Report
from cagserver.doctor.scratch import environment
from cagserver.doctor.serving import check_answer, check_attention, check_warm
from cagserver.engines.protocol import Attention
from cagserver.engines.vllm.card import Card
from cagserver.errors import CagError
from cagserver.models.files import GIB
from cagserver.models.shape import ModelShape, Weights
from cagserver.settings import load_settings
from support.servers import write_files, write_tenants

CODES = [str(code) for code in range(1000, 1016)]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def choice(engine="vllm", card=None, template=None):
    return Choice(engine, card, "model", None, ModelShape(8192, (), Weights(4 * GIB)), template)


def reply(answer="", cache="miss", cached=0):
    usage = {"prompt_tokens_details": {"cached_tokens": cached}}
    return Reply(answer, usage=usage, cag={"cache": cache})


@pytest.mark.parametrize(
    ("version", "engine", "variables", "verdict"),
    [
        ("580.65.06", "vllm", {}, "ok"),
        ("570.86", "vllm", {}, "FAIL"),
        ("570.86", "vllm", {"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}, "ok"),
        ("570.86", "embedded", {}, "warn"),
    ],
)
def test_the_driver(version, engine, variables, verdict):
    chosen = choice(engine, Card(GIB, GIB, driver_version=version))
    assert machine.check_driver(chosen, load_settings({}), variables).verdict == verdict


def test_a_driver_that_does_not_answer_is_not_taken_for_no_card(tmp_path, monkeypatch):
    write_files(
        tmp_path, {"nvidia-smi": "#!/bin/sh\necho Driver/library version mismatch\nexit 18"}
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    first = machine.check_machine(choice(), load_settings({}))[0]
    assert (first.verdict, first.text.endswith("version mismatch")) == ("FAIL", True)
    assert machine.check_machine(choice(), load_settings({"device": "cpu"}))[0].verdict == "skip"


@pytest.mark.parametrize(
    ("free", "share", "verdict"),
    [(22, None, "ok"), (12, None, "FAIL"), (12, 0.4, "ok"), (12, 0.6, "FAIL")],
)
def test_a_desktop_does_not_take_the_card_but_a_server_does(free, share, verdict):
    assert machine.check_card(Card(24 * GIB, free * GIB), share).verdict == verdict


def test_weights_need_main_memory_only_without_a_card():
    settings = load_settings({})
    assert machine.check_memory(choice(), settings, 8 * GIB).verdict == "FAIL"
    assert machine.check_memory(choice(card=Card(1, 1)), settings, 8 * GIB).verdict == "ok"


def test_dockers_default_shared_memory_fails():
    verdict, _, text = machine.check_shared_memory(64 << 20, has_card=True)
    assert (verdict, "--shm-size" in text) == ("FAIL", True)


def test_only_the_model_and_engine_settings_carry_over(tmp_path, monkeypatch):
    kept = {"model": "a/b", "attention": "stock", "vllm_args": ("-tp", "2"), "vllm_api_key": "k"}
    theirs = {"redis_url": "redis://127.0.0.1:1", "state_dir": "state", "exclude": "*", "port": 9}
    write_tenants(tmp_path, {"acme": {}})
    operator = load_settings(kept | theirs)
    folder = write_files(tmp_path / "scratch", {"cag.toml": ""})
    for name, value in environment(operator, folder, {}).items():
        monkeypatch.setenv(name, value)
    private = load_settings({})
    assert all(getattr(private, name) == getattr(operator, name) for name in kept)
    assert (private.redis_url, private.tenants, private.exclude, private.port) == (None, {}, (), 0)
    assert private.state_dir.parent == private.kb[0].parent == folder


def test_a_cold_corpus_fails():
    assert "1,408 tokens" in check_warm(reply(cached=1408), 1500)
    with pytest.raises(CagError, match="Only 128 tokens"):
        check_warm(reply(cached=128), 1500)


@pytest.mark.parametrize("given", [reply("It is 1."), reply("It is 2.", "exact")])
def test_a_wrong_or_stale_answer_fails(given):
    with pytest.raises(CagError):
        check_answer(given, "2", "miss")


def test_a_fallback_fails_and_stock_by_choice_does_not(serve):
    server = serve()
    server.engine.attention = Attention("stock", "It was asked for.")
    assert check_attention(server.status()).verdict == "ok"
    server.engine.attention = Attention("stock", "It crashed.", is_fallback=True)
    verdict, _, text = check_attention(server.status())
    assert (verdict, "It crashed." in text) == ("FAIL", True)


@pytest.mark.parametrize(
    ("shared", "stock", "verdict"),
    [
        (CODES, CODES, "ok"),
        ([f"It is {code}." for code in CODES], CODES, "ok"),
        (["No.", *CODES[1:]], CODES, "ok"),
        (["No."] * 3 + CODES[3:], CODES, "FAIL"),
        (["No."] * 16, ["Never."] * 16, "warn"),
    ],
)
def test_whether_the_answers_agree(shared, stock, verdict):
    (finding,) = compare(Measurement(1, shared, {}), Measurement(1, stock, {}), CODES)
    assert finding.verdict == verdict


def test_each_load_gets_its_own_verdict():
    shared, stock = Measurement(1, [], {1: 40, 64: 900}), Measurement(1, [], {1: 50, 64: 300})
    _, alone, many = compare(shared, stock, [])
    assert (alone.verdict, many.verdict, many.text[-6:]) == ("warn", "ok", "3.00x.")


@pytest.mark.parametrize(("room", "tokens"), [(262_144, 32_000), (8192, 4096)])
def test_the_workload_fills_its_share_and_holds_every_answer(template, room, tokens):
    workload = Workload.make(choice(card=Card(1, 1), template=template), Load(), room)
    assert template.count_tokens([workload.document])[0] == pytest.approx(tokens, rel=0.01)
    assert len(workload.facts) == 16
    for question, code in workload.facts.items():
        assert f"locker {question.split()[-1][:-1]} is {code}." in workload.document


def test_the_report_holds_no_secret():
    arguments = ["-tp", "2", "--api-key", "sesame1", "sesame2", "--hf_token=sesame3"]
    arguments += ["--kv-transfer-config", '{"auth": "sesame4"}']
    settings = load_settings({"vllm_args": arguments, "vllm_api_key": "sesame5"})
    report = Report(settings, print)
    report.fail("start", "It said: sesame3, sesame5 and http://me:sesame6@127.0.0.1:1")
    assert "sesame" not in report.text()
    assert "-tp 2" in report.text() and report.text().endswith("FAILED: start.")
