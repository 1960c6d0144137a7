"""A tenant's files and their history, also while none is served. For those who look after them."""

import re
from dataclasses import dataclass, replace
from heapq import nlargest
from typing import Literal

from cagserver.app.service import Service
from cagserver.auth.principals import Principal, Role
from cagserver.auth.tenants import Tenant
from cagserver.connectors.syncer import SyncStatus
from cagserver.corpus.edition import revision_of
from cagserver.corpus.fallback import LEFT_OUT
from cagserver.corpus.loader import Loader
from cagserver.corpus.reports import Change, Setback
from cagserver.documents.corpus import FileReport
from cagserver.documents.folders import STILL_CHANGING
from cagserver.documents.ocr.scans import WAITING
from cagserver.documents.walk import is_withheld
from cagserver.models.files import public_name
from cagserver.remotes import Remote
from cagserver.settings import Mode

Fate = Literal["failed", "left_out", "changing", "doubtful", "pending", "ocr", "loaded", "ignored"]

_ONLY_OCR = re.compile(r"[^;]* read by OCR")
_PUBLIC_WORDS: dict[Setback, str] = {
    "too_large": "The documents have outgrown full mode. Remove some, or tell the operator.",
    "folder_gone": "A folder of documents is missing or empty.",
    "not_loaded": "The documents cannot be loaded. `cag status` tells the operator why.",
    "not_warm": "The model could not read the documents in advance.",
}
_CANNOT_SYNC = "`cag status` tells the operator why."
_POLL_SECONDS, _POLL_SECONDS_AT_A_RATE = 2, 30


@dataclass(frozen=True)
class ListedFile:
    path: str
    fate: Fate
    tokens: int
    """0 unless it is served."""
    reason: str | None


@dataclass
class Library:
    tenant: str
    role: Role
    model: str
    window: int
    revision: str
    documents: list[ListedFile] | None
    """None if the caller knows this revision."""
    trouble: str | None
    setback: Setback | None
    grace_seconds: float | None
    """How much longer the text of a missing folder answers."""
    is_loading: bool
    is_watched: bool
    changed_at: float | None
    uploads: str
    """What the paths of uploads begin with."""
    largest_upload: int
    syncs: list[SyncStatus]
    """Only for editors and the operator."""
    poll_seconds: int
    """How often to ask again. Each request counts against a key's rate."""
    corpus: str | None = None
    mode: Mode | None = None
    reason: str | None = None
    tokens: int = 0


def fate_of(file: FileReport) -> Fate:
    """Finer than its status. A loaded file's reason may be a loss, a doubt or a mere note."""
    if file.reason in LEFT_OUT:
        return "left_out"
    if file.reason == STILL_CHANGING:
        return "changing"
    if file.status != "loaded" or not file.reason:
        return file.status
    if WAITING in file.reason:
        return "pending"
    return "ocr" if _ONLY_OCR.fullmatch(file.reason) else "doubtful"


def of_tenant(service: Service, tenant: Tenant, known: str | None) -> Library:
    """For the operator."""
    running, settings = service.running(), service.settings
    loader = running.loaders.of(tenant)
    edition, latest = loader.edition, loader.history.latest
    revision = edition.tokenized.revision if edition else revision_of(loader.corpus)
    syncs = service.connectors.statuses(tenant.name)
    uploads = tenant.folders.selection.roots()[-1]
    library = Library(
        tenant.name,
        "admin",
        public_name(running.runtime.model),
        running.runtime.engine.window,
        revision,
        None if revision == known else _files(loader),
        loader.trouble,
        loader.setback,
        loader.grace_seconds,
        loader.lock.locked(),
        settings.watch,
        latest.at if latest else None,
        uploads.prefix,
        min(settings.max_upload_bytes, settings.max_file_bytes),
        [each for each in syncs if each.error or each.source != str(uploads.entry)],
        _POLL_SECONDS,
    )
    if edition:
        library.corpus, library.tokens = edition.corpus.version, edition.tokenized.tokens
        library.mode, library.reason = edition.placement.mode, edition.placement.public_reason
    return library


def own(service: Service, principal: Principal, known: str | None) -> Library:
    """Without the errors' own words, which may name the server's paths or another tenant."""
    tenant = principal.current_tenant()
    library = of_tenant(service, tenant, known)
    names = {str(entry): entry.name for entry in tenant.settings.kb if isinstance(entry, Remote)}
    syncs = [
        replace(
            each,
            source=names.get(each.source, each.source),
            error=each.error and _CANNOT_SYNC,
            delay=each.delay and "It is still syncing.",
        )
        for each in library.syncs
        if principal.role == "editor"
    ]
    library.role, library.syncs = principal.role, syncs
    library.trouble = library.setback and _PUBLIC_WORDS[library.setback]
    if principal.key and principal.key.is_limited:
        library.poll_seconds = _POLL_SECONDS_AT_A_RATE
    return library


def changes(service: Service, tenants: list[Tenant], limit: int) -> list[Change]:
    """The latest first."""
    loaders = service.running().loaders
    every = (change for tenant in tenants for change in loaders.of(tenant).history.changes)
    return nlargest(limit, every, key=lambda change: change.at)


def own_changes(service: Service, principal: Principal, limit: int) -> list[Change]:
    return [
        replace(change, error=change.setback and _PUBLIC_WORDS[change.setback])
        for change in changes(service, [principal.current_tenant("editor")], limit)
    ]


def _files(loader: Loader) -> list[ListedFile]:
    served = loader.edition.tokenized.files() if loader.edition else ()
    tokens = {file.path: file.tokens for file in served}
    return [
        ListedFile(file.path, fate_of(file), tokens.get(file.path, 0), file.reason)
        for file in loader.corpus.files
        if not is_withheld(file.status, file.reason)
    ]
