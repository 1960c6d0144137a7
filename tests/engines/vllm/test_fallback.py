"""Shared attention never costs a start or a right answer. The `vllm` here is scripted."""

import json
import os
import signal
from importlib.metadata import distributions

import pytest

from cagserver.engines.protocol import Attention, Prefix
from cagserver.engines.vllm import comparison, plugin
from cagserver.errors import CagError
from engines.conversations import answer, until

OUR_FAILURE = "RuntimeError: no ptxas"


def behaving(box, **script):
    return box.options["environment"] | {"SCRIPTED_PLUGIN": json.dumps(script)}


def had_plugin(box):
    return [plugin.VARIABLE in launch["environment"] for launch in box.launches]


def had_offload(box):
    return ["--kv-transfer-config" in launch["arguments"] for launch in box.launches]


async def test_vllm_is_handed_the_plugin_and_nothing_else_of_ours(box, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "theirs")
    monkeypatch.setenv("PYTHONPATH", "/their/path")
    engine = await box.start()
    assert engine.attention == Attention("shared")
    environment = box.launches[0]["environment"]
    ours, theirs = environment["PYTHONPATH"].split(os.pathsep)
    [distribution] = distributions(path=[ours])
    [entry] = distribution.entry_points.select(group="vllm.general_plugins")
    assert (entry.load(), theirs) == (plugin.register, "/their/path")
    assert environment["VLLM_PLUGINS"].split(",") == ["theirs", entry.name]


async def test_stock_attention_can_be_asked_for(box, monkeypatch):
    monkeypatch.setenv(plugin.VARIABLE, "shared")
    engine = await box.start(attention="stock")
    assert (engine.attention.kind, engine.attention.is_fallback) == ("stock", False)
    assert had_plugin(box) == [False]


@pytest.mark.parametrize(
    ("script", "launches", "said"),
    [
        ({"failure": OUR_FAILURE}, [True, False], "no ptxas"),
        ({"failure": "torch.OutOfMemoryError: CUDA out of memory"}, [True, False], "out of memory"),
        ({"batches_agree": False}, [True, False], "answered a batch otherwise"),
        ({"reports": {"shared": "", "failed": "one card is off"}}, [True, False], "one card"),
        ({"reports": {"failed": "this is 0.99"}}, [True], "this is 0.99"),
        ({"reports": {}}, [True], "did not load our plugin"),
    ],
)
async def test_a_fault_leads_to_stock_attention_and_says_why(box, caplog, script, launches, said):
    engine = await box.start(environment=behaving(box, **script))
    assert (engine.attention.kind, engine.attention.is_fallback) == ("stock", True)
    assert said in engine.attention.detail
    assert said in caplog.text
    assert had_plugin(box) == launches
    assert (await answer(engine, Prefix("owner")))[0]

    with pytest.raises(CagError, match=said):
        await box.start(environment=behaving(box, **script), attention="shared")
    assert had_plugin(box) == [*launches, True]


@pytest.mark.parametrize(
    ("reports", "kind"),
    [
        ({"loaded": "no layer", "stock": "it has windows"}, "stock"),
        ({"loaded": "no layer", "stock": "it has windows", "shared": ""}, "shared"),
        ({"loaded": "it has windows"}, "stock"),
    ],
)
async def test_layers_that_we_do_not_cover_are_no_fault(box, reports, kind):
    attention = (await box.start(environment=behaving(box, reports=reports))).attention
    assert (attention.kind, attention.is_fallback) == (kind, False)
    assert "it has windows" in attention.detail
    assert "no layer" not in attention.detail
    assert had_plugin(box) == [True]


async def test_only_the_likely_cause_of_a_failed_start_is_given_up(box, tmp_path):
    environment = behaving(box, failure=OUR_FAILURE)
    await box.start(environment=environment, offload_folder=tmp_path / "one")
    assert (had_plugin(box), had_offload(box)) == ([True, False], [True, True])

    (box.folder / "no-offload").touch()
    engine = await box.start(offload_folder=tmp_path / "two")
    assert (had_plugin(box)[2:], had_offload(box)[2:]) == ([True, True], [True, False])
    assert engine.attention.kind == "shared"

    (box.folder / "no-offload").write_text("RuntimeError: it names no cause")
    engine = await box.start(offload_folder=tmp_path / "three")
    assert (had_plugin(box)[4:], had_offload(box)[4:]) == ([True, False, True], [True, True, False])
    assert engine.attention.kind == "shared"


async def test_a_known_cause_is_not_tried_again_without_the_plugin(box):
    (box.folder / "failure").write_text("GatedRepoError: no")
    with pytest.raises(CagError, match="gated"):
        await box.start()
    assert had_plugin(box) == [True]


@pytest.mark.parametrize(
    ("wanted", "cause", "after"),
    [
        ("auto", signal.SIGSEGV, "stock"),
        ("auto", signal.SIGKILL, "shared"),
        ("shared", signal.SIGSEGV, "shared"),
    ],
)
async def test_a_crash_leads_to_stock_attention(box, wanted, cause, after):
    engine = await box.start(attention=wanted)
    identity = engine.identity
    os.kill(box.launches[0]["pids"][0], cause)
    await until(lambda: engine.fault)
    await until(lambda: not engine.fault)
    assert (engine.attention.kind, engine.attention.is_fallback) == (after, after == "stock")
    assert had_plugin(box) == [True, after == "shared"]
    assert engine.identity == identity


async def test_a_vllm_that_hangs_and_has_to_be_killed_leads_to_stock_attention(box):
    engine = await box.start()
    os.kill(box.launches[0]["pids"][0], signal.SIGSTOP)
    engine.supervisor.client.stuck = True  # as after a quarter of an hour without a token
    await until(lambda: engine.attention.is_fallback, 90)
    assert had_plugin(box) == [True, False]


async def test_an_attached_vllm_is_reported_as_it_is(server, attach):
    assert "pip install --no-deps" in (await attach()).attention.detail
    with pytest.raises(CagError, match=f"runs stock.*{plugin.VARIABLE}=shared"):
        await attach(attention="shared")

    server.attention = {"shared": ""}
    assert (await attach()).attention == Attention("shared")
    with pytest.raises(CagError, match="runs shared"):
        await attach(attention="stock")

    server.batches_agree = False
    with pytest.raises(CagError, match=f"cannot be trusted.*without {plugin.VARIABLE}"):
        await attach()


@pytest.mark.parametrize(
    ("tokens", "logprobs", "agrees"),
    [
        ([1, 2, 3], [-0.2, -0.9, -0.1], True),
        ([1, 9, 9], [-0.1, -0.7, -9.0], True),  # a near tie, after which anything may follow
        ([1, 2, 3], [-0.1, -0.7, -2.0], False),
        ([9, 2, 3], [-0.3, -0.7, -0.1], False),
    ],
)
def test_rounding_is_told_from_a_fault(tokens, logprobs, agrees):
    alone = {"token_ids": [1, 2, 3], "logprobs": {"token_logprobs": [-0.1, -0.7, -0.1]}}
    batched = {"token_ids": tokens, "logprobs": {"token_logprobs": logprobs}}
    assert comparison.agree(alone, batched) == agrees
