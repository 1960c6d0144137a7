"""The running server's parts, put together, started and stopped in order."""

import gc
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING

from cagserver.activity import Activity
from cagserver.answer.grounding.reply import Grounding
from cagserver.answer.pipeline import Answering
from cagserver.answer.rewarming import Rewarmer
from cagserver.answer.watchdog import Watchdog
from cagserver.app.kv_dtype import KvDtype
from cagserver.app.questions.lifecycle import QuestionRecords
from cagserver.app.retention.expiry import Expiry
from cagserver.app.retention.owners import RecordOwners
from cagserver.app.retention.removals import Removals
from cagserver.app.startup import choose_runtime, start_runtime
from cagserver.auth.rates import RateLimits
from cagserver.auth.tenants import Tenants
from cagserver.cache.caches import Caches
from cagserver.cache.semantic import DEFAULT_QUESTION_EMBEDDER, Matcher
from cagserver.cache.stores.protocol import Store
from cagserver.cache.stores.redis import RedisStore
from cagserver.cache.stores.sqlite import SqliteStore, erase_answer_files
from cagserver.connectors.registry import Connectors
from cagserver.corpus.context import LoadContext
from cagserver.corpus.edition import Edition
from cagserver.corpus.eraser import Eraser
from cagserver.corpus.loaders import Loaders
from cagserver.corpus.planning import KvPlan
from cagserver.corpus.runtime import Runtime
from cagserver.corpus.watcher import SettingsWatcher
from cagserver.errors import CagError, Unavailable
from cagserver.models.embedding import Embedder
from cagserver.models.verifier import Verifier
from cagserver.records import sessions
from cagserver.records.backup import RESTORED_NOTE
from cagserver.records.database import Records
from cagserver.records.erasures import PendingErasures
from cagserver.records.uploads import Uploads
from cagserver.retrieval import Index
from cagserver.settings import Settings, revealed
from cagserver.state import State
from cagserver.tasks.background import BackgroundTasks
from cagserver.tasks.progress import Progress
from cagserver.tasks.traffic import Traffic

if TYPE_CHECKING:
    from cagserver.auth.sign_in.flow import SignIn

log = logging.getLogger(__name__)


class Running:
    """The parts that need the model."""

    def __init__(self, service: "Service", runtime: Runtime, store: Store) -> None:
        settings, state, tenants = service.settings, service.state, service.tenants
        records, removed, connectors = service.records, service.removed, service.connectors
        engine, activity, served = runtime.engine, service.activity, self._edition_of
        self.runtime, self._tenants = runtime, tenants
        self.traffic = traffic = Traffic()

        embedder, verifier = runtime.embedder, Verifier()
        if embedder is None or embedder.name != DEFAULT_QUESTION_EMBEDDER:
            embedder = Embedder(DEFAULT_QUESTION_EMBEDDER, settings.embedder_device)
        self.grounding = Grounding(runtime, verifier, state)
        self.caches = Caches(
            store, Matcher(embedder, verifier), settings.cache_max_entries, traffic
        )

        pending = PendingErasures(records, state.server_id(bool(settings.database_url)))
        self.eraser = Eraser(
            pending, engine, self.caches, state, self._index_of, lambda n: bool(tenants.get(n))
        )
        context = LoadContext(
            runtime,
            KvPlan(engine),
            self.eraser,
            state,
            traffic,
            service.progress,
            activity,
            self._follow_corpus,
            connectors,
        )
        self.loaders = Loaders(context, settings.settle_seconds if settings.watch else None)
        self.watchdog = Watchdog(runtime)
        self.answering = Answering(
            runtime, self.loaders, self.caches, activity, traffic, self.watchdog, self.grounding
        )
        self.rewarmer = Rewarmer(self.caches.popularity, self.answering)

        self.expiry, uploads = Expiry(tenants, state, records, removed), connectors.uploads
        self.questions = QuestionRecords(
            records, tenants, served, self.answering, embedder, traffic, uploads, self.expiry
        )
        self.questions.add_places_to(self.eraser)
        self.eraser.add_place("tenant_records", removed.erase)
        self.owners = RecordOwners(tenants, state, records, self.eraser, removed)

    def close_with(self, closing: AsyncExitStack) -> None:
        below = self.runtime.engine, self.caches, self.eraser, self.answering
        for part in (*below, self.loaders, self.rewarmer, self.questions):
            closing.push_async_callback(part.close)

    def _edition_of(self, name: str) -> Edition | None:
        tenant = self._tenants.get(name)
        return self.loaders.of(tenant).edition if tenant else None

    def _index_of(self, name: str) -> Index | None:
        return edition.index if (edition := self._edition_of(name)) else None

    def _follow_corpus(self, name: str) -> None:
        if tenant := self._tenants.get(name):
            self.rewarmer.start(tenant)
            self.questions.follow_corpus(tenant)


