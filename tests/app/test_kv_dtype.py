from dataclasses import replace

import pytest

from cagserver.app import operations
from cagserver.app.check import check
from cagserver.app.choice import Choice
from cagserver.app.kv_dtype import choose_kv_dtype
from cagserver.app.service import Service
from cagserver.app.status import describe
from cagserver.engines.vllm.card import Card
from cagserver.errors import CagError
from cagserver.models.files import GIB
from cagserver.models.shape import KvLayer, ModelShape, Weights
from support.model import TINY_MODEL
from support.scripted import ScriptedEngine

QWEN3_4B = ModelShape(262144, (KvLayer(8, 256),) * 36, Weights(4_022_468_096))
AMPERE = Card(24 * GIB, 24 * GIB, compute_capability=(8, 6))
TURING = replace(AMPERE, compute_capability=(7, 5))
FP8 = ("--kv-cache-dtype", "fp8")


@pytest.fixture
def choose(settings_with, tmp_path):
    """On this card, about 69,000 tokens stay resident in 16 bits."""

    def run(*tokens, wish="auto", shape=QWEN3_4B, engine="vllm", card=AMPERE, width=2, **options):
        choice = Choice(engine, card, "model", tmp_path, shape, None, width)
        wishes = {f"t{n}": (wish, count) for n, count in enumerate(tokens or [100_000])}
        return choose_kv_dtype(choice, settings_with(**options), lambda: wishes)

    return run


@pytest.mark.parametrize(
    ("tokens", "is_fp8"),
    [
        ([60_000], False),
        ([75_000], True),
        ([130_000], True),
        ([145_000], False),
        ([40_000, 40_000], True),
        ([40_000, 145_000], False),
    ],
)
def test_auto_takes_fp8_only_to_keep_a_corpus_resident(choose, tokens, is_fp8):
    chosen = choose(*tokens)
    assert (chosen.arguments, chosen.is_automatic) == (FP8 * is_fp8, is_fp8)


@pytest.mark.parametrize(
    "change",
    [
        {"kv_dtype": "model"},
        {"wish": "retrieval"},
        {"card": TURING},
        {"card": None, "kv_bytes": 12 * GIB},
        {"width": 4, "kv_bytes": 12 * GIB},
        {"engine": "embedded"},
        {"vllm_url": "http://127.0.0.1:1"},
        {"shape": replace(QWEN3_4B, window=32768)},
        {"shape": replace(QWEN3_4B, kv_layers=None)},
        {"vllm_args": ["--kv-cache-dtype", "auto"]},
        {"vllm_args": ["--kv_cache_dtype=bfloat16"], "kv_dtype": "fp8"},
    ],
)
def test_where_fp8_is_left_off(choose, change):
    chosen = choose(**change)
    assert (chosen.is_fp8, chosen.arguments) == (False, ())
    assert chosen.advice({"t0": (change.get("wish", "auto"), 100_000)}, 92_000) == {}


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({"engine": "embedded"}, "--engine vllm"),
        ({"engine": "embedded", "vllm_args": FP8}, "--engine vllm"),
        ({"vllm_url": "http://127.0.0.1:1"}, "attached vLLM with --kv-cache-dtype fp8"),
        ({"card": TURING}, "before Ampere"),
    ],
)
def test_fp8_by_demand_is_refused_where_it_cannot_apply(choose, change, fix):
    with pytest.raises(CagError, match=fix):
        choose(kv_dtype="fp8", **change)


def test_a_restart_is_advised_only_if_it_would_choose_otherwise(choose):
    chosen = choose(1000)
    assert chosen.advice({"a": ("auto", 60_000)}, 92_000) == {}
    assert "A restart would" in chosen.advice({"a": ("auto", 80_000)}, 92_000)["a"]
    assert 'kv_dtype = "fp8"' in chosen.advice({"a": ("auto", 60_000)}, 70_000)["a"]
    assert chosen.advice({"a": ("auto", 150_000)}, 92_000) == {}


TOKEN_BYTES = 30 * 2 * 3 * 64 * 2  # layers, K and V, KV heads, head size, 16 bits


class Box:
    """The real start, on a card whose vLLM holds 3,000 tokens in 16 bits."""

    def __init__(self, settings_with, kb):
        self.settings_with, self.kb = settings_with, kb
        self.launches, self.refuses_fp8, self.service = [], False, None

    def write(self, tokens):
        (self.kb / "leave.md").write_text("word " * tokens)

    async def launch(self, folder, options):
        self.launches.append(options.extra_args)
        is_fp8 = "fp8" in options.extra_args
        if is_fp8 and self.refuses_fp8:
            raise CagError("No backend.")
        return ScriptedEngine(capacity=6000 if is_fp8 else 3000)

    async def start(self, **options):
        quiet = {"watch": False, "semantic": "off", "embedder": "off", "warm_top": 0}
        ours = {"model": TINY_MODEL, "engine": "vllm", "kv_bytes": 3000 * TOKEN_BYTES}
        self.service = Service(lambda: self.settings_with(**quiet, **ours, **options))
        await self.service.start()
        return describe(self.service)


@pytest.fixture
async def box(settings_with, tmp_path, monkeypatch):
    made = Box(settings_with, tmp_path / "kb")
    monkeypatch.setattr("cagserver.app.choice.first_card", lambda environment: AMPERE)
    monkeypatch.setattr("cagserver.app.startup.VllmEngine.start", made.launch)
    monkeypatch.setattr("gc.freeze", lambda: None)
    yield made
    await made.service.close()


async def test_a_start_and_check_choose_alike_and_say_so(box, caplog):
    caplog.set_level("INFO", "cagserver")
    box.write(3000)
    status = await box.start(vllm_args=["--enforce-eager"])
    assert box.launches == [(*FP8, "--enforce-eager")]
    assert (status.engine.kv_dtype, status.tenants[0].mode, status.warnings) == ("fp8", "full", [])
    checked = check(box.service.settings, None)
    assert (checked.kv_tokens, checked.tenants[0].mode) == (6000, "full")
    (note,) = checked.notes
    assert note in caplog.text and status.engine.kv_dtype_reason in note


async def test_an_fp8_that_nobody_asked_for_never_costs_the_start(box):
    box.write(3000)
    box.refuses_fp8 = True
    status = await box.start()
    assert box.launches == [FP8, ()]
    assert (status.engine.kv_dtype, status.tenants[0].mode) == ("model", "retrieval")
    (warning,) = status.warnings
    assert "did not start with fp8" in warning and "No backend." in warning


async def test_an_fp8_that_was_demanded_fails_aloud(box):
    box.refuses_fp8 = True
    with pytest.raises(CagError, match="No backend"):
        await box.start(kv_dtype="fp8")
    assert box.launches == [FP8]


async def test_status_notices_a_corpus_that_outgrows_16_bits(box):
    assert (await box.start()).warnings == []
    box.write(3000)
    await operations.reload(box.service, None)
    (warning,) = describe(box.service).warnings
    assert "A restart would keep it resident" in warning
