"""One tenant's way from its folders to the edition that answers: read, plan, publish, erase.

A loader waits for no other. They meet only in the KV plan.
"""

import asyncio
import logging
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path

from cagserver.corpus.candidates import Candidates
from cagserver.corpus.context import LoadContext, Owner
from cagserver.corpus.edition import Candidate, Edition
from cagserver.corpus.fallback import NO_ROOM, NOT_SERVED, leaving_out
from cagserver.corpus.planning import Wish
from cagserver.corpus.publisher import Publisher
from cagserver.corpus.reading import FolderReader, NothingReadable
from cagserver.corpus.reports import Cause, History, Setback, TenantReload, log_load
from cagserver.corpus.retries import Backoff
from cagserver.corpus.stored import StoredCorpus
from cagserver.documents import FolderGone
from cagserver.documents.corpus import Corpus
from cagserver.documents.folders import STILL_CHANGING, Rested, StillChanging
from cagserver.errors import CagError, Unavailable, explained
from cagserver.remotes import Remote
from cagserver.settings import TenantOptions

log = logging.getLogger(__name__)


@dataclass
class Reading:
    """The first half of a load."""

    report: TenantReload
    cause: Cause
    old: Edition | None
    before: Corpus
    setback: Setback | None = None
    candidate: Candidate | None = None
    is_whole: bool = False
    """All of the folders were read."""

    @property
    def wish(self) -> Wish | None:
        return self.candidate.wish if self.candidate else None


