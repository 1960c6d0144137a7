"""Reads one tenant's folders and scans, and remembers how its files stood."""

import asyncio
import time
from collections.abc import Hashable
from pathlib import Path

from cagserver.corpus.context import LoadContext, Owner
from cagserver.corpus.fallback import FileStamps
from cagserver.documents import FolderGone, Selection
from cagserver.documents.corpus import Corpus
from cagserver.documents.folders import Rested, StillChanging
from cagserver.documents.ocr.jobs import OcrQueue
from cagserver.errors import CagError
from cagserver.tasks.progress import Step

GRACE_SECONDS = 300
"""How long a folder that is missing or empty may be a mount that has dropped, or is late."""
TURN_SECONDS = 30
"""What a turn of OCR has read goes live together, as each new corpus costs a prefill."""
_RETRY_SECONDS = 10


class NothingReadable(CagError):
    """The files are there, so this gets no grace."""


class ScanReader:
    """Runs OCR in the background, in turns with other tenants and between requests."""

    def __init__(self, tenant: str, context: LoadContext) -> None:
        self.queue = OcrQueue()
        self._label, self._context = f"Reading the scans of {tenant} by OCR", context
        self._has_work = asyncio.Event()
        self._pages_read = 0

    def wake(self) -> None:
        if self.queue:
            self._has_work.set()

    async def forget(self) -> None:
        """Once this returns, nothing more is stored."""
        await asyncio.to_thread(self.queue.clear)

    async def take_turn(self) -> None:
        while not self.queue:
            self._has_work.clear()
            self._pages_read = 0
            await self._has_work.wait()
        async with self._context.ocr:
            with self._context.progress.step(self._label) as step:
                try:
                    await asyncio.to_thread(self._work, step)
                except Exception:
                    await asyncio.sleep(_RETRY_SECONDS)
                    raise

    def _work(self, step: Step) -> None:
        left = self.queue.pages_left

        def pause() -> bool:
            nonlocal left
            was, left = left, self.queue.pages_left
            self._pages_read += max(was - left, 0)
            step.advance_to(self._pages_read, self._pages_read + left)
            return self._context.traffic.wait_for_lull()

        self.queue.work(TURN_SECONDS, pause)
        pause()


class FolderReader:
    def __init__(self, tenant: Owner, context: LoadContext) -> None:
        self.corpus = Corpus(())
        """What the folders held at the last reading, with the scans that were read since."""
        self.seen: Hashable = None
        """How the files stood then."""
        self.missing_since: float | None = None
        self.scans = ScanReader(tenant.name, context)
        self._tenant, self._context = tenant, context
        self._stamps = FileStamps()
        self._late_since: float | None = None

    @property
    def grace_seconds(self) -> float | None:
        return _grace_left(self.missing_since)

    @property
    def awaits_mount(self) -> bool:
        """A folder has had no file since the start. What the last run stored is kept for now."""
        return self._late_since is not None

    @property
    def is_mount_overdue(self) -> bool:
        return _grace_left(self._late_since) == 0

    async def read(
        self, served: Corpus | None, rested: Rested | None, *, expects_files: bool
    ) -> Corpus:
        """With `expects_files`, local folders that have lost every file count as missing."""
        context, name, folders = self._context, self._tenant.name, self._tenant.folders
        self.seen, corpus = await asyncio.to_thread(folders.snapshot), Corpus(())
        try:
            if expects_files:  # first, as a reading erases the conversions of files that are gone
                await asyncio.to_thread(self._require_local_files)
            async with context.readers:
                with context.progress.step(f"Reading the documents of {name}"):
                    corpus, self.seen = await asyncio.to_thread(
                        folders.read, served, rested, self.scans.queue
                    )
            if not corpus.is_pruned:
                await context.eraser.erase(name, "conversions")
            self._require_documents(corpus)
        except StillChanging:
            self.seen = None
            await self.scans.forget()
            raise
        except Exception as error:
            is_gone, self.corpus = isinstance(error, FolderGone), corpus
            self.missing_since = (self.missing_since or time.monotonic()) if is_gone else None
            raise
        self.missing_since, self.corpus = None, corpus
        return corpus

    async def add_scans(self) -> Corpus:
        scans = self.scans.queue.take_finished()
        self.corpus = await asyncio.to_thread(self._tenant.folders.with_scans, self.corpus, scans)
        self._require_documents(self.corpus)
        return self.corpus

    async def note_files(self, selection: Selection) -> None:
        """After a reading that is going to be served."""
        self._stamps = await asyncio.to_thread(FileStamps.of, selection, self.seen)

    async def note_late_mount(self, may_be_late: bool) -> None:
        folders = self._tenant.folders
        is_late = may_be_late and await asyncio.to_thread(folders.has_empty_folder, self.seen)
        self._late_since = (self._late_since or time.monotonic()) if is_late else None

    async def outdated(self, served: Corpus) -> dict[str, str | None]:
        """The documents that have changed or gone since they were read, for `leaving_out`."""
        selection, in_grace = self._tenant.folders.selection, self.missing_since is not None
        found = await asyncio.to_thread(self._stamps.outdated, selection, in_grace=in_grace)
        return {each.path: found[each.path] for each in served.documents if each.path in found}

    def _require_documents(self, corpus: Corpus) -> None:
        try:
            if not self.scans.queue:
                self._tenant.folders.require_documents(corpus)
        except FolderGone:
            raise
        except CagError as error:
            raise NothingReadable(str(error)) from None

    def _require_local_files(self) -> None:
        """Uploads and mirrors must not hide that a mount point has turned empty."""
        is_walked = isinstance(self.seen, tuple)  # or else the reading fails, and says why
        now = FileStamps.of(self._tenant.folders.selection, self.seen)
        if is_walked and self._stamps.has_local_files and not now.has_local_files:
            kb = self._tenant.settings.kb
            place = ", ".join(str(entry) for entry in kb if isinstance(entry, Path))
            raise FolderGone(f"There are no documents in {place}. Add some, or check its mount.")


def _grace_left(since: float | None) -> float | None:
    return None if since is None else max(0, since + GRACE_SECONDS - time.monotonic())
