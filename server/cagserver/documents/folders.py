"""A tenant's folders, read so that a file which is still being written is never served."""

import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cagserver.documents.conversion import Conversion
from cagserver.documents.corpus import Corpus, FileReport
from cagserver.documents.mirrors import selection_of, with_origins
from cagserver.documents.ocr.jobs import OcrQueue
from cagserver.documents.reader import converted, read, replacing
from cagserver.documents.selection import FolderGone, Limits, Selection
from cagserver.documents.walk import Found, snapshot
from cagserver.errors import CagError
from cagserver.settings import Settings, TenantOptions

STILL_CHANGING = "still being written; it is read once it rests"


class StillChanging(Exception):
    """The files moved while they were read. The watcher comes back when they rest."""


@dataclass(frozen=True)
class Rested:
    """How the files stood when the watcher last saw them rest."""

    snapshot: Hashable
    overdue: bool = False
    """Some never rest. Those are held back, so that the other changes can go live."""


@dataclass(frozen=True)
class Folders:
    selection: Selection
    limits: Limits
    conversions: Path | None

    @classmethod
    def of(
        cls,
        options: TenantOptions,
        settings: Settings,
        conversions: Path | None,
        mirrors: Path | None = None,
    ) -> Self:
        lists = (each.warm_file for each in (settings, *settings.tenants.values()))
        ours = (settings.config, settings.state_dir, *lists)
        never = tuple(path for path in ours if path)
        limits = Limits(
            settings.max_file_bytes,
            settings.max_unpacked_bytes,
            settings.max_files,
            settings.convert_seconds,
        )
        return cls(selection_of(options, never, mirrors), limits, conversions)

    def snapshot(self) -> Hashable:
        return snapshot(self.selection, self.limits)

    def read(
        self,
        served: Corpus | None = None,
        rested: Rested | None = None,
        ocr: OcrQueue | None = None,
    ) -> tuple[Corpus, Hashable]:
        """The corpus, and the snapshot that it answers to. Scans are left in `ocr`, if given."""
        for _ in range(1 if rested else 5):
            before = rested.snapshot if rested else self.snapshot()
            # At a start, an empty folder may be a mount that is late. Its loader erases later.
            prunes = served is not None or not self.has_empty_folder(before)
            corpus = read(self.selection, self.limits, self.conversions, ocr, prunes)
            corpus = with_origins(corpus, self.selection)
            if (after := self.snapshot()) == before:
                return corpus, before
            time.sleep(0.2)
        if rested and not rested.overdue:
            raise StillChanging
        if not isinstance(before, tuple) or not isinstance(after, tuple):
            raise CagError("The folder was replaced while it was read. Reload again.")
        moving = {entry.path for entry in set(before) ^ set(after)}
        return _holding_back(moving, corpus, served), before

    def has_empty_folder(self, seen: Hashable) -> bool:
        """Whether one of this machine's own folders has no file in a snapshot."""
        own = (root.location for root in self.selection.roots() if isinstance(root.entry, Path))
        files = locations_in(seen).values()
        return not all(any(file.startswith(f"{each}/") for file in files) for each in own)

    def with_scans(self, corpus: Corpus, scans: Mapping[str, Conversion]) -> Corpus:
        """Reads no folder, so no change goes live that the operator has not asked for."""
        moving = {file.path for file in corpus.files if file.reason == STILL_CHANGING}
        newer = converted({path: scan for path, scan in scans.items() if path not in moving})
        return replacing(corpus, with_origins(newer, self.selection))

    def require_documents(self, corpus: Corpus) -> None:
        if corpus.documents:
            return
        place = ", ".join(map(str, self.selection.folders))
        failed = [file for file in corpus.files if file.status == "failed"]
        if failed:
            raise CagError(
                f"No document in {place} can be read ({failed[0].path}: {failed[0].reason}). "
                "`cag check` lists them all."
            )
        raise FolderGone(f"There are no documents in {place}. Add some, or name another folder.")


def locations_in(seen: Hashable) -> dict[str, str]:
    entries = seen if isinstance(seen, tuple) else ()
    return {entry.path: entry.location for entry in entries if isinstance(entry, Found)}


def _holding_back(moving: set[str], corpus: Corpus, served: Corpus | None) -> Corpus:
    """Moving files stay as they were last served, or stay out if they are new."""
    moving &= {file.path for file in corpus.files}
    earlier = {d.path: d for d in served.documents if d.path in moving} if served else {}
    documents = [d for d in corpus.documents if d.path not in moving] + list(earlier.values())
    files = [
        FileReport(file.path, "loaded" if file.path in earlier else "failed", STILL_CHANGING)
        if file.path in moving
        else file
        for file in corpus.files
    ]
    return replace(corpus, documents=tuple(documents), files=tuple(files))
