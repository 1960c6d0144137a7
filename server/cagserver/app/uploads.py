"""An editor's uploads: tried, stored in the records, and live before the reply."""

import asyncio
import contextlib
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from cagserver.app.service import Service
from cagserver.auth.principals import Principal
from cagserver.auth.tenants import Tenant
from cagserver.documents import Selection
from cagserver.documents.filetypes import suffix_of
from cagserver.documents.ocr.jobs import OcrQueue
from cagserver.documents.reader import read
from cagserver.documents.walk import name_judge
from cagserver.errors import BadRequest, CagError, NotFound, TooLarge, Unavailable
from cagserver.state import write_private

_LONGEST_NAME = 200
"""In bytes."""
_NOT_IN_A_NAME = re.compile(r"[/\\\x00-\x1f\x7f-\x9f\u2028\u2029\ufffd]")
_NOT_LIVE = "The change is stored, but not live yet. `cag status` tells the operator why."
_OTHERS_UNREADABLE = "The other documents cannot be read, so nothing was changed."
_AT_ONCE = 3
_places: WeakKeyDictionary[Tenant, dict[str, asyncio.Semaphore]] = WeakKeyDictionary()
"""OCR takes minutes, so each tenant's scans wait for places of their own."""


class UnreadableUpload(BadRequest):
    status = 422
    code = "unreadable_document"


@dataclass(frozen=True)
class Uploaded:
    path: str
    status: str
    tokens: int
    reason: str | None
    replaced: bool
    corpus: str


@dataclass(frozen=True)
class Deleted:
    path: str
    corpus: str | None
    """None if no document is left."""
    deleted: bool = True


def checked_name(principal: Principal, name: str) -> str:
    """Needs no body, so that a mistake is refused before one is sent."""
    tenant, name = principal.current_tenant("editor"), _file_name(name)
    if verdict := name_judge(tenant.folders.selection, _prefix(tenant))(name):
        raise UnreadableUpload(f"A file of this name would not be read: {verdict[1]}.")
    return name


async def upload(service: Service, principal: Principal, name: str, content: bytes) -> Uploaded:
    name, tenant = checked_name(principal, name), principal.current_tenant("editor")
    loader = service.running().loaders.of(tenant)
    async with service.connectors.trial_folder(tenant.name) as folder:
        await _require_room(service, tenant, name, len(content))
        async with _place(tenant, "files"):
            await asyncio.to_thread(_keep, folder / "files" / name, content)
            await asyncio.to_thread(_try_reading, tenant, folder, name, scans := OcrQueue())
        if scans:
            async with _place(tenant, "scans"):
                await asyncio.to_thread(_try_reading, tenant, folder, name, None)
        async with service.connectors.upload_locks[tenant.name]:
            await _require_room(service, tenant, name, len(content))  # others may have come since
            replaced = await _store(service, principal, folder, name, content)
    edition, path = loader.serving(), _prefix(tenant) + name
    for file in edition.tokenized.files():
        if file.path == path:
            version = edition.corpus.version
            return Uploaded(path, file.status, file.tokens, file.reason, replaced, version)
    raise Unavailable(_NOT_LIVE)


async def delete(service: Service, principal: Principal, name: str) -> Deleted:
    name, tenant = _file_name(name), principal.current_tenant("editor")
    loader = service.running().loaders.of(tenant)
    async with service.connectors.upload_locks[tenant.name]:
        principal.current_tenant("editor")
        was_there = await service.connectors.uploads.delete(tenant.name, name)
        if not was_there:
            raise NotFound("No upload has this name. /v1/documents lists them, under uploads/.")
        await _go_live(service, tenant)
    corpus, path = loader.edition.corpus if loader.edition else None, _prefix(tenant) + name
    if corpus is None:  # so that no new corpus may have set it off
        await service.running().eraser.erase(tenant.name, "outdated_answers")
    if corpus and any(document.path == path for document in corpus.documents):
        raise Unavailable(_NOT_LIVE)
    return Deleted(path, corpus.version if corpus else None)


