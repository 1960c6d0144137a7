"""The model and the engine that runs it: chosen, fetched and started once."""

import asyncio
import logging
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from cagserver.corpus.residency import Residency
from cagserver.engines.embedded.budget import main_memory_bytes
from cagserver.engines.protocol import Engine
from cagserver.engines.vllm.engine import VllmEngine
from cagserver.engines.vllm.launch import Card, VllmOptions, find_vllm, first_card, flag_value
from cagserver.errors import CagError
from cagserver.models import files
from cagserver.models.embedding import DEFAULT_EMBEDDER, Embedder
from cagserver.models.shape import ModelShape
from cagserver.progress import Progress
from cagserver.prompt import ChatTemplate
from cagserver.settings import Settings
from cagserver.state import State

log = logging.getLogger(__name__)

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


@dataclass(frozen=True)
class Choice:
    """All that can be known without weights, which is all that `cag check` needs."""

    engine: Literal["embedded", "vllm"]
    card: Card | None
    model: str
    folder: Path
    shape: ModelShape
    template: ChatTemplate
    value_bytes: int = 2
    """Of the dtype that the engine will compute in."""
    main_memory_bytes: int = field(default_factory=main_memory_bytes)

    @property
    def card_bytes(self) -> int | None:
        return self.card.total_bytes if self.card else None

    @classmethod
    def make(cls, settings: Settings, card_bytes: int | None = None) -> Self:
        """`card_bytes` supposes an empty, recent card in place of this machine's."""
        if settings.vllm_url and settings.engine == "embedded":
            raise CagError("--vllm-url and --engine embedded contradict each other. Drop one.")
        is_supposed = card_bytes is not None
        card = Card(card_bytes, card_bytes) if card_bytes else None
        if card is None and settings.device != "cpu":
            card = first_card(os.environ)
        can_start_vllm = is_supposed or (card and (settings.vllm_command or find_vllm()))
        wants_vllm = settings.engine == "vllm" or (settings.engine == "auto" and can_start_vllm)
        engine: Literal["embedded", "vllm"] = (
            "vllm" if wants_vllm or settings.vllm_url else "embedded"
        )
        float32 = _computes_in_float32(engine, card, settings)
        memory = card.total_bytes if card else None
        name = settings.model or files.default_model(memory, engine, float32=float32)
        if files.is_test_size(name):
            log.info(
                "%s is a test-size model, and its answers are often wrong. For real use, "
                "run on a GPU or name a larger one with --model.",
                name,
            )
        folder = files.fetch(name, weights=False)
        shape = ModelShape.read(folder)
        if engine == "vllm":
            stated = flag_number(settings.vllm_args, "--max-model-len")
            shape = replace(shape, window=int(stated or shape.window * shape.rope_stretch))
        template = ChatTemplate.load(folder)
        return cls(engine, card, name, folder, shape, template, 4 if float32 else 2)

    def require_servable(self) -> None:
        """Refuses what can be refused without the weights. vLLM judges for itself."""
        if self.engine == "embedded":
            from cagserver.engines.embedded.network.loading import read_config

            read_config(self.folder)


def flag_number(flags: Sequence[str], name: str) -> float:
    """A number as vLLM reads it, such as 32k or 8G. 0 for "auto", -1 and what vLLM will refuse."""
    found = re.fullmatch(r"(\d*\.?\d+)([kmgKMG]?)", flag_value(flags, name) or "")
    return float(found[1]) * _UNITS[found[2]] if found else 0


def _computes_in_float32(engine: str, card: Card | None, settings: Settings) -> bool:
    if engine == "vllm":
        return (flag_value(settings.vllm_args, "--dtype") or settings.dtype) in ("float32", "float")
    if settings.dtype != "auto":
        return settings.dtype == "float32"
    if card:
        # Asking torch would start CUDA. Cards compute bfloat16 from Ampere on.
        return card.compute_capability is not None and card.compute_capability < (8, 0)
    import torch

    from cagserver.engines.embedded.network.loading import choose_dtype

    return choose_dtype("auto", torch.device("cpu")) == torch.float32


@dataclass(frozen=True)
class Stack:
    model: str
    fingerprint: str
    template: ChatTemplate
    engine: Engine
    residency: Residency
    embedder: Embedder | None

    @property
    def identity(self) -> tuple[str, ...]:
        return self.fingerprint, self.engine.identity, self.embedder.name if self.embedder else ""

    @classmethod
    async def start(
        cls, choice: Choice, settings: Settings, state: State, progress: Progress
    ) -> Self:
        from transformers.utils.logging import disable_progress_bar

        weights = settings.vllm_url is None
        formats = [
            flag_value(settings.vllm_args, f"--{part}-format") for part in ("load", "config")
        ]
        mistral = choice.engine == "vllm" and "mistral" in formats
        await asyncio.to_thread(choice.require_servable)
        with progress.step(f"Fetching the weights of {choice.model}"):
            folder = await asyncio.to_thread(
                files.fetch, choice.model, weights=weights, mistral_format=mistral
            )
            fingerprint = await asyncio.to_thread(files.fingerprint, folder, state, weights=weights)
        disable_progress_bar()  # or every model that loads draws one, even in the middle of a log
        with progress.step(f"Loading the model into the {choice.engine} engine"):
            kv_folder = await asyncio.to_thread(_claim_kv_folder, choice.engine, settings, state)
            if choice.engine == "vllm":
                engine = await _vllm(choice.model, folder, settings, kv_folder)
            else:
                engine = await asyncio.to_thread(
                    _embedded, folder, settings, kv_folder, fingerprint
                )
        name = settings.embedder or DEFAULT_EMBEDDER
        embedder = None if name == "off" else Embedder(name, settings.embedder_device)
        return cls(choice.model, fingerprint, choice.template, engine, Residency(engine), embedder)


def _claim_kv_folder(engine: str, settings: Settings, state: State) -> Path | None:
    """Erases the KV that no engine looks after any more, as it would outlive its documents."""
    folders = {name: state.folder / "kv" / name for name in ("embedded", "vllm")}
    in_use = folders.pop(engine) if settings.kv_disk_bytes and not settings.vllm_url else None
    for folder in folders.values():
        shutil.rmtree(folder, ignore_errors=True)
    return in_use


def _embedded(folder: Path, settings: Settings, kv_folder: Path | None, weights_id: str) -> Engine:
    from cagserver.engines.embedded import EmbeddedEngine

    return EmbeddedEngine.load(
        folder,
        dtype=settings.dtype,
        device=settings.device,
        kv_bytes=settings.kv_bytes,
        drafts=settings.drafts is not False,
        snapshot_folder=kv_folder,
        snapshot_bytes=settings.kv_disk_bytes,
        weights_id=weights_id,
    )


async def _vllm(name: str, folder: Path, settings: Settings, kv_folder: Path | None) -> Engine:
    if settings.vllm_url:
        key = settings.vllm_api_key.get_secret_value() if settings.vllm_api_key else None
        options = VllmOptions(attention=settings.attention)
        return await VllmEngine.attach(settings.vllm_url, name, folder, key, options)
    options = VllmOptions(
        command=settings.vllm_command,
        dtype=settings.dtype,
        memory_share=settings.vllm_memory_share,
        kv_bytes=settings.kv_bytes,
        drafts=bool(settings.drafts),
        attention=settings.attention,
        extra_args=settings.vllm_args,
        offload_folder=kv_folder,
        offload_bytes=settings.kv_disk_bytes,
    )
    return await VllmEngine.start(folder, options)
