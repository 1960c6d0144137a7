"""The tenants and their keys. New settings apply at once, whatever any loader is doing."""

import hmac
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cagserver.auth.groups import Grant, Person, grants_of
from cagserver.auth.pacing import PublicPacer
from cagserver.documents.folders import Folders
from cagserver.errors import CagError, NotFound, explained
from cagserver.keys import KeyEntry, TenantRole, key_hash
from cagserver.remotes import Remote
from cagserver.settings import DEFAULT_TENANT, WHO_IS_LET_IN, Settings, TenantSettings
from cagserver.state import State
from cagserver.tasks.traffic import Gate

log = logging.getLogger(__name__)

_RELOADABLE = {*TenantSettings.model_fields, "tenants", "api_key", "sign_in", "sign_in_secret"}
_PUBLIC_QUEUE = 8
"""Public answers that may wait, for each that may run."""

Keys = dict[str | None, KeyEntry]
"""By their hashes."""


@dataclass(frozen=True)
class _Configuration:
    settings: TenantSettings
    folders: Folders
    gate: Gate
    public_gate: Gate
    keys: Keys
    grants: frozenset[Grant]
    needs_no_key: bool

    @property
    def let_in(self) -> set[object]:
        return {*self.grants, *((entry.hash, entry.role) for entry in self.keys.values())}


@dataclass(eq=False)
class Tenant:
    """An identity. Its configuration is replaced whole, and only by `Tenants`."""

    name: str
    kv_owner: str
    configuration: _Configuration
    is_removed: bool = False
    pacer: PublicPacer = field(default_factory=PublicPacer)

    @property
    def settings(self) -> TenantSettings:
        return self.configuration.settings

    @property
    def folders(self) -> Folders:
        return self.configuration.folders

    @property
    def gate(self) -> Gate:
        return self.configuration.gate

    def gate_for(self, is_public: bool) -> Gate:
        """Public keys have places of their own, and take none of the staff's."""
        return self.configuration.public_gate if is_public else self.configuration.gate

    def key(self, hashed_key: str | None) -> KeyEntry | None:
        return self.configuration.keys.get(hashed_key)

    def role_of(self, caller: KeyEntry | Person | None) -> TenantRole | None:
        """By the settings as they are now. None if it is not let in."""
        if self.is_removed:
            return None
        if caller is None:
            return "reader" if self.configuration.needs_no_key else None
        if isinstance(caller, Person):
            roles = {grant.role for grant in caller.grants & self.configuration.grants}
            if not (roles and caller.is_current):
                return None
            return "editor" if "editor" in roles else "reader"
        entry = self.key(caller.hash)
        return entry.role if entry and time.time() <= entry.valid_until else None


FoldersInUse = Callable[[Tenant], Iterable[Path | Remote]]
"""Those whose documents it serves, or is about to. They lag behind its settings."""


