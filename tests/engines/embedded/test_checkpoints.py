"""A checkpoint on disk is either served rightly or refused with its cause."""

import json
import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import vllm_support
from cagserver.engines.embedded.network.loading import read_config, read_model
from cagserver.errors import CagError
from engines.embedded.toy_models import plain_logits, random_tokens, toy_model
from support.model import tiny_folder

MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}


def save(folder, model, quantisation=None, *, scale=None, extra=()):
    """With `scale`, projections are stored in fp8, each beside a scale of that name."""
    model.save_pretrained(folder)
    for path in tiny_folder().glob("tokenizer*"):
        shutil.copy(path, folder)
    tensors = load_file(folder / "model.safetensors") | {name: torch.ones(1) for name in extra}
    for name in [name for name in tensors if scale and name.endswith("proj.weight")]:
        factor = tensors[name].abs().max() / 448
        tensors[name.removesuffix("weight") + scale] = factor
        tensors[name] = (tensors[name] / factor).to(torch.float8_e4m3fn)
    save_file(tensors, folder / "model.safetensors")
    if quantisation:
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = quantisation
        (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("kind", "quantisation", "scale"),
    [
        ("llama", MODELOPT, "weight_scale"),
        ("llama", None, "weight_scale"),
        ("llama", None, "a_scale_of_a_new_format"),
        ("llama", {"quant_method": "fp8", "activation_scheme": "static"}, "weight_scale"),
        ("qwen3_moe", None, "weight_scale_inv"),
    ],
)
def test_weights_are_never_served_without_their_scales(tmp_path, kind, quantisation, scale):
    experts = {"num_experts": 2, "num_experts_per_tok": 1} if kind == "qwen3_moe" else {}
    save(tmp_path, toy_model(kind, **experts), quantisation, scale=scale)
    with pytest.raises(CagError, match=r"quantis.*--engine vllm"):
        read_model(tmp_path, "float32", "cpu")


@pytest.mark.parametrize(
    ("quantisation", "library"),
    [
        (MODELOPT, None),
        ({"quant_method": "some_new_method"}, None),
        ({"quant_method": "awq", "bits": 4}, "gptqmodel"),
        ({"quant_method": "gptq", "bits": 4}, "optimum"),
        ({"quant_method": "fp8"}, "accelerate"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
    ],
)
def test_the_config_alone_is_enough_to_refuse_a_method(tmp_path, quantisation, library):
    if library and find_spec(library):
        pytest.skip(f"with {library}, transformers may load it")
    config = {"model_type": "llama", "quantization_config": quantisation}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CagError, match=rf"{quantisation['quant_method']} quantis.*--engine vllm"):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
        ("model.safetensors.index.json", {"weight_map": {"mlp.up_proj.weight_scale": "shard"}}),
    ],
)
def test_quantisation_that_the_config_omits_is_found_in_other_small_files(tmp_path, file, content):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(CagError, match=r"quantis.*--engine vllm"):
        read_config(tmp_path)


@pytest.mark.parametrize("quantisation", [MODELOPT | {"quant_algo": None}, MODELOPT])
def test_plain_weights_are_served_whatever_scales_their_kv_has(tmp_path, quantisation):
    model, tokens = toy_model(), random_tokens(12, 0)
    save(tmp_path, model, quantisation, extra=["model.layers.0.self_attn.k_proj.k_scale"])
    loaded, _, _ = read_model(tmp_path, "float32", "cpu")
    torch.testing.assert_close(plain_logits(loaded, tokens), plain_logits(model, tokens))


def test_a_models_own_code_is_refused_without_a_question(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "n")
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CagError, match="custom code"):
        read_config(tmp_path)
    assert asked == []


LOAD_WITH_TEKKEN = """
import pathlib, shutil, sys, mistral_common
from cagserver.engines.embedded.network.loading import read_model
folder = pathlib.Path(sys.argv[1])
tekken = max(pathlib.Path(mistral_common.__file__).parent.glob("data/tekken*.json"))
shutil.copy(tekken, folder / "tekken.json")
print(read_model(folder, "float32", "cpu")[1].encode("Hello there").ids)
"""


def test_a_mistral_model_loads_where_vllm_has_installed_mistral_common(tmp_path, pytestconfig):
    python = Path(vllm_support.executable()).with_name("python")
    save(tmp_path, toy_model("mistral", sliding_window=None))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    env = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath / "server")}
    command = [python, "-c", LOAD_WITH_TEKKEN, tmp_path]
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    expected = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert json.loads(run.stdout) == expected.encode("Hello there").ids
