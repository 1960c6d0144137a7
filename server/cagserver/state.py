"""The state folder: private to its owner, and never a source of documents."""

import contextlib
import json
import logging
import secrets
import shutil
import socket
from itertools import chain
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from filelock import FileLock, Timeout

from cagserver.errors import CagError, Unavailable
from cagserver.keys import is_sendable, new_key

FORMAT = 1
_CLAIM_SECONDS = 3
"""A server that has just been stopped takes a moment to let go."""
log = logging.getLogger(__name__)


def write_private(path: Path, content: bytes) -> None:
    """Replace a file all at once, with one that only its owner can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=path.parent, prefix=".", suffix=".tmp", delete=False) as file:
        try:
            file.write(content)
            file.flush()
            Path(file.name).replace(path)
        finally:
            Path(file.name).unlink(missing_ok=True)


def erase_folder(folder: Path) -> None:
    try:
        while folder.exists():  # `rmtree` stops at a file that another thread has just deleted
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(folder)
    except OSError as error:
        raise Unavailable(f"Cannot delete {folder}: {error.strerror}.") from None


class State:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.admin_key_file = self.folder / "admin.key"
        self._tenants_marker = self.folder / "served-tenants"
        self._lock = FileLock(self.folder / "server.lock", mode=0o600, thread_local=False)

    def claim(self) -> None:
        """Create the folder, and keep other servers out until `release` or this process's end."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock_out_others()
            if not (self.folder / ".gitignore").exists():
                write_private(self.folder / ".gitignore", b"*\n")
            if not self.admin_key_file.exists():
                write_private(self.admin_key_file, new_key().encode())
            self.admin_key()
        except OSError as error:
            raise CagError(
                f"Cannot use the state folder {self.folder}: {error.strerror}. "
                "Choose another with --state-dir."
            ) from None

    def release(self) -> None:
        self._lock.release()

    def _lock_out_others(self) -> None:
        """Each server erases what its own tenants and documents do not need."""
        try:
            self._lock.acquire(timeout=_CLAIM_SECONDS)
        except Timeout:
            where = f" at {address}" if (address := self.recall("address")) else ""
            raise CagError(
                f"The state folder {self.folder} is already in use by a server{where}. "
                "Stop that one, or give this one its own with --state-dir."
            ) from None
        except OSError as error:  # a read-only folder, or a file system without locks
            log.warning(
                "Cannot lock %s: %s. Run only one server on it.", self.folder, error.strerror
            )

    def admin_key(self) -> str:
        key = self.admin_key_file.read_text("utf-8-sig", errors="replace").strip()
        if not is_sendable(key):
            raise CagError(
                f"{self.admin_key_file} holds no usable key. Delete it to get a new one."
            )
        return key

    def note_tenancy(self) -> None:
        """A lost `cag.toml` must not turn the tenants' folders into one corpus, open to all."""
        try:
            if not self._tenants_marker.exists():
                write_private(self._tenants_marker, b"")
        except OSError as error:
            raise Unavailable(f"Cannot write to {self.folder}: {error.strerror}.") from None

    @property
    def has_served_tenants(self) -> bool:
        return self._tenants_marker.exists()

    def refuse_if_it_served_tenants(self) -> None:
        if self.has_served_tenants:
            raise CagError(
                "This state folder has served tenants, but none is configured. Restore cag.toml "
                f"or pass --config; to serve without tenants, delete {self._tenants_marker}."
            )

    def server_id(self, shares_a_database: bool) -> str:
        """Each of those that share one has files and KV of its own to erase."""
        if not shares_a_database:
            return ""
        if not self.recall("server-id"):
            self.remember("server-id", secrets.token_hex(16))
        return str(self.recall("server-id") or socket.gethostname())

    def tenant_folder(self, tenant: str) -> Path:
        return self.folder / "tenants" / tenant

    def conversions_folder(self, tenant: str) -> Path:
        return self.tenant_folder(tenant) / "conversions"

    def mirrors_folder(self, tenant: str) -> Path:
        return self.tenant_folder(tenant) / "mirrors"

    def stored_tenants(self) -> list[str]:
        """Only what we made: the operator may have chosen a folder that holds other things."""
        ours = (self.folder.glob(f"tenants/*/{name}") for name in ("order.json", "vectors.sqlite"))
        conversions = (entry.parent for entry in self.folder.glob("tenants/*/conversions/*.entry"))
        mirrors = (note.parents[1] for note in self.folder.glob("tenants/*/mirrors/*/sync.json"))
        return sorted({path.parent.name for path in chain(*ours, conversions, mirrors)})

    def erase_conversions(self, tenant: str) -> None:
        erase_folder(self.conversions_folder(tenant))

    def erase_tenant(self, tenant: str) -> None:
        if tenant in self.stored_tenants():
            erase_folder(self.tenant_folder(tenant))

    def recall_order(self, tenant: str) -> list[str]:
        return list(self.recall(f"tenants/{tenant}/order") or ())

    def remember_order(self, tenant: str, digests: list[str]) -> None:
        self.remember(f"tenants/{tenant}/order", digests)

    def recall(self, name: str) -> Any:
        """A note from an earlier run. None if it is missing, damaged or of another format."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            note = json.loads((self.folder / f"{name}.json").read_bytes())
            return note["value"] if note["format"] == FORMAT else None
        return None

    def remember(self, name: str, value: Any) -> None:
        note = json.dumps({"format": FORMAT, "value": value})
        try:
            write_private(self.folder / f"{name}.json", note.encode())
        except OSError as error:
            log.warning("Cannot write to %s: %s.", self.folder, error.strerror)
