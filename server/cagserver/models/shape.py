"""What a model's small files say of its window, its KV and its weights.

This feeds estimates, and only an engine knows what it can serve. So what cannot be read is None,
never a refusal.
"""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from cagserver.errors import CagError, first_line
from cagserver.models.files import stored_bytes

log = logging.getLogger(__name__)

UNSTATED_WINDOW = 1 << 24
"""Stands in where a model states no window. No corpus is refused for exceeding it."""
_WINDOW_NAMES = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length"),
    *("max_target_positions", "max_sequence_length", "max_seq_length", "seq_len"),
)
_KINDS_WITHOUT_KV = {"linear_attention", "mamba", "recurrent", "conv", "mlp", "moe"}
_SCALE_BITS = 0.25
"""What the scales of a 4-bit format add to each weight, as they come one to a small group."""


@dataclass(frozen=True)
class KvLayer:
    heads: int
    head_values: int
    """One head's key and value together."""
    window: int | None = None
    """It keeps only this many of the latest tokens."""


@dataclass(frozen=True)
class Weights:
    plain_values: int
    """Held in whichever dtype the engine computes in."""
    quantised_bytes: int = 0

    def size(self, value_bytes: int) -> int:
        return self.plain_values * value_bytes + self.quantised_bytes


@dataclass(frozen=True)
class ModelShape:
    window: int
    kv_layers: tuple[KvLayer, ...] | None
    """Only the layers that keep KV of their own."""
    weights: Weights | None
    rope_stretch: float = 1
    """vLLM multiplies the window by this."""
    fp8_kv: bool = False
    """The checkpoint asks for fp8 KV, which vLLM then uses unless told otherwise."""

    @property
    def kv_values_per_token(self) -> int:
        return sum(layer.heads * layer.head_values for layer in self.kv_layers or ())

    @classmethod
    def read(cls, folder: Path) -> Self:
        stated = _read_json(folder / "config.json")
        config = _text_config(folder, stated)
        quantisation = _quantisation(folder, stated)
        window, layers, weights = 0, None, None
        try:
            window = _number(config, *_WINDOW_NAMES)
            layers = tuple(_kv_layers(config))
            weights = _stored_weights(folder, stated, quantisation)
            # Building a model without attention may fetch a kernel, and no estimate needs its size.
            if weights is None and layers:
                weights = _counted_weights(config, quantisation)
        except Exception as error:  # each of hundreds of architectures fails in its own way
            log.debug("Cannot size the model in %s: %r", folder, error)
        return cls(
            window or UNSTATED_WINDOW,
            layers,
            weights,
            _rope_stretch(stated.get("text_config") or stated),
            bool(quantisation.get("kv_cache_scheme") or quantisation.get("kv_cache_quant_algo")),
        )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
        if not isinstance(found, dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError) as error:
        raise CagError(f"Cannot read {path} ({first_line(error)}). Check --model.") from None
    return found


def _text_config(folder: Path, stated: dict[str, Any]) -> Any:
    """transformers fills in defaults and unifies names, but vLLM knows models that it does not."""
    from transformers import AutoConfig

    try:
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return whole.get_text_config(decoder=True)
    except Exception as error:  # its validation raises types of its own
        log.debug("transformers cannot read %s/config.json: %r", folder, error)
    parts = (stated.get(name) for name in ("text_config", "llm_config", "language_config"))
    return SimpleNamespace(**next((part for part in parts if isinstance(part, dict)), stated))


def _number(config: Any, *names: str) -> int:
    """The first of these settings that is a positive number, or 0."""
    values = (getattr(config, name, None) for name in names)
    return next((int(each) for each in values if isinstance(each, int | float) and each > 0), 0)


def _rope_stretch(stated: Any) -> float:
    """Other kinds of scaling, and Gemma 3's, are already counted in the stated window."""
    match stated:
        case {"model_type": str(name)} if name.startswith("gemma3"):
            return 1
        case {"rope_parameters": dict(rope)} | {"rope_scaling": dict(rope)}:
            stretches = rope.get("rope_type", rope.get("type")) in ("linear", "dynamic")
            factor = rope.get("factor")
            return factor if stretches and isinstance(factor, int | float) else 1
    return 1


