import json

import pytest
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from cagserver.errors import CagError
from cagserver.models.shape import UNSTATED_WINDOW, KvLayer, ModelShape


def shape_of(folder, kind, **options):
    AutoConfig.for_model(kind, **options).save_pretrained(folder)
    return ModelShape.read(folder)


def written(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return ModelShape.read(folder)


def test_every_causal_model_of_transformers_is_read(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(bytes(2))  # spares building each model
    unsized = set()
    # This one has no defaults to build a config from.
    for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - {"gemma4_assistant"}:
        CONFIG_MAPPING[kind]().save_pretrained(tmp_path)
        if ModelShape.read(tmp_path).kv_layers is None:
            unsized.add(kind)
    assert unsized <= {"blt", "rwkv", "xlstm"}


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("llama", 32 * 32 * 2 * 128),
        ("falcon", 32 * 1 * 2 * 64),  # one KV head
        ("deepseek_v3", 61 * (512 + 64)),  # one latent vector a layer
        ("qwen3_next", 12 * 2 * 2 * 256),  # attention in 12 layers of 48
        ("jamba", 4 * 8 * 2 * 128),  # in 4 of 32
        ("gemma3n", 20 * 2 * 2 * 256),  # 15 layers of 35 share the KV of others
        ("mamba2", 0),
    ],
)
def test_kv_is_counted_as_the_architecture_keeps_it(tmp_path, kind, values):
    (tmp_path / "model.safetensors").write_bytes(bytes(2))
    assert shape_of(tmp_path, kind).kv_values_per_token == values


def test_values_and_sliding_layers_may_have_sizes_of_their_own(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(bytes(2))
    shape = shape_of(tmp_path, "mimo_v2_flash", swa_num_key_value_heads=8)
    assert shape.kv_values_per_token == (9 * 4 + 39 * 8) * (192 + 128)


def test_each_layer_of_gemma_4_has_its_own_heads_and_window(tmp_path):
    text = {
        "model_type": "gemma4_text",
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "num_global_key_value_heads": 4,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "max_position_embeddings": 262144,
    }
    shape = written(tmp_path, {"model_type": "gemma4", "text_config": text})
    assert shape.kv_layers == (KvLayer(16, 512, 1024),) * 5 + (KvLayer(4, 1024),)
    assert shape.window == 262144


@pytest.mark.parametrize(
    ("kind", "billions"), [("mixtral", 46.7), ("deepseek_v3", 671), ("qwen3_next", 79.7)]
)
def test_every_expert_is_counted_once(tmp_path, kind, billions):
    assert shape_of(tmp_path, kind).weights.size(1) == pytest.approx(billions * 1e9, rel=0.005)


@pytest.mark.parametrize(
    ("quantisation", "gigabytes"),
    [
        (None, 13.5),
        ({"quant_method": "fp8"}, 7.0),
        ({"quant_method": "awq", "bits": 4}, 3.9),
        ({"quant_method": "mxfp4"}, 3.9),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 3.9),
        ({"quant_method": "modelopt", "quant_algo": None}, 13.5),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 3.9),
        ({"config_groups": {"a": {"weights": {"num_bits": 4}}}}, 3.9),
    ],
)
def test_weights_take_the_bits_of_their_format(tmp_path, quantisation, gigabytes):
    """The defaults are Llama 2 7B's."""
    shape = written(tmp_path, {"model_type": "llama", "quantization_config": quantisation})
    assert shape.weights.size(2) == pytest.approx(gigabytes * 1e9, rel=0.02)


def test_weights_stored_in_float32_take_half_as_much_in_16_bits(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(bytes(4000))
    assert written(tmp_path, {"model_type": "llama", "dtype": "float32"}).weights.size(2) == 2000


def test_a_model_with_its_own_code_is_read_without_running_it_or_asking(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "n")
    config = {
        "model_type": "homemade",
        "auto_map": {"AutoConfig": "own.Config"},
        "seq_length": 8192,
        "num_layers": 3,
        "num_attention_heads": 32,
        "multi_query_group_num": 2,
        "kv_channels": 128,
    }
    shape = written(tmp_path, config)
    assert (shape.window, shape.kv_layers, asked) == (8192, (KvLayer(2, 256),) * 3, [])


@pytest.mark.parametrize("config", [{}, {"model_type": "llama", "num_hidden_layers": "many"}])
def test_what_cannot_be_read_is_unknown_and_not_refused(tmp_path, config):
    assert written(tmp_path, config) == ModelShape(UNSTATED_WINDOW, None, None)


@pytest.mark.parametrize("text", ["{", "[]"])
def test_a_damaged_config_is_named(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(CagError, match=r"Cannot read .*config\.json"):
        ModelShape.read(tmp_path)
