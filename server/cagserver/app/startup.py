"""Fetches the model, and starts the engine that runs it."""

import asyncio
import logging
import shutil
from dataclasses import replace
from pathlib import Path

from cagserver.app.choice import Choice
from cagserver.app.kv_dtype import KvDtype
from cagserver.corpus.runtime import Runtime
from cagserver.engines.protocol import Engine
from cagserver.engines.vllm.engine import VllmEngine
from cagserver.engines.vllm.launch import VllmOptions, flag_value
from cagserver.errors import CagError
from cagserver.models import files
from cagserver.models.embedding import DEFAULT_EMBEDDER, Embedder
from cagserver.models.reranker import DEFAULT_RERANKER, Reranker
from cagserver.settings import Settings, revealed
from cagserver.state import State
from cagserver.tasks.progress import Progress

log = logging.getLogger(__name__)


async def start_runtime(
    choice: Choice, kv_dtype: KvDtype, settings: Settings, state: State, progress: Progress
) -> tuple[Runtime, KvDtype]:
    """Also returns the KV dtype that it really runs with."""
    from transformers.utils.logging import disable_progress_bar

    weights = settings.vllm_url is None
    formats = [flag_value(settings.vllm_args, f"--{part}-format") for part in ("load", "config")]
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
            engine, kv_dtype = await _vllm(choice.model, folder, settings, kv_dtype, kv_folder)
        else:
            engine = await asyncio.to_thread(
                _embedded, choice, folder, settings, kv_folder, fingerprint
            )
    name = settings.embedder or DEFAULT_EMBEDDER
    embedder = None if name == "off" else Embedder(name, settings.embedder_device)
    name = settings.reranker or DEFAULT_RERANKER
    reranker = Reranker(name, settings.embedder_device) if embedder and name != "off" else None
    return Runtime(choice.model, fingerprint, choice.template, engine, embedder, reranker), kv_dtype


def _claim_kv_folder(engine: str, settings: Settings, state: State) -> Path | None:
    """Erases the KV that no engine looks after any more, as it would outlive its documents."""
    folders = {name: state.folder / "kv" / name for name in ("embedded", "vllm")}
    in_use = folders.pop(engine) if settings.kv_disk_bytes and not settings.vllm_url else None
    for folder in folders.values():
        shutil.rmtree(folder, ignore_errors=True)
    return in_use


def _embedded(
    choice: Choice, folder: Path, settings: Settings, kv_folder: Path | None, weights_id: str
) -> Engine:
    from cagserver.engines.embedded import EmbeddedEngine

    if choice.int8_weights:
        log.info('The weights are rounded to 8 bits, for speed. weight_dtype = "model" keeps them.')
    return EmbeddedEngine.load(
        folder,
        dtype=settings.dtype,
        device=settings.device,
        int8=choice.int8_weights,
        kv_bytes=settings.kv_bytes,
        drafts=settings.drafts is not False,
        snapshot_folder=kv_folder,
        snapshot_bytes=settings.kv_disk_bytes,
        weights_id=weights_id,
    )


async def _vllm(
    name: str, folder: Path, settings: Settings, kv_dtype: KvDtype, kv_folder: Path | None
) -> tuple[Engine, KvDtype]:
    if settings.vllm_url:
        key, options = revealed(settings.vllm_api_key), VllmOptions(attention=settings.attention)
        return await VllmEngine.attach(settings.vllm_url, name, folder, key, options), kv_dtype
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
    if kv_dtype.reason:
        log.info("%s", kv_dtype.summary)
    # Among the extra arguments, the dtype is part of the engine's identity and of its stored KV's.
    wanted = replace(options, extra_args=kv_dtype.arguments + options.extra_args)
    try:
        return await VllmEngine.start(folder, wanted), kv_dtype
    except CagError as error:
        if not kv_dtype.is_automatic:
            raise
        kv_dtype = KvDtype.after_failure(error)
    log.warning("%s", kv_dtype.failure)
    return await VllmEngine.start(folder, options), kv_dtype
