"""Which model to serve, where its files are, and what they say of it without being loaded."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cagserver.errors import CagError, first_line
from cagserver.state import State

GIB = 1 << 30
TEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]
_WEIGHTS = ["*.safetensors"]


def default_model(card_bytes: int | None, engine: str) -> str:
    """Full-attention models only, as the others cannot keep a prefix warm in every engine."""
    if card_bytes is None:
        return TEST_MODEL
    if card_bytes < 11 * GIB:
        return "Qwen/Qwen3-0.6B"
    if engine == "vllm" and card_bytes >= 70 * GIB:
        return "Qwen/Qwen3-30B-A3B-Instruct-2507-FP8"
    if engine == "vllm" and card_bytes < 20 * GIB:
        return "Qwen/Qwen3-4B-Instruct-2507-FP8"
    return "Qwen/Qwen3-4B-Instruct-2507"


def is_test_size(name: str) -> bool:
    return name.startswith("HuggingFaceTB/SmolLM2-") and "1.7B" not in name


def fetch(name: str, *, weights: bool) -> Path:
    """The model's folder. Once it has been downloaded, this needs no network."""
    if (local := Path(name).expanduser()).is_dir():
        if not (local / "config.json").is_file():
            raise CagError(f"{local} has no config.json. Give --model a transformers model folder.")
        return local.absolute()

    from huggingface_hub import errors, snapshot_download

    patterns = _SMALL_FILES + (_WEIGHTS if weights else [])

    def snapshot(offline: bool) -> Path:
        return Path(
            snapshot_download(
                name, allow_patterns=patterns, ignore_patterns=["*/*"], local_files_only=offline
            )
        )

    def is_whole(folder: Path) -> bool:
        wanted = ["config.json", "tokenizer*", *(_WEIGHTS if weights else [])]
        return all(any(folder.glob(pattern)) for pattern in wanted)

    try:
        try:
            folder = snapshot(offline=True)
            folder = folder if is_whole(folder) else snapshot(offline=False)
        except errors.LocalEntryNotFoundError:
            folder = snapshot(offline=False)
    except errors.GatedRepoError:
        raise CagError(
            f"The model {name} is gated. Accept its licence on huggingface.co and set HF_TOKEN."
        ) from None
    except (OSError, errors.HFValidationError, errors.EntryNotFoundError) as error:
        raise CagError(
            f"Cannot get the model {name} ({first_line(error)}). Check its name and the network, "
            "or give --model a local folder."
        ) from None
    if not is_whole(folder):
        raise CagError(f"{name} is not a transformers model in safetensors. Choose another.")
    return folder


def fingerprint(folder: Path, state: State, *, weights: bool) -> str:
    """A hash of the files' contents: other weights at the same path are another model."""
    known = state.recall("model-hashes") or {}
    hashes = {}
    patterns = _SMALL_FILES + (_WEIGHTS if weights else [])
    for path in sorted({path for pattern in patterns for path in folder.glob(pattern)}):
        real, stat = path.resolve(), path.stat()
        stamp = f"{path.name}:{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
        if real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):
            hashes[stamp] = real.name  # the hub's cache names large files by their SHA-256
        elif stamp in known:
            hashes[stamp] = known[stamp]
        else:
            with path.open("rb") as file:
                hashes[stamp] = hashlib.file_digest(file, "sha256").hexdigest()
    state.remember("model-hashes", hashes)
    return hashlib.sha256("".join(hashes.values()).encode()).hexdigest()


@dataclass(frozen=True)
class ModelShape:
    window: int
    kv_values_per_token: int
    parameters: int
    """Estimated from the shape."""
    quantised_bits: int | None

    @classmethod
    def read(cls, folder: Path) -> Self:
        from transformers import AutoConfig

        try:
            whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            config = whole.get_text_config()
            width, layers = config.hidden_size, config.num_hidden_layers
            heads, window = config.num_attention_heads, config.max_position_embeddings
        except (OSError, ValueError, AttributeError) as error:
            cause = first_line(error)
            raise CagError(f"Cannot read {folder}/config.json ({cause}). Check --model.") from None
        head = getattr(config, "head_dim", None) or width // heads
        kv_width = head * (getattr(config, "num_key_value_heads", None) or heads)
        experts = getattr(config, "num_experts", 0) or getattr(config, "num_local_experts", 0) or 1
        hidden = getattr(config, "moe_intermediate_size", 0) or getattr(
            config, "intermediate_size", 4 * width
        )
        layer = 2 * width * (heads * head + kv_width) + 3 * width * hidden * experts
        embeddings = config.vocab_size * width * (2 - getattr(whole, "tie_word_embeddings", False))
        quantised = getattr(whole, "quantization_config", None)
        bits = quantised.get("bits", 8) if quantised else None
        return cls(window, 2 * layers * kv_width, layers * layer + embeddings, bits)
