"""What a reload did, and the history of the loads that changed something."""

import logging
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from cagserver.corpus.edition import Edition
from cagserver.documents.corpus import Corpus, FileReport
from cagserver.settings import Mode

log = logging.getLogger(__name__)

Cause = Literal["start", "watcher", "reload", "sync", "settings", "ocr", "retry"]
"""What began a load. An upload is a sync."""
Setback = Literal["too_large", "folder_gone", "not_loaded", "not_warm"]
"""The kind of a load's error, which a tenant may know. Its words may name the server's paths."""

_CHANGES_KEPT = 100
_NAMES_KEPT = 20


@dataclass(frozen=True)
class Change:
    at: float
    """When it went live."""
    tenant: str
    cause: Cause
    corpus: str | None
    counts: dict[str, int]
    """Of the four lists, which hold only their first names."""
    added: list[str]
    changed: list[str]
    removed: list[str]
    newly_failed: list[FileReport]
    error: str | None
    setback: Setback | None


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
    """A file that is still there, and has turned unreadable, is in `newly_failed`."""
    failed: list[FileReport] = field(default_factory=list)
    newly_failed: list[FileReport] = field(default_factory=list)
    error: str | None = None
    sync_errors: list[str] = field(default_factory=list)
    earlier_change: Change | None = None
    """The last before this reload. The watcher is often first."""

    def compare(self, before: Corpus, after: Corpus, edition: Edition | None) -> None:
        was, now = ({d.path: d.digest for d in each.documents} for each in (before, after))
        self.failed = [file for file in after.files if file.status == "failed"]
        known = set(before.files)
        self.newly_failed = [file for file in self.failed if file not in known]
        rescanned = was.keys() & {file.path for file in after.files if file.status == "pending"}
        edited = {path for path in now.keys() & was.keys() if now[path] != was[path]}
        self.added = sorted(now.keys() - was.keys())
        self.changed = sorted(edited | rescanned)
        self.removed = sorted(was.keys() - now.keys() - rescanned - {f.path for f in self.failed})
        if edition:
            self.corpus, self.mode = edition.corpus.version, edition.placement.mode
            self.tokens = edition.tokenized.tokens


@dataclass
class ReloadReport:
    tenants: list[TenantReload]
    seconds: float
    settings_error: str | None = None

    @property
    def errors(self) -> list[str]:
        of_tenants = (error for each in self.tenants for error in (*each.sync_errors, each.error))
        return [error for error in (self.settings_error, *of_tenants) if error]


class History:
    """One tenant's, in memory. It names deleted files, so it is not stored."""

    def __init__(self) -> None:
        self.changes: deque[Change] = deque(maxlen=_CHANGES_KEPT)
        """The latest first."""

    @property
    def latest(self) -> Change | None:
        return self.changes[0] if self.changes else None

    def note(self, report: TenantReload, cause: Cause, setback: Setback | None) -> None:
        """Only a load that changed a file, or began or ended an error."""
        kinds = ("added", "changed", "removed", "newly_failed")
        counts = {kind: len(getattr(report, kind)) for kind in kinds}
        if not any(counts.values()) and report.error == (self.latest and self.latest.error):
            return
        names = {kind: getattr(report, kind)[:_NAMES_KEPT] for kind in kinds}
        about = time.time(), report.name, cause, report.corpus, counts
        self.changes.appendleft(Change(*about, **names, error=report.error, setback=setback))


def log_load(report: TenantReload, old: Edition | None, new: Edition | None) -> None:
    if report.error:
        log.error("Cannot load the documents of %s. %s", report.name, report.error)
    if new is None:
        return
    known = set(old.corpus.files) if old else set()
    for file in new.corpus.files:
        if file.status in ("loaded", "failed") and file.reason and file not in known:
            loss = "Not loaded" if file.status == "failed" else "Loaded, but"
            log.warning("%s: %s/%s: %s", loss, report.name, file.path, file.reason)
    if not old or old.corpus.version != new.corpus.version:
        why = new.placement.mode, new.placement.reason
        log.info("%s serves corpus %s in %s mode: %s.", report.name, report.corpus, *why)
