"""The next state of a mirror. It is built beside the present one, and replaces it all at once.

HOME/current -> sync-1f3a…
HOME/sync-1f3a…/files/ manifest.json notes.json
"""

import contextlib
import errno
import hashlib
import json
import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from cagserver.documents.filetypes import SCANNABLE, suffix_of
from cagserver.documents.mirrors import MANIFEST, Manifest, MirroredFile
from cagserver.documents.selection import Mirror, Selection
from cagserver.documents.walk import name_judge
from cagserver.errors import Unavailable
from cagserver.settings import Settings
from cagserver.state import write_private

GENERATION = "sync-"
_NOTES = "notes-v1.json"
_FAULTS_SHOWN = 3
_BAD_NAME = (errno.EEXIST, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EILSEQ)


class SyncFailed(Unavailable):
    """The mirror stays as it was."""


@dataclass(frozen=True)
class SyncJob:
    """What to keep in one mirror."""

    mirror: Mirror
    prefix: str
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    max_files: int
    max_file_bytes: int
    max_pages: int
    max_bytes: int


def jobs_of(selection: Selection, settings: Settings) -> list[SyncJob]:
    patterns = selection.include, selection.exclude
    files = settings.max_files, settings.max_file_bytes
    whole = settings.max_pages, settings.max_source_bytes
    jobs: dict[Path, SyncJob] = {}
    for root in selection.roots():
        if isinstance(root.entry, Mirror):
            jobs.setdefault(
                root.entry.home, SyncJob(root.entry, root.prefix, *patterns, *files, *whole)
            )
    return list(jobs.values())


@dataclass
class Draft:
    """Starts empty: what the connector neither keeps nor adds is deleted by `commit`."""

    job: SyncJob
    folder: Path
    force: bool = False
    """The operator vouches for whatever the source shows."""
    faults: list[str] = field(default_factory=list)
    """What could not be brought up to date, though the rest was."""
    notes: dict[str, Any] = field(default_factory=dict)
    """The connector's own. They start as the last sync left them."""
    progress: str = ""
    """How far the connector is, for the status of a slow sync."""

    def __post_init__(self) -> None:
        job, mirror = self.job, self.job.mirror
        self.scratch = self.folder / "scratch"
        self.scratch.mkdir(mode=0o700, parents=True)
        self._judge = name_judge(Selection((), job.include, job.exclude), job.prefix)
        self._last, self._next = Manifest.of(mirror), Manifest()
        # Files are not flushed to the disk, so a power cut may have left some short.
        self.held = {
            path: file
            for path, file in self._last.files.items()
            if size_of(mirror.files / path) == file.size
        }
        with contextlib.suppress(OSError, ValueError):
            self.notes = json.loads((mirror.current / _NOTES).read_bytes())
        self._arrivals: dict[str, Path] = {}
        self._admitted_files = self._admitted_bytes = 0

    def admits(self, path: str, size: int = 0) -> bool:
        """Whether a file is worth fetching. If not, it is named with the reason."""
        if {"", ".", ".."} & set(path.split("/")):
            return False
        if verdict := self._judge(path):
            self.omit(path, *verdict)
            return False
        self._admitted_files += suffix_of(path) not in SCANNABLE  # as in a folder
        if self._admitted_files > self.job.max_files:
            raise SyncFailed(
                f"It has more than {self.job.max_files:,} files. Exclude some, or raise max_files."
            )
        return self.has_room(path, size)

    def has_room(self, path: str, size: int) -> bool:
        if size > self.job.max_file_bytes:
            self.omit(path, "failed", too_large(self.job.max_file_bytes))
            return False
        self._admitted_bytes += size
        self.require_within_limit(self._admitted_bytes)
        return True

    def require_within_limit(self, size: int) -> None:
        if size > self.job.max_bytes:
            raise SyncFailed(
                f"It holds more than {self.job.max_bytes:,} bytes. "
                "Name a part of it, exclude some, or raise max_source_bytes."
            )

    def holds(self, path: str, stamp: str) -> bool:
        return bool(stamp) and path in self.held and self.held[path].stamp == stamp

    def keep(self, path: str, url: str | None = None) -> None:
        held = self.held[path]
        self._next.files[path] = held if url is None else replace(held, url=url)

    def keep_all(self) -> bool:
        """False if the mirror is damaged, and so must be fetched again."""
        if is_whole := bool(self.held) and self.held == self._last.files:
            self._next = self._last
        return is_whole

    def add(self, path: str, content: Path, stamp: str = "", url: str = "") -> None:
        """`content` is a file in `scratch`."""
        with content.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        self._next.files[path] = MirroredFile(content.stat().st_size, digest, stamp, url)
        if path not in self.held or self.held[path].digest != digest:
            self._arrivals[path] = content

    def omit(self, path: str, status: Literal["ignored", "failed"], reason: str) -> None:
        self._next.omitted[path] = status, reason

    def fail(self, path: str, cause: str) -> None:
        """The file is still there, for all we know, so its last good copy stays."""
        self.faults.append(f"{self.job.prefix}{path}: {cause.rstrip('.')}.")
        if path in self.held:
            self.keep(path)
        else:
            self.omit(path, "failed", "cannot be fetched; `cag status` tells the operator why")

    def doubt(self, sign: str) -> None:
        """For what looks like an outage, but may be the truth."""
        if not (self.force or self.job.mirror.is_empty):
            way_out = " If that is right, run `cag reload --force`." if self.held else ""
            raise SyncFailed(sign + way_out)

    @property
    def trouble(self) -> str | None:
        more = len(self.faults) - _FAULTS_SHOWN
        shown = self.faults[:_FAULTS_SHOWN] + [f"And {more:,} more."] * (more > 0)
        return " ".join(shown) or None

    def commit(self) -> None:
        mirror, manifest = self.job.mirror, self._next
        manifest.omitted = {
            p: why for p, why in manifest.omitted.items() if p not in manifest.files
        }
        is_same = not self._arrivals and _seen_by_reader(manifest) == _seen_by_reader(self._last)
        # Beside a damaged manifest, which reads as empty, there may be files to delete.
        if is_same and mirror.files.is_dir() and (manifest.files or mirror.is_empty):
            self._write_manifest(mirror.current)
            return
        (self.folder / "files").mkdir()
        for path in list(manifest.files):
            self._place(path)
        shutil.rmtree(self.scratch)
        self._write_manifest(self.folder)
        (link := self.folder / "link").symlink_to(self.folder.name)
        link.replace(mirror.current)

    def _place(self, path: str) -> None:
        target = self.folder / "files" / path
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            os.link(self._arrivals.get(path) or self.job.mirror.files / path, target)
        except OSError as error:
            if error.errno not in _BAD_NAME:
                raise
            del self._next.files[path]
            self.omit(path, "failed", f"its name cannot be used here ({error.strerror}); rename it")

    def _write_manifest(self, folder: Path) -> None:
        write_private(folder / _NOTES, json.dumps(self.notes).encode())
        write_private(folder / MANIFEST, self._next.encoded())


def too_large(limit: int) -> str:
    return f"over the limit of {limit:,} bytes; split it or raise max_file_bytes"


def _seen_by_reader(manifest: Manifest) -> object:
    return {path: file.url for path, file in manifest.files.items()}, manifest.omitted


def size_of(file: Path) -> int | None:
    with contextlib.suppress(OSError):
        return file.stat().st_size
    return None