async def _store(
    service: Service, principal: Principal, folder: Path, name: str, content: bytes
) -> bool:
    """Takes it back if it cannot go live. Returns whether it replaced an upload."""
    tenant = principal.current_tenant("editor")
    store, loader = service.connectors.uploads, service.running().loaders.of(tenant)
    if loader.serves_unread_folders:  # trying it would take the file that it replaces out of use
        await loader.load("retry", with_grace=True)
    if loader.serves_unread_folders:
        raise Unavailable(_OTHERS_UNREADABLE)
    earlier = await store.get(tenant.name, name)
    principal.current_tenant("editor")
    await store.put(tenant.name, name, content)
    await asyncio.to_thread(_reuse_conversions, tenant, folder)
    await _go_live(service, tenant)
    is_live = loader.edition and _prefix(tenant) + name in loader.edition.tokenized.by_path
    if loader.trouble and not is_live:
        principal.current_tenant("editor")
        if earlier is None:
            await store.delete(tenant.name, name)
        else:
            await store.put(tenant.name, name, earlier)
        is_folder_gone = loader.unreadable_since is not None
        await _go_live(service, tenant)
        if is_folder_gone:
            raise Unavailable(_OTHERS_UNREADABLE)
        raise CagError(
            "The documents cannot be loaded with this file, so nothing was changed. They may "
            "have outgrown full mode or max_files. The server's log tells the operator why.",
            status=409,
            code="corpus_too_large",
        )
    return earlier is not None


def _file_name(name: str) -> str:
    """macOS spells an accent as two characters, and other systems as one."""
    name = unicodedata.normalize("NFC", name)
    if _NOT_IN_A_NAME.search(name) or name != name.strip() or name[:1] in ("", "."):
        raise BadRequest(
            "An upload's name is one file name in UTF-8, such as leave.pdf: "
            "without slashes or control characters, and not starting with a dot.",
            param="name",
        )
    if len(name.encode()) > _LONGEST_NAME:
        raise BadRequest(f"The name is over {_LONGEST_NAME} bytes. Shorten it.", param="name")
    return name


def _prefix(tenant: Tenant) -> str:
    return tenant.folders.selection.roots()[-1].prefix


async def _require_room(service: Service, tenant: Tenant, name: str, size: int) -> None:
    stored = await service.connectors.uploads.listing(tenant.name)
    others = sum(upload.size for other, upload in stored.items() if other != name)
    if others + size > (most := service.settings.max_source_bytes):
        raise TooLarge(
            f"The uploads would be over {most:,} bytes. Delete some, or raise max_source_bytes."
        )


def _place(tenant: Tenant, kind: str) -> asyncio.Semaphore:
    return _places.setdefault(tenant, {}).setdefault(kind, asyncio.Semaphore(_AT_ONCE))


def _keep(file: Path, content: bytes) -> None:
    try:
        write_private(file, content)
    except OSError as error:
        raise Unavailable(f"The server cannot keep the file: {error.strerror}.") from None


def _try_reading(tenant: Tenant, folder: Path, name: str, scans: OcrQueue | None) -> None:
    """What needs OCR is left in `scans`, if that is given."""
    # Naming the suffix admits a type that is read only on request. Patterns heed case.
    alone = Selection((folder / "files",), include=("*", f"*{suffix_of(name)}"))
    corpus = read(alone, tenant.folders.limits, folder / "conversions", scans)
    if not (corpus.documents or scans):
        reason = corpus.files[0].reason
        raise UnreadableUpload(f"The file cannot be read, so nothing was changed: {reason}.")


def _reuse_conversions(tenant: Tenant, folder: Path) -> None:
    """Or the file would be converted a second time."""
    if kept := tenant.folders.conversions:
        with contextlib.suppress(OSError):
            for entry in (folder / "conversions").iterdir():
                kept.mkdir(mode=0o700, exist_ok=True)
                entry.replace(kept / entry.name)


async def _go_live(service: Service, tenant: Tenant) -> None:
    follower = service.running().loaders.follower_of(tenant)
    if not await service.connectors.sync_uploads(tenant.name):
        raise Unavailable(_NOT_LIVE)
    await follower.catch_up()
