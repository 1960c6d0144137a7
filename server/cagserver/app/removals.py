"""Notices that a tenant has left the settings, and hides its records from a new one of its name."""

import hashlib
import time
from functools import partial
from typing import TYPE_CHECKING

from cagserver.auth.tenants import Tenant, Tenants
from cagserver.records import removals
from cagserver.records.database import Records
from cagserver.records.removals import Removal
from cagserver.state import State

if TYPE_CHECKING:
    from sqlalchemy import Connection

_NOTE = "removals"
_NOBODY = "nobody"


class Removals:
    """They are kept in the database, so that they hold for every server. The state folder has
    those that the database has not yet taken, and the tenants of the last run."""

    def __init__(self, tenants: Tenants, state: State, records: Records) -> None:
        self._tenants, self._state, self._records = tenants, state, records
        note = state.recall(_NOTE) or {"served": {}, "unwritten": []}
        self._served: dict[str, tuple[str, float]] = note["served"]
        """Each tenant's people and `record_days`."""
        self._unwritten = frozenset(Removal(*each) for each in note["unwritten"])
        tenants.on_change = self._follow_settings
        self._follow_settings()

    def hidden(self, connection: "Connection") -> dict[str, float]:
        """By tenant, the time up to which its name's records are another's."""
        found = self._unwritten | set(removals.listed(connection))
        return {each.tenant: each.removed_at for each in sorted(found) if not self._is_undone(each)}

    async def update(self) -> list[Removal]:
        """Returns those that stand."""
        unwritten = self._unwritten

        def work(connection: "Connection") -> list[Removal]:
            removals.add(connection, unwritten)
            found = removals.listed(connection)
            undone = list(filter(self._is_undone, found))
            for each in undone:
                removals.drop(connection, each)
            return sorted(set(found) - set(undone))

        standing = await self._records.transact(work)
        if unwritten:
            self._unwritten -= unwritten
            self._remember()
        return standing

    async def undo(self, name: str) -> None:
        """Gives the records to whoever has the name now."""
        for each in await self.update():
            if each.tenant == name:
                await self._records.transact(partial(removals.drop, removal=each))

    def end_now(self, name: str) -> None:
        """All of the name's records are due, and no tenant gets them back."""
        self._unwritten |= {Removal(name, now := time.time(), now, _NOBODY, 0)}
        self._remember()

    def _follow_settings(self) -> None:
        before, now = self._served, time.time()
        self._served = {each.name: _described(each, before) for each in self._tenants}
        self._unwritten |= {
            Removal(name, now, now + removals.GRACE_SECONDS, *before[name])
            for name in before.keys() - self._served.keys()
        }
        if self._served != before:
            self._remember()

    def _is_undone(self, removal: Removal) -> bool:
        tenant = self._tenants.get(removal.tenant)
        return tenant is not None and removal.is_undone_by(" ".join(people_of(tenant)))

    def _remember(self) -> None:
        self._state.remember(_NOTE, {"served": self._served, "unwritten": sorted(self._unwritten)})


def people_of(tenant: Tenant) -> list[str]:
    configuration = tenant.configuration
    people = [*configuration.keys, *((each.issuer, each.group) for each in configuration.grants)]
    return sorted(map(short_digest, people))


def short_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def _described(tenant: Tenant, before: dict[str, tuple[str, float]]) -> tuple[str, float]:
    """A tenant's table may be cut short before it goes altogether."""
    people, days = before.get(tenant.name, ("", 0))
    options = tenant.settings
    days = max(days, options.days_recorded) if options.record_days is None else options.record_days
    return " ".join(people_of(tenant)) or people, days
