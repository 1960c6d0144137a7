import pytest

from cagserver.app.check import check
from cagserver.app.choice import Choice
from cagserver.app.kv_dtype import KvDtype
from cagserver.app.sizing import estimate_kv
from cagserver.app.startup import start_runtime
from cagserver.engines.vllm.card import Card
from cagserver.errors import CagError
from cagserver.models.files import GIB
from cagserver.models.shape import KvLayer, ModelShape, Weights
from cagserver.state import State
from cagserver.tasks.progress import Progress
from support.configs import QWEN3_4B_CONFIG
from support.model import tiny_folder

KIB = 1024
QWEN3_4B = ModelShape(262144, (KvLayer(8, 256),) * 36, Weights(4_022_468_096))
SLIDING = ModelShape(
    131072, (KvLayer(8, 256),) * 4 + (KvLayer(8, 256, 1024),) * 20, QWEN3_4B.weights
)
EMPTY_CARD = Card(24 * GIB, 24 * GIB)


@pytest.fixture
def estimate(settings_with, tmp_path):
    def run(flags="", *, shape=QWEN3_4B, engine="vllm", card=EMPTY_CARD, fp8=False, **options):
        choice = Choice(engine, card, "model", tmp_path, shape, template=None)
        return estimate_kv(choice, settings_with(vllm_args=flags.split(), **options), fp8=fp8)

    return run


@pytest.mark.parametrize(
    ("flags", "options", "gib", "token_kib"),
    [
        ("", {}, 21.6 - 1.5 - 7.49, 144),
        ("", {"fp8": True}, 21.6 - 1.5 - 7.49, 72),
        ("", {"vllm_memory_share": 0.5}, 12 - 1.5 - 7.49, 144),
        ("--gpu-memory-utilization=0.75", {"vllm_memory_share": 0.5}, 18 - 1.5 - 7.49, 144),
        ("", {"card": Card(24 * GIB, 13 * GIB)}, 12 - 1.5 - 7.49, 144),
        ("", {"card": Card(8 * GIB, 8 * GIB)}, 0, 144),
        ("-tp 2", {}, 2 * (21.6 - 1.5) - 7.49, 144),
        ("-tp 16", {}, 16 * (21.6 - 1.5) - 7.49, 288),  # two copies of each of 8 heads
        ("-tp 16 -dcp 2", {}, 16 * (21.6 - 1.5) - 7.49, 144),
        ("-pp 5", {}, 5 * (21.6 - 1.5) - 7.49, 160),  # the fullest stage has 8 layers of 36
        ("-dp 4", {}, 21.6 - 1.5 - 7.49, 144),
        ("-tp 2", {"kv_bytes": GIB}, 2, 144),
        ("--kv-cache-memory-bytes 3G", {"kv_bytes": GIB}, 3, 144),
        ("-tp 2", {"engine": "embedded", "fp8": True}, 21.6 - 2 - 7.49, 144),
    ],
)
def test_the_estimate_follows_the_engines_budget(estimate, flags, options, gib, token_kib):
    kv = estimate(flags, **options)
    assert kv.budget_bytes / GIB == pytest.approx(gib, abs=0.01)
    assert kv.token_bytes == pytest.approx(token_kib * KIB, abs=1)
    assert kv.tokens == pytest.approx(gib * GIB / (token_kib * KIB), rel=0.005)


def test_a_sliding_layer_keeps_only_its_window_and_the_tokens_in_flight(estimate):
    sliding = 20 * 4 * KIB * (1024 + 2 * 2048)
    one_sequence = 4 * 4 * KIB * 131072 + sliding
    assert estimate(shape=SLIDING, kv_bytes=2 * one_sequence).tokens == 2 * 131072
    short = estimate(shape=SLIDING, kv_bytes=4 * 4 * KIB * 10_000 + sliding)
    assert short.tokens == pytest.approx(10_000, abs=1)
    whole = estimate("--disable-hybrid-kv-cache-manager", shape=SLIDING)
    assert whole.token_bytes == 24 * 4 * KIB


@pytest.mark.parametrize(
    ("flags", "extra", "token_kib"),
    [
        ("", {}, 144),
        ("--kv-cache-dtype fp8_e5m2", {}, 72),
        ("--dtype float32", {}, 288),
        ("", {"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, 72),
    ],
)
def test_check_counts_kv_in_vllms_dtype(settings_with, model_with, flags, extra, token_kib):
    settings = settings_with(model=model_with(QWEN3_4B_CONFIG | extra), vllm_args=flags.split())
    result = check(settings, 24 * GIB)
    (tenant,) = result.tenants
    assert tenant.kv_bytes == tenant.tokens * token_kib * KIB
    assert [note[:10] for note in result.notes] == ["KV is kept"] * (token_kib == 72)
    if token_kib == 144:
        assert result.kv_tokens * 3 / 4 == pytest.approx(69_000, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "extra", "window"),
    [
        ("--max-model-len 32K", {}, 32768),
        ("--max-model-len -1", {}, 262144),
        ("", {"rope_scaling": {"type": "linear", "factor": 2.0}}, 2 * 262144),
    ],
)
def test_the_window_is_the_one_vllm_will_allow(settings_with, model_with, flags, extra, window):
    settings = settings_with(model=model_with(QWEN3_4B_CONFIG | extra), vllm_args=flags.split())
    assert check(settings, 24 * GIB).window == window


def test_a_model_that_only_vllm_knows_is_not_refused(settings_with, model_with):
    settings = settings_with(model=model_with({"model_type": "brand_new"}), mode="full")
    result = check(settings, 24 * GIB)
    assert (result.tenants[0].mode, result.tenants[0].problems) == ("full", [])
    assert any("KV cannot be sized" in note for note in result.notes)


@pytest.mark.parametrize(
    ("capability", "dtype", "model"),
    [((7, 5), "auto", "1.7B"), ((7, 5), "float16", "4B"), ((8, 6), "auto", "4B")],
)
def test_a_card_without_bfloat16_gets_a_model_that_fits_in_float32(
    settings_with, monkeypatch, capability, dtype, model
):
    card, folder = Card(15 * GIB, 15 * GIB, compute_capability=capability), tiny_folder()
    monkeypatch.setattr("cagserver.app.choice.first_card", lambda environment: card)
    monkeypatch.setattr("cagserver.models.files.fetch", lambda name, weights: folder)
    choice = Choice.make(settings_with(engine="embedded", dtype=dtype, device="auto"))
    assert choice.model.startswith(f"Qwen/Qwen3-{model}")


async def test_the_embedded_engine_refuses_before_the_weights_are_fetched(
    settings_with, model_with, monkeypatch, tmp_path
):
    quantised = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}
    settings = settings_with(model=model_with(QWEN3_4B_CONFIG | quantised), engine="embedded")
    assert "--engine vllm" in check(settings, None).notes[0]
    choice = Choice.make(settings)
    monkeypatch.setattr("cagserver.models.files.fetch", lambda *_, **__: pytest.fail("fetched"))
    with pytest.raises(CagError, match=r"modelopt quantisation.*--engine vllm"):
        await start_runtime(choice, KvDtype(), settings, State(tmp_path), Progress())
