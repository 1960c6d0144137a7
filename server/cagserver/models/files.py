"""Which model to serve, and where its files are."""

import hashlib
import json
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from cagserver.errors import CagError, first_line
from cagserver.state import State

GIB = 1 << 30
TEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]
_WEIGHTS = ["*.safetensors"]
_MISTRAL_WEIGHTS = "consolidated*.safetensors"
"""Mistral's repositories hold the weights a second time, in this format of its own."""


def default_model(card_bytes: int | None, engine: str, *, float32: bool = False) -> str:
    """Full-attention models only, as the others cannot keep a prefix warm in every engine."""
    if card_bytes is None:
        return TEST_MODEL
    if card_bytes < (14 if float32 else 11) * GIB:
        return "Qwen/Qwen3-0.6B"
    if float32 and card_bytes < 22 * GIB:
        return "Qwen/Qwen3-1.7B"  # the 4B model's weights alone would take 15 GiB
    if engine == "vllm" and card_bytes >= 70 * GIB:
        return "Qwen/Qwen3-30B-A3B-Instruct-2507-FP8"
    if engine == "vllm" and card_bytes < 20 * GIB:
        return "Qwen/Qwen3-4B-Instruct-2507-FP8"
    return "Qwen/Qwen3-4B-Instruct-2507"


def public_name(name: str) -> str:
    """What clients are told. Of a folder's path they get only the last part."""
    return (Path(name).name or name) if name.startswith(("/", "~")) else name


def is_test_size(name: str) -> bool:
    return name.startswith("HuggingFaceTB/SmolLM2-") and "1.7B" not in name


def fetch(name: str, *, weights: bool, mistral_format: bool = False) -> Path:
    """The model's folder. Once it has been downloaded, this needs no network.

    Weights in Mistral's format come only if asked for, or if there are no others. Without them,
    vLLM reads the config, the tokenizer and the weights in transformers' format, as we do.
    """
    if (local := Path(name).expanduser()).is_dir():
        if not (local / "config.json").is_file():
            raise CagError(f"{local} has no config.json. Give --model a transformers model folder.")
        return local.absolute()

    from huggingface_hub import errors, snapshot_download

    patterns = _SMALL_FILES + (_WEIGHTS if weights else [])

    def is_whole(folder: Path) -> bool:
        has_tokenizer = any(folder.glob("tokenizer*")) or (folder / "tekken.json").is_file()
        wanted = ["config.json", *(_WEIGHTS if weights else [])]
        return has_tokenizer and all(any(folder.glob(pattern)) for pattern in wanted)

    def snapshot(*ignored: str) -> Path:
        download = partial(
            snapshot_download, name, allow_patterns=patterns, ignore_patterns=["*/*", *ignored]
        )
        with suppress(errors.LocalEntryNotFoundError):
            folder = Path(download(local_files_only=True))
            if is_whole(folder):
                return folder
        return Path(download(local_files_only=False))

    try:
        folder = snapshot() if mistral_format else snapshot(_MISTRAL_WEIGHTS)
        if weights and not mistral_format and not _weight_files(folder):
            folder = snapshot()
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


def stored_bytes(folder: Path) -> int | None:
    """The size of the weights. An index of shards states it before they are downloaded."""
    present = _weight_files(folder)
    size = sum(path.stat().st_size for path in present)
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        if len(present) < len(set(index["weight_map"].values())):
            size = int(index.get("metadata", {}).get("total_size", 0))
    return size or None


def _weight_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*.safetensors") if not path.match(_MISTRAL_WEIGHTS)]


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
