"""A reload: read the settings and the folders, plan KV memory, and publish what changed."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from cagserver.activity import Activity
from cagserver.app.stack import Stack
from cagserver.auth.tenants import Tenant, Tenants
from cagserver.cache.caches import Caches
from cagserver.corpus.edition import Edition, in_prompt_order, measure
from cagserver.corpus.planning import Placement, plan
from cagserver.corpus.publishing import Draft, Publisher
from cagserver.documents import FolderGone
from cagserver.documents.corpus import Corpus, FileReport, version_of
from cagserver.documents.folders import Rested, StillChanging, locations_in
from cagserver.errors import CagError, Unavailable, explained
from cagserver.progress import Progress
from cagserver.retrieval import Index
from cagserver.settings import Mode, TenantOptions

log = logging.getLogger(__name__)

GRACE_SECONDS = 300
"""How long the last good corpus answers for a folder that cannot be read, as when a mount drops."""
_RETRY_SECONDS = (0, 20, 60, 180, 600)
"""The pause after each failure in a row, as a retry may cost a whole prefill. The last repeats."""


@dataclass
class TenantReload:
    name: str
    corpus: str | None = None
    mode: Mode | None = None
    tokens: int = 0
    prefilled_tokens: int = 0
    added: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    failed: list[FileReport] = field(default_factory=list)
    error: str | None = None


@dataclass
class ReloadReport:
    tenants: list[TenantReload]
    seconds: float
    settings_error: str | None = None

    @property
    def errors(self) -> list[str]:
        return [e for e in (self.settings_error, *(each.error for each in self.tenants)) if e]


@dataclass(frozen=True)
class _Retry:
    failures: int = 0
    due: float = 0.0

    def after_failure(self, now: float) -> "_Retry":
        pause = _RETRY_SECONDS[min(self.failures, len(_RETRY_SECONDS) - 1)]
        return _Retry(self.failures + 1, now + pause)


class Reloader:
    """One reload runs at a time and reads the folders itself, so the last ends on the newest."""

    def __init__(
        self,
        tenants: Tenants,
        stack: Stack,
        publisher: Publisher,
        caches: Caches,
        activity: Activity,
        progress: Progress,
    ) -> None:
        self._tenants = tenants
        self._stack = stack
        self._publisher = publisher
        self._caches = caches
        self._activity = activity
        self._progress = progress
        self._lock = asyncio.Lock()
        self._retries: WeakKeyDictionary[Tenant, _Retry] = WeakKeyDictionary()
        self._embedding_retries: WeakKeyDictionary[Tenant, _Retry] = WeakKeyDictionary()

    async def reload(
        self,
        name: str | None = None,
        *,
        fresh: bool = False,
        reread_settings: bool = True,
        rested: Mapping[Tenant, Rested] | None = None,
    ) -> ReloadReport:
        """Reload one tenant or all; or, for the watcher, those whose files have `rested`."""
        async with self._lock:
            began = time.monotonic()
            if reread_settings:
                await self._reread_settings()
            asked = self._tenants.named(name) if rested is None else rested
            chosen = [t for t in self._tenants if t in asked or t.read_with != t.settings]
            reports = await self._reload(chosen, rested, fresh)
            problem = self._tenants.trouble if reread_settings else None
            return ReloadReport(reports, time.monotonic() - began, problem)

    async def mend(self) -> None:
        """Follow up on what went wrong: a grace period, a failed reload, warm-up or embedder."""
        async with self._lock:
            for tenant in self._tenants:
                since = tenant.unreadable_since
                if since is not None and time.monotonic() - since > GRACE_SECONDS:
                    await self._withdraw(tenant)
                self._embed_again_if_due(tenant)
            if failing := [t for t in self._tenants if await self._is_due_again(t)]:
                await self._reload(failing, {}, fresh=False)
            elif not self._stack.engine.fault:
                await self._publish({}, {}, fresh=False)

    async def prefill_afresh(self, tenant: Tenant) -> None:
        """Replace the KV of the corpus that is being served, without reading any folder."""
        async with self._lock:
            if old := tenant.edition:
                same = Draft(old.manuscript, old.options, old.index)
                await self._publisher.publish(tenant, same, old.placement, fresh=True)
                self._note_attempt(tenant)

    async def _is_due_again(self, tenant: Tenant) -> bool:
        if tenant.needs_retry and self._may_retry(tenant):
            return True
        if not (tenant.trouble and tenant.edition) or tenant.unreadable_since:
            return False
        # Past a limit, a folder's snapshot shows no more changes, but deletions must apply.
        present = await asyncio.to_thread(_still_present, tenant)
        return any(document.path not in present for document in tenant.edition.corpus.documents)

    def _embed_again_if_due(self, tenant: Tenant) -> None:
        retry, now = self._embedding_retries.get(tenant, _Retry()), time.monotonic()
        if tenant.embedding_trouble is None:
            self._embedding_retries.pop(tenant, None)
        elif now >= retry.due:
            self._embedding_retries[tenant] = retry.after_failure(now)
            self._publisher.start_embedding(tenant)

    def _may_retry(self, tenant: Tenant) -> bool:
        return time.monotonic() >= self._retries.get(tenant, _Retry()).due

    def _note_attempt(self, tenant: Tenant) -> None:
        earlier = self._retries.pop(tenant, _Retry())
        if tenant.needs_retry or (tenant.edition and tenant.edition.placement.temporary):
            self._retries[tenant] = earlier.after_failure(time.monotonic())

    async def _reread_settings(self) -> None:
        for tenant in self._tenants.reconfigure():
            await self._withdraw(tenant)
            with contextlib.suppress(Unavailable):  # the store's fault is logged and in the status
                await self._caches.purge(tenant.name)
        await asyncio.to_thread(self._tenants.erase_departed)

    async def _reload(
        self, chosen: Sequence[Tenant], rested: Mapping[Tenant, Rested] | None, fresh: bool
    ) -> list[TenantReload]:
        before = {tenant: tenant.edition for tenant in chosen}
        reports, drafts = {}, {}
        for tenant in chosen:
            report, tenant.needs_retry = TenantReload(tenant.name), False
            try:
                corpus = await self._read(tenant, rested)
                drafts[tenant] = await self._draft(tenant, corpus, tenant.settings)
            except StillChanging:
                continue
            except Exception as error:
                report.error = str(explained(error))
                tenant.needs_retry = not isinstance(error, CagError)
                if not isinstance(error, FolderGone):
                    present = await asyncio.to_thread(_still_present, tenant)
                    await self._apply_deletions(tenant, present, drafts)
            reports[tenant] = report
        await self._refuse_what_cannot_fit(drafts, reports)
        await self._publish(drafts, reports, fresh)
        for tenant, report in reports.items():
            self._note_attempt(tenant)
            await self._conclude(tenant, before[tenant], report)
        return list(reports.values())

    async def _read(self, tenant: Tenant, rested: Mapping[Tenant, Rested] | None) -> Corpus:
        folders = self._tenants.folders(tenant)
        served = tenant.edition.corpus if tenant.edition else None
        seen: Hashable = await asyncio.to_thread(folders.snapshot)
        corpus = None
        try:
            with self._progress.step(f"Reading the documents of {tenant.name}"):
                watched = rested.get(tenant) if rested else None
                corpus, seen = await asyncio.to_thread(folders.read, served, watched)
            folders.require_documents(corpus)
        except StillChanging:
            raise
        except Exception as error:
            is_gone = isinstance(error, FolderGone)
            since = (tenant.unreadable_since or time.monotonic()) if is_gone else None
            tenant.seen, tenant.read_with, tenant.unreadable_since = seen, tenant.settings, since
            # Only the watcher grants a missing folder its grace. Unreadable files get none.
            all_unreadable = corpus is not None and not is_gone
            if all_unreadable or (is_gone and rested is None):
                tenant.trouble = str(error)
                await self._withdraw(tenant)
            raise
        tenant.seen, tenant.read_with, tenant.unreadable_since = seen, tenant.settings, None
        tenant.locations = locations_in(seen)
        return corpus

    async def _draft(self, tenant: Tenant, corpus: Corpus, options: TenantOptions) -> Draft:
        old, template = tenant.edition, self._stack.template

        def prepare() -> Draft:
            order = [d.digest for d in old.corpus.documents] if old else tenant.earlier_order
            ordered = in_prompt_order(corpus, order)
            window = self._stack.engine.window
            manuscript = measure(
                ordered, options, template, window, old.manuscript if old else None
            )
            if old and old.corpus.documents == ordered.documents:
                return Draft(manuscript, options, old.index)
            index = Index(ordered, template.count_tokens, old.index if old else None)
            return Draft(manuscript, options, index)

        return await asyncio.to_thread(prepare)

    def _plan(self, drafts: Mapping[Tenant, Draft]) -> dict[Tenant, Placement]:
        current = {t: d for t in self._tenants if (d := drafts.get(t) or t.edition)}
        wishes = {t.name: (d.options.mode, d.manuscript.tokens) for t, d in current.items()}
        placements = plan(wishes, self._stack.engine.window, self._stack.engine.capacity)
        return {tenant: placements[tenant.name] for tenant in current}

    async def _refuse_what_cannot_fit(
        self, drafts: dict[Tenant, Draft], reports: Mapping[Tenant, TenantReload]
    ) -> None:
        """A corpus that demands full mode in vain stays as it was, but for its deletions."""
        refused = {t: p for t, p in self._plan(drafts).items() if p.refused}
        if not refused:
            return
        # If only a bystander lost its place, the fault is with those that took it.
        culprits = [t for t in drafts if t in refused] or [
            t for t, draft in drafts.items() if draft.options.mode == "full"
        ]
        for tenant in culprits:
            reports[tenant].error = (refused.get(tenant) or next(iter(refused.values()))).refusal
            present = {document.path for document in drafts.pop(tenant).manuscript.corpus.documents}
            await self._apply_deletions(tenant, present, drafts)

    async def _apply_deletions(
        self, tenant: Tenant, present: Container[str], drafts: dict[Tenant, Draft]
    ) -> None:
        """After a failure the last good corpus answers, less the documents that are gone."""
        if (old := tenant.edition) is None:
            return
        kept = tuple(document for document in old.corpus.documents if document.path in present)
        if not kept:
            await self._withdraw(tenant)
        elif kept != old.corpus.documents:
            files = tuple(file for file in old.corpus.files if file.path in present)
            drafts[tenant] = await self._draft(tenant, Corpus(kept, files), old.options)

    async def _publish(
        self, drafts: Mapping[Tenant, Draft], reports: Mapping[Tenant, TenantReload], fresh: bool
    ) -> None:
        # Those that give up KV memory go first, to make room for the rest.
        for tenant, placement in sorted(
            self._plan(drafts).items(), key=lambda p: p[1].mode == "full"
        ):
            old = tenant.edition
            if draft := drafts.get(tenant):
                try:
                    prefilled = await self._publisher.publish(tenant, draft, placement, fresh)
                    reports[tenant].prefilled_tokens = prefilled
                    if draft.options.mode == "full" and tenant.serving().placement.temporary:
                        reports[tenant].error = tenant.serving().placement.reason
                except CagError as error:
                    reports[tenant].error, tenant.needs_retry = str(error), True
            elif old and old.placement.mode == placement.mode:
                tenant.edition = replace(old, placement=placement)
            elif old and (not old.placement.temporary or self._may_retry(tenant)):
                await self._change_mode(tenant, old, placement)
        await self._publisher.erase_idle_kv()

    async def _change_mode(self, tenant: Tenant, old: Edition, placement: Placement) -> None:
        same = Draft(old.manuscript, old.options, old.index)
        await self._publisher.publish(tenant, same, placement)
        self._note_attempt(tenant)
        if tenant.serving().placement.mode != old.placement.mode:
            if tenant.trouble == old.placement.reason:
                tenant.trouble = None
            log.info("%s is now in %s mode: %s.", tenant.name, *_why(tenant.serving()))
            self._publisher.rewarm(tenant)

    async def _conclude(self, tenant: Tenant, old: Edition | None, report: TenantReload) -> None:
        new = tenant.edition
        was, now = ({d.path: d.digest for d in e.corpus.documents} if e else {} for e in (old, new))
        report.added = sorted(now.keys() - was.keys())
        report.removed = sorted(was.keys() - now.keys())
        report.changed = sorted(path for path in now.keys() & was.keys() if now[path] != was[path])
        tenant.trouble = report.error
        self._activity.add(tenant.name, "failed_reloads" if report.error else "reloads")
        if report.error:
            log.error("Cannot load the documents of %s. %s", tenant.name, report.error)
        if new is None:
            return
        report.corpus, report.mode = new.corpus.version, new.placement.mode
        report.tokens = new.manuscript.tokens
        report.failed = [file for file in new.corpus.files if file.status == "failed"]
        known = set(old.corpus.files) if old else set()
        for file in new.corpus.files:
            if file.status != "ignored" and file.reason and file not in known:
                loss = "Not loaded" if file.status == "failed" else "Loaded, but"
                log.warning("%s: %s/%s: %s", loss, tenant.name, file.path, file.reason)
        if was != now:
            await asyncio.to_thread(self._tenants.remember_order, tenant, new.corpus)
            await self._publisher.erase_vectors(tenant, new.index)
            log.info("%s serves corpus %s in %s mode: %s.", tenant.name, report.corpus, *_why(new))
        earlier = old.corpus.version if old else version_of(tenant.earlier_order)
        if earlier != new.corpus.version and (old or tenant.earlier_order):
            erasing = self._caches.retire(tenant.name, earlier)
            if report.removed:
                await self._publisher.erase_kv(tenant.kv_owner)
                await erasing
        if not old or was != now or old.options != new.options:
            self._publisher.rewarm(tenant)

    async def _withdraw(self, tenant: Tenant) -> None:
        if old := tenant.edition:
            await self._publisher.withdraw(tenant)
            await self._caches.retire(tenant.name, old.corpus.version)


def _still_present(tenant: Tenant) -> set[str]:
    return {path for path, place in tenant.locations.items() if os.access(place, os.F_OK)}


def _why(edition: Edition) -> tuple[str, str]:
    return edition.placement.mode, edition.placement.reason