class Service:
    """Exists before the model does, so that the port can say how the start is going."""

    def __init__(self, read_settings: Callable[[], Settings]) -> None:
        settings = read_settings()
        self.state = State(settings.state_dir)
        self.state.claim()
        self.admin_key = revealed(settings.admin_key) or self.state.admin_key()
        self.tenants = Tenants(settings, read_settings, self.state, self.admin_key)
        self.activity = Activity()
        self.progress = Progress()
        self.started_at, self.started_monotonic = time.time(), time.monotonic()
        self.parts: Running | None = None
        self.kv_dtype = KvDtype()
        self.int8_weights = False
        self.state_fault: str | None = None
        self._note_tenancy()
        self.records = Records(revealed(settings.database_url), self.state.folder)
        self.removed = Removals(self.tenants, self.state, self.records)
        self._restored_at = self.state.recall(RESTORED_NOTE)
        uploads = Uploads(self.records, self.removed.hidden)
        self.connectors = Connectors(settings, self.state, uploads)
        self.rates = RateLimits(revealed(settings.redis_url), self.admin_key)
        self.sign_in: SignIn | None = None
        self._has_stale_sessions = bool(self.state.recall("signs-in"))
        """If sign-in was turned off between two runs. Turned on again, it would revive them."""
        self._load_sign_in()
        self._tasks = BackgroundTasks()
        self._closing = AsyncExitStack()
        self._closing.callback(self.state.release)
        self._closing.push_async_callback(self.records.close)
        self._closing.push_async_callback(self.connectors.close)
        self._closing.push_async_callback(self.rates.close)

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
        await self.connectors.start(self.tenants, self.progress)
        choice, kv_dtype = await choose_runtime(self.tenants, self.progress)
        self.int8_weights = choice.int8_weights
        runtime, self.kv_dtype = await start_runtime(
            choice, kv_dtype, self.settings, self.state, self.progress
        )
        # What is loaded by now stays for good. Each full collection would walk it all again, and
        # hold every request and the engine for a quarter of a second.
        gc.collect()
        gc.freeze()
        await self.serve_with(runtime, store)

    async def serve_with(self, runtime: Runtime, store: Store | None = None) -> None:
        self.tenants.reconfigure(lambda tenant: ())  # loading the model may have taken minutes
        parts = Running(self, runtime, store or self._store())
        parts.close_with(self._closing)
        self._closing.push_async_callback(self._tasks.close)
        self._closing.callback(parts.traffic.close)
        await parts.caches.open()
        if any(tenant.settings.semantic == "on" for tenant in self.tenants):
            with self.progress.step("Loading the semantic cache's models"):
                await parts.caches.semantic.load_models()
        if any(tenant.settings.grounding != "off" for tenant in self.tenants):
            with self.progress.step("Preparing to check answers"):
                await parts.grounding.prepare()
        reports = await parts.loaders.start(self.tenants)
        if not any(loader.edition for loader in parts.loaders):
            raise CagError(next(report.error for report in reports if report.error))
        # Not before a start has succeeded: one with the wrong settings must erase nobody.
        for name in self.state.stored_tenants():
            if self.tenants.get(name) is None:
                await parts.eraser.departed(name, self.tenants.kv_owner(name))
        await parts.owners.follow_settings()
        self.parts, settings = parts, self.settings
        parts.questions.start()
        self._tasks.repeat(self._mend, 2)
        self._tasks.repeat(parts.owners.upkeep, 0.5)
        self._tasks.repeat(parts.expiry.upkeep, 2)
        self._tasks.repeat(self._notice_a_restore, 2)
        self._tasks.repeat(self.rates.upkeep, 2)
        self._tasks.repeat(self._keep_up_sign_in, 2)
        self._tasks.repeat(parts.watchdog.check, 0.5)
        if settings.watch:
            watcher = SettingsWatcher(settings.config, settings.settle_seconds, self.apply_settings)
            self._tasks.repeat(watcher.poll, 0)

    def apply_settings(self) -> bool:
        """Read them again. False if the last good ones still apply."""
        loaders = self.running().loaders
        applied = self.tenants.reconfigure(lambda tenant: loaders.of(tenant).folders_in_use)
        self._note_tenancy()
        self._load_sign_in()
        loaders.follow_settings(list(self.tenants))
        return applied

    async def close(self) -> None:
        self.parts = None
        await self._closing.aclose()

    async def _notice_a_restore(self) -> None:
        if (restored_at := self.state.recall(RESTORED_NOTE)) != self._restored_at:
            self._restored_at = restored_at
            await self.connectors.poll_uploads()
            for tenant in self.tenants:
                await self.running().loaders.follower_of(tenant).catch_up()
            self.running().questions.outdated.check_again()

    async def _mend(self) -> None:
        self._note_tenancy()
        await self.running().eraser.retry()

    def _load_sign_in(self) -> None:
        if self.settings.sign_in and self.sign_in is None:
            from cagserver.auth.sign_in.flow import SignIn

            self.sign_in = SignIn(self.tenants, self.records)
            self.state.remember("signs-in", True)

    async def _keep_up_sign_in(self) -> None:
        self._load_sign_in()
        if self.sign_in:
            await self.sign_in.upkeep()
        elif self._has_stale_sessions:
            await self.records.transact(sessions.remove_all)
            self.state.remember("signs-in", False)
            self._has_stale_sessions = False

    def _note_tenancy(self) -> None:
        try:
            if self.settings.tenants:
                self.state.note_tenancy()
            self.state_fault = None
        except Unavailable as error:
            self.state_fault = str(error)

    def _store(self) -> Store:
        settings = self.settings
        if url := revealed(settings.redis_url):
            with suppress(OSError):  # a read-only state folder must not stop a start
                erase_answer_files(self.state.folder)
            return RedisStore(url, settings.cache_max_entries, self.admin_key)
        return SqliteStore(self.state.folder, settings.cache_max_entries)
