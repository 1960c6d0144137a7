"""From a model's folder to a network on a device."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.heterogeneity import AmbiguousGlobalPerLayerAttributeError
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

from cagserver.engines.embedded.cores import limit_kernel_caches
from cagserver.engines.embedded.network.architecture import Architecture
from cagserver.engines.embedded.network.fused import FusedNetwork
from cagserver.engines.embedded.network.stock import StockNetwork, check_config, refuse
from cagserver.engines.embedded.step import Network, WholeNetwork
from cagserver.errors import CagError, first_line

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_LOCAL = {"local_files_only": True, "trust_remote_code": False}
_WEIGHT_SCALE = re.compile(
    r"weight[._]scale|scale_weight|scale_inv|pre_quant_scale|proj[._]scale|absmax"
    r"|\.(scales|qzeros|SCB)$"
)
_HARMLESS_SCALE = re.compile(r"\.(k|v|kv|q|prob|input|output|activation)_scale$")
"""Of KV or activations. Weights are right without these."""


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CagError(f"torch cannot use the device {name!r}. Use auto, cpu or cuda.") from error


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name in _DTYPES:
        return _DTYPES[name]
    if name != "auto":
        raise CagError(f"Unknown dtype {name!r}. Use auto, {', '.join(_DTYPES)}.")
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        # Emulated bfloat16 is many times slower than float32.
        native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def read_config(folder: Path) -> Any:
    """Refuses a model that the engine cannot serve, as far as the small files show it."""
    try:
        config = AutoConfig.from_pretrained(folder, **_LOCAL)
    except Exception as error:  # its validation raises types of its own
        raise CagError(
            f"The embedded engine cannot read {folder}/config.json ({_cause(error)}). "
            "Serve the model with --engine vllm, or choose another."
        ) from error
    try:
        check_config(config)
    except AmbiguousGlobalPerLayerAttributeError:
        refuse(config, "layers of different kinds")
    _check_quantisation(config, folder)
    return config


def _check_quantisation(config: Any, folder: Path) -> None:
    """transformers skips a method that it does not know, and loads the weights unscaled."""
    stated = getattr(config, "quantization_config", None) or {}
    method = stated.get("quant_method")
    if method in AUTO_QUANTIZER_MAPPING or stated.get("load_in_4bit") or stated.get("load_in_8bit"):
        try:
            quantiser: Any = AutoHfQuantizer.from_config(stated, pre_quantized=True)
            quantiser.validate_environment(device_map=None, weights_only=True)
        except Exception as error:  # each method's own library may be the one that raises
            refuse(config, f"{method} quantisation ({_cause(error)})")
        return
    if not stated and (path := folder / "hf_quant_config.json").is_file():
        method, stated = "modelopt", json.loads(path.read_bytes()).get("quantization") or {}
    if names := _tensor_names(folder):
        quantised = any(map(_WEIGHT_SCALE.search, names))
    else:
        # ModelOpt names no algorithm where it has quantised only the KV.
        quantised = bool(stated.get("quant_algo", stated))
    if quantised:
        refuse(config, f"{method} quantisation" if method else "quantised weights")


def _tensor_names(folder: Path) -> list[str]:
    """An index of shards lists them before they are downloaded."""
    try:
        if (single := folder / "model.safetensors").is_file():
            with safe_open(single, "pt") as file:
                return list(file.keys())
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        return list(index["weight_map"])
    except (OSError, ValueError, KeyError, SafetensorError):
        return []  # loading reports a damaged file


def _cause(error: Exception) -> str:
    return first_line(error).rstrip(".")


def read_model(folder: Path, dtype: str | None, device: str) -> tuple[Any, Tokenizer, set[int]]:
    """The model, its tokenizer and the tokens that end an answer. With no `dtype`, as stored."""
    place = choose_device(device)
    precision = choose_dtype(dtype, place) if dtype else "auto"
    config = read_config(folder)
    try:
        # Where mistral_common is installed, the default is a backend with no `tokenizers` inside.
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, mistral_format=False, **_LOCAL)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=precision, use_safetensors=True, output_loading_info=True, **_LOCAL
        )
        model, report = loaded
        if unused := _unused_scales(report["unexpected_keys"]):
            refuse(config, f"quantised weights whose scales are not applied ({min(unused)})")
        if missing := report["missing_keys"]:
            raise ValueError(f"its weights lack {min(missing)}")
        model.to(place)
    except torch.OutOfMemoryError as error:
        raise CagError(f"The model does not fit on {place}. Choose a smaller one.") from error
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        is_damaged = isinstance(error, OSError | SafetensorError)
        if getattr(config, "quantization_config", None) and not is_damaged:
            refuse(config, f"quantised weights that transformers cannot load ({_cause(error)})")
        raise CagError(
            f"Cannot load the model in {folder}: {_cause(error)}. "
            "Download it again, or choose another."
        ) from error
    ends = model.generation_config.eos_token_id
    end_tokens = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    return model, tokenizer.backend_tokenizer, end_tokens


def _unused_scales(unexpected: set[str]) -> list[str]:
    """Leaves out those of layers that are skipped whole, such as a draft head's."""
    return [
        name
        for name in unexpected
        if ("scale" in name or _WEIGHT_SCALE.search(name))
        and not _HARMLESS_SCALE.search(name)
        and f"{name.rpartition('.')[0]}.weight" not in unexpected
    ]


def takes_int8(folder: Path, dtype: str, device: str, *, if_faster: bool) -> bool:
    """Whether the weights can be run in 8 bits. That takes the compiled kernel."""
    place, architecture = choose_device(device), Architecture.of(read_config(folder))
    if place.type != "cpu" or not architecture:
        return False
    from cagserver.engines.embedded.compiled.network import kernel_sizes

    sizes = kernel_sizes(architecture, choose_dtype(dtype, place), int8=True)
    return sizes is not None and not (if_faster and sizes.processor.has_amx)


def build_network(
    model: Any, *, compiled: bool = False, int8_with: torch.dtype | None = None
) -> Network | WholeNetwork:
    """The fastest network for a model, which is of no other use afterwards.

    `int8_with` is the dtype of all but the weights, for a model that `takes_int8`.
    """
    check_config(model.config)
    limit_kernel_caches()
    model.eval().requires_grad_(False)
    architecture = Architecture.of(model.config)
    if architecture and compiled and model.device.type == "cpu":
        # LLVM is loaded only where it is used.
        from cagserver.engines.embedded.compiled.network import CompiledNetwork, kernel_sizes

        if sizes := kernel_sizes(architecture, int8_with or model.dtype, int8=bool(int8_with)):
            return CompiledNetwork(model, sizes)
    assert not int8_with
    stock = StockNetwork(model)
    return FusedNetwork(model, architecture, stock.shape) if architecture else stock