class Loader:
    """One load runs at a time and reads the folders itself, so the last ends on the newest."""

    def __init__(
        self, tenant: Owner, context: LoadContext, after: asyncio.Task[None] | None = None
    ) -> None:
        """`after` is the erasure of an earlier tenant of this name, which had the same files."""
        self.tenant = tenant
        self.trouble: str | None = None
        """Why the last load failed."""
        self.setback: Setback | None = None
        self.history = History()
        self.reader = FolderReader(tenant, context)
        self.lock = asyncio.Lock()
        self._context, self._after = context, after
        self._publisher = Publisher(tenant, context)
        self._read_with: TenantOptions | None = None
        self._stored = StoredCorpus(tenant, context, is_erased=after is not None)
        self._candidates = Candidates(tenant.name, context, self._stored)
        self._needs_retry = self._is_closed = False
        self._unserved = Corpus(())
        self._refused: Wish | None = None
        self._retry = Backoff()

    @property
    def edition(self) -> Edition | None:
        return self._publisher.edition

    @property
    def corpus(self) -> Corpus:
        """The edition's. Without one it has no documents, but says what became of each file."""
        return self.edition.corpus if self.edition else self._unserved

    @property
    def serves_unread_folders(self) -> bool:
        """What was read earlier answers, as the folders cannot be read now."""
        return self.edition is not None and self.setback in ("folder_gone", "not_loaded")

    @property
    def unreadable_since(self) -> float | None:
        return self.reader.missing_since

    @property
    def grace_seconds(self) -> float | None:
        """How much longer the text of a missing folder answers."""
        return self.reader.grace_seconds if self.edition else None

    @property
    def embedding_trouble(self) -> str | None:
        return self._publisher.embedding_trouble

    @property
    def has_unread_scans(self) -> bool:
        return bool(self.reader.scans.queue)

    @property
    def has_new_settings(self) -> bool:
        return self._read_with != self.tenant.settings

    @property
    def folders_in_use(self) -> set[Path | Remote]:
        served = self.edition.options if self.edition else None
        return {folder for each in (served, self._read_with) if each for folder in each.kb}

    def serving(self) -> Edition:
        if edition := self._publisher.interim.edition or self._publisher.edition:
            return edition
        if self.trouble:  # which names the server's paths
            raise Unavailable(
                "The documents cannot be loaded. `cag status` tells the operator why."
            )
        raise Unavailable("The documents are being loaded. Try again shortly.")

    async def up_to_date(self) -> None:
        """Before `serving`: waits while that would give text which is known to be outdated."""
        await self._publisher.interim.wait()

    async def load(
        self,
        cause: Cause,
        *,
        fresh: bool = False,
        rested: Rested | None = None,
        with_grace: bool = False,
    ) -> TenantReload:
        """`with_grace` is for a load that nobody asked for: a missing folder may yet return."""
        async with self.lock:
            if self._is_closed:
                return TenantReload(self.tenant.name)
            if self._after:
                await asyncio.wait([self._after])
            try:
                await self._hold_back_outdated()
                reading = await self.read(cause, rested, with_grace=with_grace)
                return await self.publish(reading, fresh=fresh)
            finally:
                self._publisher.interim.end()

    async def read(
        self, cause: Cause, rested: Rested | None = None, *, with_grace: bool = False
    ) -> Reading:
        """Raises `StillChanging` only if `rested` is given."""
        options = self._read_with = self.tenant.settings
        old = self.edition
        expects_files = bool(with_grace and old and old.options.kb == options.kb)
        source = self.reader.read(old.corpus if old else None, rested, expects_files=expects_files)
        reading = await self._reading(cause, source, options, with_grace)
        may_be_late = cause == "start" or (self.reader.awaits_mount and with_grace and not old)
        await self.reader.note_late_mount(may_be_late)
        return reading

    async def read_scans(self) -> TenantReload | None:
        """Waits until there are scans, gives OCR one turn at them, and publishes what it read."""
        scans = self.reader.scans
        await scans.take_turn()
        async with self.lock:
            if self._is_closed or not self._read_with or not scans.queue.has_finished:
                return None
            reading = await self._reading("ocr", self.reader.add_scans(), self._read_with, False)
            return await self.publish(reading)

    async def publish(self, reading: Reading, *, fresh: bool = False) -> TenantReload:
        report, plan, name = reading.report, self._context.plan, self.tenant.name
        self._refused = None
        wanted = reading.candidate if reading.is_whole else None
        if wanted and (refusal := plan.refusal(name, wanted.wish)):
            report.error, reading.setback, self._refused = refusal, "too_large", wanted.wish
            part = self._candidates.part_that_fits(wanted, self.edition)
            reading.candidate = await self._fall_back(part)
        if reading.candidate and not self._is_closed:
            try:
                report.prefilled_tokens = await self._publisher.publish(
                    reading.candidate, fresh=fresh
                )
            except CagError as error:
                report.error, reading.setback, self._needs_retry = str(error), "not_loaded", True
            new = self.edition
            if new and new.options.mode == "full" and new.placement.temporary and not report.error:
                report.error, reading.setback = new.placement.reason, "not_warm"
        self._note_attempt()
        await self._conclude(reading)
        self.reader.scans.wake()
        return report

    async def mend(self) -> None:
        """Follow up on what went wrong: a grace period, a failed load, warm-up or embedder."""
        self._publisher.embed_again_if_due()
        if self.lock.locked():
            return
        if self.grace_seconds == 0 or self.reader.is_mount_overdue:
            await self.load("retry")
        elif await self._is_due_again():
            await self.load("retry", with_grace=True)
        else:
            await self.follow_plan()

    async def follow_plan(self) -> None:
        """Take up KV memory that has come free. A load that is under way does so itself."""
        if self.lock.locked() or self._context.runtime.engine.fault:
            return
        async with self.lock:
            old, planned = self.edition, self._publisher.planned
            if not (old and planned) or (old.placement.temporary and not self._retry.is_due):
                return
            if old.placement.mode == planned.mode:
                self._publisher.replace_placement(planned)
            else:
                await self._publisher.publish(old)
                self._note_attempt()
            self._note_new_mode(old)

    def give_way(self) -> None:
        """Give up KV memory that the plan gives to another. It is instant, and takes no lock."""
        old, planned = self.edition, self._publisher.planned
        if old and planned and (old.placement.mode, planned.mode) == ("full", "retrieval"):
            self._publisher.replace_placement(planned)
            self._note_new_mode(old)

    async def prefill_afresh(self) -> None:
        """Replace the KV of the corpus that is being served, without reading any folder."""
        async with self.lock:
            if old := self.edition:
                await self._publisher.publish(old, fresh=True)
                self._note_attempt()

    def close(self) -> None:
        """It serves nothing from now on, though a load that is under way may still write files."""
        self._is_closed = True
        self._publisher.withdraw()

    async def ended(self) -> None:
        async with self.lock:
            await self.reader.scans.forget()
            await self._publisher.embedding_ended()

    async def _hold_back_outdated(self) -> None:
        if (old := self.edition) is None:
            return
        # Or a file that never rests would hold up requests at every load.
        moving = {file.path for file in old.corpus.files if file.reason == STILL_CHANGING}
        if (await self.reader.outdated(old.corpus)).keys() - moving:
            self._publisher.interim.begin(self.tenant.kv_owner, self._without_outdated)

    async def _reading(
        self, cause: Cause, source: Awaitable[Corpus], options: TenantOptions, with_grace: bool
    ) -> Reading:
        report = TenantReload(self.tenant.name)
        reading = Reading(report, cause, self.edition, self.corpus)
        selection, self._needs_retry = self.tenant.folders.selection, False
        try:
            reading.candidate = await self._candidates.of(await source, options, self.edition)
            if reading.candidate is None:  # only scans, whose earlier text must not answer
                self._publisher.withdraw()
            if cause != "ocr":
                await self.reader.note_files(selection)
            reading.is_whole = True
        except StillChanging:
            raise
        except Exception as error:
            is_gone = isinstance(error, FolderGone)
            report.error = str(explained(error))
            reading.setback = "folder_gone" if is_gone else "not_loaded"
            self._needs_retry = not isinstance(error, CagError)
            if isinstance(error, NothingReadable) or (is_gone and not with_grace):
                self.trouble = report.error
                self._publisher.withdraw()
            await self.reader.scans.forget()
            reading.candidate = await self._fall_back(self._without_outdated())
        return reading

    async def _fall_back(self, choice: Awaitable[Candidate | None]) -> Candidate | None:
        """If this fails too, nothing answers: the edition may hold outdated text."""
        try:
            candidate = await choice
        except Exception as error:
            log.error("%s is not served. %s", self.tenant.name, explained(error))
            candidate, self._needs_retry = None, True
        if candidate is None:
            self._publisher.withdraw()
        return candidate

    async def _without_outdated(self) -> Candidate | None:
        if (old := self.edition) is None:
            return None
        return await self._candidates.without(await self.reader.outdated(old.corpus), old)

    async def _is_due_again(self) -> bool:
        if self._needs_retry and self._retry.is_due:
            return True
        if self._refused and not self._context.plan.refusal(self.tenant.name, self._refused):
            return True
        # While the folders cannot be walked, the watcher sees no change in them.
        return self.serves_unread_folders and bool(await self.reader.outdated(self.corpus))

    def _note_attempt(self) -> None:
        if self._needs_retry or (self.edition and self.edition.placement.temporary):
            self._retry.note_failure()
        else:
            self._retry.reset()

    def _note_new_mode(self, old: Edition) -> None:
        if (new := self.edition) and new.placement.mode != old.placement.mode:
            if self.trouble == old.placement.reason:
                self.trouble = self.setback = None
            placement = new.placement
            log.info(
                "%s is now in %s mode: %s.", self.tenant.name, placement.mode, placement.reason
            )
            self._context.rewarm(self.tenant.name)

    async def _conclude(self, reading: Reading) -> None:
        report, old, new, name = reading.report, reading.old, self.edition, self.tenant.name
        reason = NO_ROOM if reading.setback == "too_large" else NOT_SERVED
        unserved = Corpus(()) if new else self.reader.corpus
        self._unserved = leaving_out(unserved, {each.path: reason for each in unserved.documents})
        report.compare(reading.before, self.corpus, new)
        self.trouble, self.setback = report.error, reading.setback
        self.history.note(report, reading.cause, reading.setback)
        self._context.activity.add(name, "failed_reloads" if report.error else "reloads")
        log_load(report, old, new)
        if not (self._is_closed or self.reader.awaits_mount):
            await self._erase_superseded(reading)
        if new and (not old or (old.corpus.version, old.options) != (report.corpus, new.options)):
            self._context.rewarm(name)

    async def _erase_superseded(self, reading: Reading) -> None:
        old, new = reading.old, self.edition
        if not (new or old):
            if self.unreadable_since is None:
                return  # a first load that failed has shown no document to be gone
            if not self._stored.order:
                await self._context.eraser.erase(self.tenant.name, "conversions")
        if not new:
            await self._publisher.embedding_ended()
        is_pruned = reading.is_whole and bool(new or self.has_unread_scans)
        await self._stored.replace(old.corpus if old else None, self.corpus, is_pruned=is_pruned)
