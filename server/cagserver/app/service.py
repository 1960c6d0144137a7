"""The running server's parts, put together, started and stopped in order."""

import asyncio
import gc
import logging
import sys
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from cagserver.activity import Activity
from cagserver.answer.pipeline import Answering
from cagserver.answer.rewarming import Rewarmer
from cagserver.answer.watchdog import Watchdog
from cagserver.app.choice import Choice
from cagserver.app.kv_dtype import choose_kv_dtype
from cagserver.app.stack import Stack
from cagserver.auth.tenants import Tenant, Tenants
from cagserver.cache.caches import Caches
from cagserver.cache.semantic import DEFAULT_QUESTION_EMBEDDER, Matcher
from cagserver.cache.stores.protocol import Store
from cagserver.cache.stores.redis import RedisStore
from cagserver.cache.stores.sqlite import SqliteStore
from cagserver.chores import Chores
from cagserver.corpus.edition import measure
from cagserver.corpus.planning import plan
from cagserver.corpus.publishing import Publisher
from cagserver.corpus.reloading import Reloader
from cagserver.corpus.watching import Watcher
from cagserver.documents.corpus import Corpus
from cagserver.errors import CagError, Unavailable
from cagserver.models.embedding import Embedder
from cagserver.progress import Progress
from cagserver.settings import ModeChoice, Settings
from cagserver.state import State
from cagserver.traffic import Traffic

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Running:
    stack: Stack
    caches: Caches
    answering: Answering
    rewarmer: Rewarmer
    reloader: Reloader
    watchdog: Watchdog


class Service:
    """Exists before the model does, so that the port can say how the start is going."""

    def __init__(self, read_settings: Callable[[], Settings]) -> None:
        settings = read_settings()
        self.state = State(settings.state_dir)
        self.state.claim()
        self.admin_key = (
            settings.admin_key.get_secret_value() if settings.admin_key else self.state.admin_key()
        )
        self.tenants = Tenants(settings, read_settings, self.state, self.admin_key)
        self.activity = Activity()
        self.progress = Progress()
        self.started_at = time.time()
        self.parts: Running | None = None
        self._traffic = Traffic()
        self._chores = Chores()
        self._closing = AsyncExitStack()
        self._closing.callback(self.state.release)

    @property
    def settings(self) -> Settings:
        return self.tenants.settings

    def running(self) -> Running:
        if self.parts is None:
            step = self.progress.current
            # A step may name another tenant, or a path.
            doing = f" ({step.label})" if step and self.tenants.need_no_key else ""
            raise Unavailable(f"The server is starting{doing}. Try again shortly.")
        return self.parts

    async def start(self) -> None:
        """What is quick to check comes first, so that no mistake waits for a download."""
        store = self._store()
        if self.settings.tenants and "kb" in self.settings.model_fields_set:
            log.warning("Tenants have their own folders, so %s is not read.", self.settings.kb[0])
        with self.progress.step("Reading the documents"):
            corpora = await asyncio.to_thread(self._first_read)
        with self.progress.step("Fetching the tokenizer"):
            choice = await asyncio.to_thread(Choice.make, self.settings)
            await asyncio.to_thread(_refuse_beyond_window, corpora, choice)
            wishes = partial(_wishes, corpora, choice)
            kv_dtype = await asyncio.to_thread(choose_kv_dtype, choice, self.settings, wishes)
        del corpora, wishes
        stack = await Stack.start(choice, kv_dtype, self.settings, self.state, self.progress)
        # What is loaded by now stays for good. Each full collection would walk it all again, and
        # hold every request and the engine for a quarter of a second.
        gc.collect()
        gc.freeze()
        await self.serve_with(stack, store)

    async def serve_with(self, stack: Stack, store: Store | None = None) -> None:
        settings, closing = self.settings, self._closing
        closing.push_async_callback(stack.engine.close)
        shares_embedder = stack.embedder and stack.embedder.name == DEFAULT_QUESTION_EMBEDDER
        embedder = stack.embedder if shares_embedder else None
        matcher = Matcher(embedder or Embedder(DEFAULT_QUESTION_EMBEDDER, settings.embedder_device))
        caches = Caches(store or self._store(), matcher, settings.cache_max_entries, self._traffic)
        watchdog = Watchdog(stack.engine, stack.template, stack.residency)
        answering = Answering(stack, caches, self.activity, self._traffic, watchdog)
        rewarmer = Rewarmer(caches.popularity, answering)
        publisher = Publisher(stack, self.state, self._traffic, self.progress, rewarmer.start)
        for part in (caches, answering, publisher, rewarmer, self._chores):
            closing.push_async_callback(part.close)
        closing.callback(self._traffic.close)

        await caches.open()
        reloader = Reloader(self.tenants, stack, publisher, caches, self.activity, self.progress)
        watcher = Watcher(self.tenants, reloader)
        if any(tenant.settings.semantic == "on" for tenant in self.tenants):
            with self.progress.step("Loading the semantic cache's models"):
                await caches.semantic.load_models()
        report = await reloader.reload()
        if not any(tenant.edition for tenant in self.tenants):
            raise CagError(report.errors[-1])
        self.parts = Running(stack, caches, answering, rewarmer, reloader, watchdog)
        self._chores.repeat(reloader.mend, 10)
        self._chores.repeat(lambda: watchdog.check(reloader.prefill_afresh), 0.5)
        if settings.watch:
            self._chores.repeat(watcher.poll, 0.01)

    async def close(self) -> None:
        self.parts = None
        await self._closing.aclose()

    def _store(self) -> Store:
        settings = self.settings
        if settings.redis_url:
            url = settings.redis_url.get_secret_value()
            return RedisStore(url, settings.cache_max_entries, self.admin_key)
        return SqliteStore(self.state.folder, settings.cache_max_entries)

    def _first_read(self) -> dict[Tenant, Corpus]:
        """One tenant's missing folder does not keep the others from being served."""
        corpora, errors = {}, []
        for tenant in self.tenants:
            folders = self.tenants.folders(tenant)
            try:
                corpus, _ = folders.read()
                folders.require_documents(corpus)
                corpora[tenant] = corpus
            except CagError as error:
                errors.append(error)
        if not corpora:
            raise errors[0]
        return corpora


def _wishes(corpora: dict[Tenant, Corpus], choice: Choice) -> dict[str, tuple[ModeChoice, int]]:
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
