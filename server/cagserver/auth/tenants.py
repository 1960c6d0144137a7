"""Who is asking. The API key alone selects the tenant."""

import hmac
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from cagserver.corpus.edition import Edition
from cagserver.documents.corpus import Corpus
from cagserver.documents.folders import Folders
from cagserver.errors import CagError, NotFound, Unauthorized, Unavailable
from cagserver.keys import key_hash
from cagserver.settings import DEFAULT_TENANT, Settings, TenantSettings
from cagserver.state import State
from cagserver.traffic import Gate

log = logging.getLogger(__name__)

_RELOADABLE = {*TenantSettings.model_fields, "tenants", "api_key"}


@dataclass(eq=False)
class Tenant:
    name: str
    settings: TenantSettings
    kv_owner: str
    gate: Gate
    key_hashes: frozenset[str] = field(default_factory=frozenset)
    edition: Edition | None = None
    trouble: str | None = None
    """Why the last reload failed."""
    unreadable_since: float | None = None
    seen: Hashable = None
    """How its files stood at the last reload."""
    read_with: TenantSettings | None = None
    locations: Mapping[str, str] = field(default_factory=dict)
    """Where each file was, when they were last read."""
    needs_retry: bool = False
    embedding_trouble: str | None = None
    """Why its passages have no vectors."""
    earlier_order: Sequence[str] = ()
    """The order of its documents when the server last ran."""

    def serving(self) -> Edition:
        if self.edition is None and self.trouble:  # which names the server's paths
            raise Unavailable(
                "The documents cannot be loaded. `cag status` tells the operator why."
            )
        if self.edition is None:
            raise Unavailable("The documents are being loaded. Try again shortly.")
        return self.edition


class Tenants:
    def __init__(
        self, settings: Settings, reread: Callable[[], Settings], state: State, admin_key: str
    ) -> None:
        self.settings = settings
        self.trouble: str | None = None
        """What is wrong with the settings as they were last read."""
        self._reread = reread
        self._had_file = False
        self._state = state
        self._admin_key = admin_key
        self._by_name: dict[str, Tenant] = {}
        self._by_key_hash: dict[str, Tenant] = {}
        self._configure(settings)

    @property
    def need_no_key(self) -> bool:
        return not self.settings.tenants and self.settings.api_key is None

    def __iter__(self) -> Iterator[Tenant]:
        return iter(list(self._by_name.values()))

    def named(self, name: str | None) -> list[Tenant]:
        """One tenant, or all of them."""
        if name is not None and name not in self._by_name:
            raise NotFound(f"There is no tenant {name!r}. There are: {', '.join(self._by_name)}.")
        return list(self) if name is None else [self._by_name[name]]

    def authenticate(self, key: str | None) -> Tenant:
        if self.need_no_key:
            return self._by_name[DEFAULT_TENANT]
        if not key:
            raise Unauthorized("An API key is needed. Send it as 'Authorization: Bearer KEY'.")
        if (tenant := self._by_key_hash.get(key_hash(key))) is None:
            raise Unauthorized("This API key is not valid. Ask the operator for a current one.")
        return tenant

    def folders(self, tenant: Tenant) -> Folders:
        conversions = self._state.tenant_folder(tenant.name) / "conversions"
        return Folders.of(tenant.settings, self.settings, conversions)

    def remember_order(self, tenant: Tenant, corpus: Corpus) -> None:
        self._state.remember(_order_note(tenant.name), [each.digest for each in corpus.documents])

    def erase_departed(self) -> None:
        self._state.forget_tenants_but(self._by_name)

    def reconfigure(self) -> list[Tenant]:
        """Read the settings again. Returns the tenants that are gone."""
        try:
            read = self._reread()
            changes = {name: value for name, value in read if value != getattr(self.settings, name)}
            reloadable = {name: changes.pop(name) for name in changes.keys() & _RELOADABLE}
            gone = self._configure(self.settings.model_copy(update=reloadable))
        except CagError as error:
            self.trouble = f"The last good settings still apply. {error}"
            gone = []
        else:
            self.trouble = f"Restart to apply: {', '.join(sorted(changes))}." if changes else None
        if self.trouble:
            log.error("%s", self.trouble)
        return gone

    def _configure(self, settings: Settings) -> list[Tenant]:
        """Apply keys and settings at once, or not at all. Returns the tenants that are gone.

        A tenant that was given both other folders and new keys is replaced: those keys must not
        open the old documents, not even until the reload ends.
        """
        self._state.note_tenancy(bool(settings.tenants))
        has_file = settings.config is not None and settings.config.exists()
        if self._had_file and not has_file:
            raise CagError(f"{settings.config} is gone. Restore it, or restart to do without it.")
        self._had_file = has_file
        wanted = settings.resolved_tenants()
        hashes = self._checked_hashes(settings, wanted)
        before, self._by_name = self._by_name, {}
        for name, options in wanted.items():
            limits = (options.max_concurrent or 1, options.max_queue)
            tenant = before.get(name)
            if tenant is None or (
                set(tenant.settings.kb) - set(options.kb) and hashes[name] - tenant.key_hashes
            ):
                # Servers with one admin key agree on the owner, and so share a vLLM's warmth.
                owner = hmac.new(self._admin_key.encode(), name.encode(), "sha256").hexdigest()
                tenant = Tenant(name, options, owner, Gate(*limits))
                tenant.earlier_order = self._state.recall(_order_note(name)) or ()
            elif tenant.gate.limits != limits:
                tenant.gate = Gate(*limits)
            tenant.settings, tenant.key_hashes = options, hashes[name]
            self._by_name[name] = tenant
        self._by_key_hash = {each: tenant for tenant in self for each in tenant.key_hashes}
        self.settings = settings
        return [tenant for name, tenant in before.items() if self._by_name.get(name) is not tenant]

    def _checked_hashes(
        self, settings: Settings, wanted: dict[str, TenantSettings]
    ) -> dict[str, frozenset[str]]:
        hashes = {name: frozenset(map(str.lower, table.keys)) for name, table in wanted.items()}
        if not settings.tenants and settings.api_key:
            hashes[DEFAULT_TENANT] = frozenset([key_hash(settings.api_key.get_secret_value())])
        elif not settings.tenants and not self.need_no_key:
            raise CagError("The API key is gone from the settings. Restore it, or restart.")
        holders = {key_hash(self._admin_key): "the admin"}
        if settings.metrics_key:
            holders[key_hash(settings.metrics_key.get_secret_value())] = "the metrics reader"
        for name, own in hashes.items():
            for each in own:
                if holder := holders.get(each):
                    raise CagError(
                        f"Tenant {name} has the same key as {holder}. Make one with `cag key new`."
                    )
                holders[each] = f"tenant {name}"
        return hashes


def _order_note(tenant: str) -> str:
    return f"tenants/{tenant}/order"