def _kv_layers(config: Any) -> Iterator[KvLayer]:
    count = _number(config, "num_hidden_layers", "num_layers", "n_layer", "n_layers")
    kinds = getattr(config, "layers_block_type", None) or getattr(config, "layer_types", None)
    if not kinds and not count:
        raise ValueError("it states no layers")
    # Where layers have no kinds, a sliding window is for all of them.
    kinds = list(kinds or ["sliding_attention"] * count)
    # The last layers of some models read the KV of earlier ones.
    for index, kind in enumerate(kinds[: len(kinds) - _number(config, "num_kv_shared_layers")]):
        if kind not in _KINDS_WITHOUT_KV:
            varies = getattr(config, "is_heterogeneous", False)
            yield _kv_layer(config.per_layer_config[index] if varies else config, kind)


def _kv_layer(config: Any, kind: str) -> KvLayer:
    window = 0
    if kind == "chunked_attention":
        window = _number(config, "attention_chunk_size")
    elif "sliding" in kind and getattr(config, "use_sliding_window", True):
        window = _number(config, "sliding_window", "sliding_window_size")
    if latent := _number(config, "kv_lora_rank"):
        # Multi-head latent attention keeps one vector for all heads. A sparse index adds fp8 keys.
        index = _number(config, "index_head_dim") // 2
        return KvLayer(1, latent + _number(config, "qk_rope_head_dim") + index, window or None)
    heads = _number(config, "num_attention_heads", "n_head", "n_heads")
    key = _number(config, "head_dim", "attention_head_dim", "kv_channels")
    key = key or _number(config, "hidden_size", "n_embd", "d_model") // heads
    kv_heads = _number(config, "num_key_value_heads", "multi_query_group_num") or heads
    if "sliding" in kind:
        key = _number(config, "swa_head_dim") or key
        kv_heads = _number(config, "swa_num_key_value_heads") or kv_heads
    if not key or not kv_heads:
        raise ValueError("it states no size of attention")
    return KvLayer(kv_heads, key + (_number(config, "v_head_dim") or key), window or None)


def _quantisation(folder: Path, stated: dict[str, Any]) -> dict[str, Any]:
    for part in (stated, stated.get("text_config")):
        if isinstance(part, dict) and isinstance(found := part.get("quantization_config"), dict):
            return found
    # Older ModelOpt checkpoints say so in a file of their own.
    if (path := folder / "hf_quant_config.json").is_file():
        found = _read_json(path).get("quantization")
        return found if isinstance(found, dict) else {}
    return {}


def _weight_bits(quantisation: dict[str, Any]) -> int | None:
    """None if the weights are not quantised."""
    groups = (quantisation.get("config_groups") or {}).values()
    bits = [group["weights"]["num_bits"] for group in groups if group.get("weights")]
    if stated := quantisation.get("bits") or quantisation.get("w_bit") or max(bits, default=0):
        return int(stated)
    name = quantisation.get("quant_algo", quantisation.get("quant_method"))
    if quantisation.get("load_in_4bit") or re.search("fp4|int4|w4", str(name), re.IGNORECASE):
        return 4
    return 8 if name else None


def _stored_weights(
    folder: Path, stated: dict[str, Any], quantisation: dict[str, Any]
) -> Weights | None:
    """The size on disk is right for every architecture and format, so it comes first."""
    if (size := stored_bytes(folder)) is None:
        return None
    if _weight_bits(quantisation):
        return Weights(0, size)
    dtype = stated.get("dtype") or stated.get("torch_dtype")
    return Weights(size // (4 if dtype == "float32" else 2))


def _counted_weights(config: Any, quantisation: dict[str, Any]) -> Weights:
    """Builds the model on the meta device, where tensors have a shape and take no memory."""
    import torch
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModel, AutoModelForCausalLM

    # The text half of a model that reads images may have no class with an output layer.
    builder: Any = (
        AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModel
    )
    with torch.device("meta"):
        model = builder.from_config(config, trust_remote_code=False, attn_implementation="eager")
    bits = _weight_bits(quantisation)
    plain = quantised = 0
    for name, tensor in model.named_parameters():
        if bits and tensor.ndim > 1 and not re.search("embed|wte|lm_head", name):
            quantised += int(tensor.numel() * (bits + (_SCALE_BITS if bits < 8 else 0)) / 8)
        else:
            plain += tensor.numel()
    return Weights(plain, quantised)
