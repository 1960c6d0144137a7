"""From a model's folder to a network on a device."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from cagserver.engines.embedded.cores import limit_kernel_caches
from cagserver.engines.embedded.network.fused import FusedNetwork, can_fuse
from cagserver.engines.embedded.network.stock import StockNetwork, check_config
from cagserver.engines.embedded.step import Network, WholeNetwork
from cagserver.errors import CagError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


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
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def read_model(folder: Path, dtype: str, device: str) -> tuple[Any, Tokenizer, set[int]]:
    """The model, its tokenizer and the tokens that end an answer."""
    place = choose_device(device)
    precision = choose_dtype(dtype, place)
    local = {"local_files_only": True, "trust_remote_code": False}
    try:
        config = AutoConfig.from_pretrained(folder, **local)
        check_config(config)
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, **local)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=precision, use_safetensors=True, output_loading_info=True, **local
        )
        model, report = loaded
        if missing := report["missing_keys"]:
            raise ValueError(f"its weights lack {min(missing)}")
        model.to(place)
    except torch.OutOfMemoryError as error:
        raise CagError(f"The model does not fit on {place}. Choose a smaller one.") from error
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise CagError(
            f"Cannot load the model in {folder}: {cause}. Download it again, or choose another."
        ) from error
    ends = model.generation_config.eos_token_id
    end_tokens = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    return model, tokenizer.backend_tokenizer, end_tokens


def build_network(model: Any, *, compiled: bool = False) -> Network | WholeNetwork:
    """The fastest network for a model, which is of no other use afterwards."""
    check_config(model.config)
    limit_kernel_caches()
    model.eval().requires_grad_(False)
    stock = StockNetwork(model)
    if not can_fuse(model):
        return stock
    if compiled and model.device.type == "cpu":
        # LLVM is loaded only where it is used.
        from cagserver.engines.embedded.compiled.network import compiled_network

        if network := compiled_network(model, stock.shape):
            return network
    return FusedNetwork(model, stock.shape)
