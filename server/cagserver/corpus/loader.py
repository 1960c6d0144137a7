"""One tenant's way from its folders to the edition that answers: read, plan, publish, erase.

A loader waits for no other. They meet only in the KV plan.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Hashable
from dataclasses import dataclass
from pathlib import Path

from cagserver.corpus.context import LoadContext, Owner
from cagserver.corpus.edition import Edition, in_prompt_order, measure
from cagserver.corpus.fallback import NO_ROOM, NOT_SERVED, FileStamps, leaving_out, part_that_fits
from cagserver.corpus.planning import Wish
from cagserver.corpus.publisher import Candidate, Publisher
from cagserver.corpus.reports import Cause, History, Setback, TenantReload
from cagserver.corpus.retries import Backoff
from cagserver.corpus.scans import ScanReader
from cagserver.corpus.stored import StoredCorpus
from cagserver.documents import FolderGone
from cagserver.documents.corpus import Corpus
from cagserver.documents.folders import Rested, StillChanging
from cagserver.errors import CagError, Unavailable, explained
from cagserver.remotes import Remote
from cagserver.retrieval import Index
from cagserver.settings import TenantOptions

log = logging.getLogger(__name__)

GRACE_SECONDS = 300
"""How long the last good corpus answers for a folder that cannot be read, as when a mount drops."""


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
        self.unreadable_since: float | None = None
        self.seen: Hashable = None
        """How its files stood at the last load."""
        self.lock = asyncio.Lock()
        self._context, self._after = context, after
        self._publisher = Publisher(tenant, context)
        self._read_with: TenantOptions | None = None
        self._stamps = FileStamps()
        self._stored = StoredCorpus(tenant, context, is_erased=after is not None)
        self._needs_retry = self._is_closed = False
        self._scans = ScanReader(tenant.name, context)
        self._as_read = Corpus(())
        """What the folders held at the last load, for scans to join."""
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
    def grace_seconds(self) -> float | None:
        """How much longer the text of a missing folder answers."""
        if self.edition is None or self.unreadable_since is None:
            return None
        return max(0, self.unreadable_since + GRACE_SECONDS - time.monotonic())

    @property
    def embedding_trouble(self) -> str | None:
        return self._publisher.embedding_trouble

    @property
    def has_unread_scans(self) -> bool:
        return bool(self._scans.queue)

    @property
    def has_new_settings(self) -> bool:
        return self._read_with != self.tenant.settings

    @property
    def folders_in_use(self) -> set[Path | Remote]:
        served = self.edition.options if self.edition else None
        return {folder for each in (served, self._read_with) if each for folder in each.kb}

    def serving(self) -> Edition:
        if edition := self._publisher.edition:
            return edition
        if self.trouble:  # which names the server's paths
            raise Unavailable(
                "The documents cannot be loaded. `cag status` tells the operator why."
            )
        raise Unavailable("The documents are being loaded. Try again shortly.")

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
            reading = await self.read(cause, rested, with_grace=with_grace)
            return await self.publish(reading, fresh=fresh)

    async def read(
        self, cause: Cause, rested: Rested | None = None, *, with_grace: bool = False
    ) -> Reading:
        """Raises `StillChanging` only if `rested` is given."""
        self._read_with = self.tenant.settings
        return await self._reading(cause, self._read_folders(rested, with_grace), self._read_with)

    async def read_scans(self) -> TenantReload | None:
        """Waits until there are scans, gives OCR one turn at them, and publishes what it read."""
        await self._scans.take_turn()
        async with self.lock:
            if self._is_closed or not self._read_with or not self._scans.queue.has_finished:
                return None
            reading = await self._reading("ocr", self._with_scans(), self._read_with)
            return await self.publish(reading)

    async def _reading(
        self, cause: Cause, source: Awaitable[Corpus], options: TenantOptions
    ) -> Reading:
        reading = Reading(TenantReload(self.tenant.name), cause, self.edition, self.corpus)
        selection, self._needs_retry = self.tenant.folders.selection, False
        try:
            if (corpus := await source).documents:
                reading.candidate = await self._candidate(corpus, options)
            if cause != "ocr":
                self._stamps = await asyncio.to_thread(FileStamps.of, selection, self.seen)
            reading.is_whole = True
        except StillChanging:
            raise
        except Exception as error:
            reading.report.error = str(explained(error))
            reading.setback = "folder_gone" if isinstance(error, FolderGone) else "not_loaded"
            self._needs_retry = not isinstance(error, CagError)
            await self._scans.forget()
            reading.candidate = await self._fall_back(self._without_outdated())
        return reading

    async def publish(self, reading: Reading, *, fresh: bool = False) -> TenantReload:
        report, plan, name = reading.report, self._context.plan, self.tenant.name
        self._refused = None
        wanted = reading.candidate if reading.is_whole else None
        if wanted and (refusal := plan.refusal(name, wanted.wish)):
            report.error, reading.setback, self._refused = refusal, "too_large", wanted.wish
            reading.candidate = await self._fall_back(self._part_that_fits(wanted))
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
        self._scans.wake()
        return report

    async def mend(self) -> None:
        """Follow up on what went wrong: a grace period, a failed load, warm-up or embedder."""
        self._publisher.embed_again_if_due()
        if self.lock.locked():
            return
        if self.grace_seconds == 0:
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
                await self._publisher.publish(Candidate.of(old))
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
                await self._publisher.publish(Candidate.of(old), fresh=True)
                self._note_attempt()

    def close(self) -> None:
        """It serves nothing from now on, though a load that is under way may still write files."""
        self._is_closed = True
        self._publisher.withdraw()

    async def ended(self) -> None:
        async with self.lock:
            await self._scans.forget()
            await self._publisher.embedding_ended()

    async def _read_folders(self, rested: Rested | None, with_grace: bool) -> Corpus:
        folders, served = self.tenant.folders, self.edition.corpus if self.edition else None
        self.seen, corpus = await asyncio.to_thread(folders.snapshot), None
        try:
            async with self._context.readers:
                with self._context.progress.step(f"Reading the documents of {self.tenant.name}"):
                    corpus, self.seen = await asyncio.to_thread(
                        folders.read, served, rested, self._scans.queue
                    )
            if not corpus.is_pruned:
                await self._context.eraser.erase(self.tenant.name, "conversions")
            if with_grace:
                self._require_local_files()
            if not self.has_unread_scans:
                folders.require_documents(corpus)
        except StillChanging:
            self.seen = None
            await self._scans.forget()
            raise
        except Exception as error:
            is_gone, self._as_read = isinstance(error, FolderGone), corpus or Corpus(())
            self.unreadable_since = (self.unreadable_since or time.monotonic()) if is_gone else None
            # Unreadable files get no grace.
            if (is_gone and not with_grace) or (corpus is not None and not is_gone):
                self.trouble = str(error)
                self._publisher.withdraw()
            raise
        self.unreadable_since, self._as_read = None, corpus
        if not corpus.documents:  # but scans, whose earlier text must not answer meanwhile
            self._publisher.withdraw()
        return corpus

    async def _with_scans(self) -> Corpus:
        folders, scans = self.tenant.folders, self._scans.queue.take_finished()
        corpus = self._as_read = await asyncio.to_thread(folders.with_scans, self._as_read, scans)
        if not corpus.documents:
            self._publisher.withdraw()
        if not self.has_unread_scans:
            folders.require_documents(corpus)
        return corpus

    async def _candidate(self, corpus: Corpus, options: TenantOptions) -> Candidate:
        old, runtime = self.edition, self._context.runtime

        def prepare() -> Candidate:
            ordered = in_prompt_order(corpus, self._stored.order)
            earlier = old.tokenized if old else None
            tokenized = measure(ordered, options, runtime.template, runtime.engine.window, earlier)
            if old and old.corpus.documents == ordered.documents:
                return Candidate(tokenized, options, old.index)
            index = Index(ordered, runtime.template.count_tokens, old.index if old else None)
            return Candidate(tokenized, options, index)

        return await asyncio.to_thread(prepare)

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
        if not (outdated := await self._outdated()):
            return Candidate.of(old)
        rest = leaving_out(old.corpus, outdated)
        return await self._candidate(rest, old.options) if rest.documents else None

    async def _part_that_fits(self, wanted: Candidate) -> Candidate | None:
        if (old := self.edition) is None:
            return None
        context, name, engine = self._context, self.tenant.name, self._context.runtime.engine
        # These two may be why it does not fit.
        earlier = old.options.model_dump(include={"mode", "instructions"})
        options = wanted.options.model_copy(update=earlier)

        def fits(part: Corpus) -> bool:
            size = measure(part, options, context.runtime.template, engine.window, wanted.tokenized)
            return not context.plan.refusal(name, (options.mode, size.tokens))

        part = await asyncio.to_thread(part_that_fits, wanted.tokenized, old.tokenized, fits)
        return await self._candidate(part, options) if part.documents else None

    async def _outdated(self) -> dict[str, str | None]:
        """The documents that are served, and have changed or gone since they were read."""
        selection, in_grace = self.tenant.folders.selection, self.unreadable_since is not None
        found = await asyncio.to_thread(self._stamps.outdated, selection, in_grace=in_grace)
        return {each.path: found[each.path] for each in self.corpus.documents if each.path in found}

    def _require_local_files(self) -> None:
        """Uploads and mirrors must not hide that a mount point has turned empty."""
        kb = self.tenant.settings.kb
        had_some = self.edition and self.edition.options.kb == kb and self._stamps.has_local_files
        if had_some and not FileStamps.of(self.tenant.folders.selection, self.seen).has_local_files:
            place = ", ".join(str(entry) for entry in kb if isinstance(entry, Path))
            raise FolderGone(f"There are no documents in {place}. Add some, or check its mount.")

    async def _is_due_again(self) -> bool:
        if self._needs_retry and self._retry.is_due:
            return True
        if self._refused and not self._context.plan.refusal(self.tenant.name, self._refused):
            return True
        # While the folders cannot be walked, the watcher sees no change in them.
        return self.serves_unread_folders and bool(await self._outdated())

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
        unserved = Corpus(()) if new else self._as_read
        self._unserved = leaving_out(unserved, {each.path: reason for each in unserved.documents})
        report.compare(reading.before, self.corpus, new)
        self.trouble, self.setback = report.error, reading.setback
        self.history.note(report, reading.cause, reading.setback)
        self._context.activity.add(name, "failed_reloads" if report.error else "reloads")
        if report.error:
            log.error("Cannot load the documents of %s. %s", name, report.error)
        if not self._is_closed:
            await self._erase_superseded(reading)
        if new is None:
            return
        known = set(old.corpus.files) if old else set()
        for file in new.corpus.files:
            if file.status in ("loaded", "failed") and file.reason and file not in known:
                loss = "Not loaded" if file.status == "failed" else "Loaded, but"
                log.warning("%s: %s/%s: %s", loss, name, file.path, file.reason)
        is_new = not old or old.corpus.version != new.corpus.version
        if is_new:
            why = new.placement.mode, new.placement.reason
            log.info("%s serves corpus %s in %s mode: %s.", name, report.corpus, *why)
        if is_new or (old and old.options != new.options):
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
        # After a restart, a deletion cannot be told from an edit.
        keeps_all = old and new and old.tokenized.by_path.keys() <= new.tokenized.by_path.keys()
        is_pruned = reading.is_whole and bool(new or self.has_unread_scans)
        await self._stored.replace(self.corpus, has_deletions=not keeps_all, is_pruned=is_pruned)