class Tenants:
    def __init__(
        self, settings: Settings, reread: Callable[[], Settings], state: State, admin_key: str
    ) -> None:
        self.settings = settings
        self.trouble: str | None = None
        """What is wrong with the settings as they were last read."""
        self.are_current = True
        """False while the settings cannot be read, and the last good ones apply."""
        self.need_no_key = True
        """Once false it stays so, or removing the last key would let everyone in."""
        self.origins: frozenset[str] = frozenset()
        """Every site that may call the API with some key."""
        self.grants: frozenset[Grant] = frozenset()
        self.withdrawn: set[Grant] = set()
        """Grants that were removed, until the sessions that rested on them are deleted."""
        self.on_change: Callable[[], None] = lambda: None
        self._reread = reread
        self._had_file = False
        self._state = state
        self._admin_key = admin_key
        self._operators: dict[str | None, Literal["admin", "metrics"]] = {}
        if settings.metrics_key:
            self._operators[key_hash(settings.metrics_key.get_secret_value())] = "metrics"
        self._operators[key_hash(admin_key)] = "admin"
        self._by_name: dict[str, Tenant] = {}
        self._by_key_hash: dict[str | None, Tenant] = {}
        self._configure(settings, lambda tenant: ())

    @property
    def advice(self) -> str | None:
        """Neither is refused, as the last group or the provider must be removable."""
        if self.settings.sign_in and not self.grants:
            return "Nobody can sign in. Name groups in groups, editor_groups or admin_groups."
        has_groups = any(each.settings.groups or each.settings.editor_groups for each in self)
        if has_groups and not self.settings.sign_in:
            return "groups and editor_groups do nothing without [sign_in]."
        return None

    def __iter__(self) -> Iterator[Tenant]:
        return iter(list(self._by_name.values()))

    def get(self, name: str) -> Tenant | None:
        return self._by_name.get(name)

    def named(self, name: str | None) -> list[Tenant]:
        """One tenant, or all of them."""
        if name is not None and name not in self._by_name:
            raise NotFound(f"There is no tenant {name!r}. There are: {', '.join(self._by_name)}.")
        return list(self) if name is None else [self._by_name[name]]

    def opened_by(self, hashed_key: str | None) -> Tenant | None:
        if self.need_no_key:
            return self._by_name[DEFAULT_TENANT]
        return self._by_key_hash.get(hashed_key)

    def operator_role(self, hashed_key: str | None) -> Literal["admin", "metrics"] | None:
        return self._operators.get(hashed_key)

    def kv_owner(self, name: str) -> str:
        """Servers with one admin key agree on it, and so share a vLLM's warmth."""
        return hmac.new(self._admin_key.encode(), name.encode(), "sha256").hexdigest()

    def reconfigure(self, in_use: FoldersInUse) -> bool:
        """Read the settings again. False if the last good ones still apply."""
        before, self.are_current = self.trouble, False
        try:
            read = self._reread()
            changes = {name: value for name, value in read if value != getattr(self.settings, name)}
            reloadable = {name: changes.pop(name) for name in changes.keys() & _RELOADABLE}
            self._configure(self.settings.model_copy(update=reloadable), in_use)
        except Exception as error:
            self.trouble = f"The last good settings still apply. {explained(error)}"
        else:
            self.trouble = f"Restart to apply: {', '.join(sorted(changes))}." if changes else None
            self.are_current = True
        if self.trouble and self.trouble != before:
            log.error("%s", self.trouble)
        return self.are_current

    def _configure(self, settings: Settings, in_use: FoldersInUse) -> None:
        """Apply keys and settings at once, or not at all. Nothing here needs to write a file."""
        if not settings.tenants:
            if self.settings.tenants:
                raise CagError("No tenant is left in the settings. Restore cag.toml, or restart.")
            self._state.refuse_if_it_served_tenants()
        has_file = settings.config is not None and settings.config.exists()
        if self._had_file and not has_file:
            raise CagError(f"{settings.config} is gone. Restore it, or restart to do without it.")
        self._had_file = has_file
        wanted = settings.resolved_tenants()
        keys = self._checked_keys(settings)
        self.need_no_key &= not _is_guarded(settings)
        grants = grants_of(settings)
        self.withdrawn |= self.grants - grants
        self.grants = grants
        before = self._by_name
        self._by_name = {
            name: self._configured(name, options, keys[name], settings, in_use)
            for name, options in wanted.items()
        }
        for name, tenant in before.items():
            tenant.is_removed = self._by_name.get(name) is not tenant
        self._by_key_hash = {key: self._by_name[name] for name in keys for key in keys[name]}
        entries = (entry for own in keys.values() for entry in own.values())
        self.origins = frozenset(settings.cors_origins).union(*(each.origins for each in entries))
        self.settings = settings
        self.on_change()

    def _configured(
        self,
        name: str,
        options: TenantSettings,
        keys: Keys,
        settings: Settings,
        in_use: FoldersInUse,
    ) -> Tenant:
        tenant = self._by_name.get(name)
        gates = (tenant.gate, tenant.gate_for(is_public=True)) if tenant else (None, None)
        gate = _gate(gates[0], options.max_concurrent or 1, options.max_queue)
        public = _gate(gates[1], options.max_public, _PUBLIC_QUEUE * options.max_public)
        kept = self._state.conversions_folder(name), self._state.mirrors_folder(name)
        folders = Folders.of(options, settings, *kept)
        grants = frozenset(grant for grant in self.grants if grant.tenant == name)
        configuration = _Configuration(
            options, folders, gate, public, keys, grants, self.need_no_key
        )
        # New keys or groups must not open folders that it had before them, even for a moment.
        if tenant is None or (
            source_ids([*tenant.settings.kb, *in_use(tenant)]) - source_ids(options.kb)
            and configuration.let_in - tenant.configuration.let_in
        ):
            return Tenant(name, self.kv_owner(name), configuration)
        tenant.configuration = configuration
        return tenant

    def _checked_keys(self, settings: Settings) -> dict[str, Keys]:
        """Of each tenant."""
        for name in WHO_IS_LET_IN:
            if settings.tenants and getattr(settings, name):
                raise CagError(
                    f"With tenants, each has its own. Move `{name}` to a tenant's table."
                )
        listed = {name: each.keys for name, each in settings.resolved_tenants().items()}
        keys = {name: _by_hash(name, entries) for name, entries in listed.items()}
        if settings.api_key and not settings.tenants:
            hashed = key_hash(settings.api_key.get_secret_value())
            # Commands send `api_key`, so it may be a listed key, whose role and limits then stand.
            keys[DEFAULT_TENANT].setdefault(hashed, KeyEntry(hash=hashed, name="api_key"))
        elif self.settings.api_key and not _is_guarded(settings):
            raise CagError("The API key is gone from the settings. Restore it, or restart.")
        titles = {"admin": "the admin", "metrics": "the metrics reader"}
        holders = {key: titles[role] for key, role in self._operators.items()}
        for name, own in keys.items():
            for each in own:
                if holder := holders.get(each):
                    raise CagError(
                        f"Tenant {name} has the same key as {holder}. Make one with `cag key new`."
                    )
                holders[each] = f"tenant {name}"
        return keys


def source_ids(entries: Iterable[Path | Remote]) -> set[Path | str]:
    """A URL with a new password or token is the same source, as is a folder given in full."""
    return {entry.id if isinstance(entry, Remote) else entry.absolute() for entry in entries}


def _is_guarded(settings: Settings) -> bool:
    return bool(settings.tenants or settings.api_key or settings.keys or settings.sign_in)


def _gate(present: Gate | None, running: int, waiting: int) -> Gate:
    return present if present and present.limits == (running, waiting) else Gate(running, waiting)


def _by_hash(tenant: str, entries: Iterable[KeyEntry]) -> Keys:
    keys: Keys = {}
    for place, entry in enumerate(entries, 1):
        if keys.setdefault(entry.hash, entry) != entry:
            raise CagError(f"Key {place} of tenant {tenant} is listed twice. Remove one entry.")
    return keys
