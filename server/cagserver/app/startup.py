"""Chooses and fetches the model, and starts the engine that runs it."""

import asyncio
import logging
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from cagserver.app.choice import Choice
from cagserver.app.kv_dtype import KvDtype, Wishes, choose_kv_dtype
from cagserver.auth.tenants import Tenant, Tenants
from cagserver.corpus.edition import measure
from cagserver.corpus.planning import plan
from cagserver.corpus.runtime import Runtime
from cagserver.documents.corpus import Corpus
from cagserver.documents.ocr.jobs import OcrQueue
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


async def choose_runtime(tenants: Tenants, progress: Progress) -> tuple[Choice, KvDtype]:
    with progress.step("Reading the documents"):
        corpora = await asyncio.to_thread(_first_read, tenants)
    with progress.step("Fetching the tokenizer"):
        choice = await asyncio.to_thread(Choice.make, tenants.settings)
        await asyncio.to_thread(_refuse_beyond_window, corpora, choice)
        wishes = partial(_wishes, corpora, choice)
        return choice, await asyncio.to_thread(choose_kv_dtype, choice, tenants.settings, wishes)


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


def _first_read(tenants: Tenants) -> dict[Tenant, Corpus]:
    """One tenant's missing folder does not keep the others from being served."""
    corpora, errors = {}, []
    for tenant in tenants:
        folders = tenant.folders
        try:
            corpus, _ = folders.read(ocr=(scans := OcrQueue()))
            if not scans:
                folders.require_documents(corpus)
            corpora[tenant] = corpus
        except CagError as error:
            errors.append(error)
    if not corpora:
        raise errors[0]
    return corpora


def _wishes(corpora: dict[Tenant, Corpus], choice: Choice) -> Wishes:
    """Leaves out those that cannot be resident in any memory, as they may take long to count."""
    template, window = choice.template, choice.shape.window
    return {
        tenant.name: (
            tenant.settings.mode,
            measure(corpus, tenant.settings, template, window).tokens,
        )
        for tenant, corpus in corpora.items()
        if tenant.settings.mode != "retrieval"
        and not template.exceeds([document.text for document in corpus.documents], window)
    }


def _refuse_beyond_window(corpora: dict[Tenant, Corpus], choice: Choice) -> None:
    window = choice.shape.window
    for tenant, corpus in corpora.items():
        if tenant.settings.mode == "full":
            tokens = measure(corpus, tenant.settings, choice.template, window).tokens
            (placement,) = plan({tenant.name: ("full", tokens)}, window, sys.maxsize).values()
            if placement.refused:
                raise CagError(placement.refusal)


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
    from cagserver.engines.embedded.engine import EmbeddedEngine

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
