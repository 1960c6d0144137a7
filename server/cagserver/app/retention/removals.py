"""Tenants that have left the settings. Their records are hidden, and then erased or given back."""

import time
from functools import partial

from sqlalchemy import Connection

from cagserver.auth.tenants import Tenant, Tenants
from cagserver.cache.key import digest
from cagserver.corpus.eraser import Eraser
from cagserver.records import removals
from cagserver.records.database import Records
from cagserver.records.removals import Removal
from cagserver.state import State

_NOTE = "removed-tenants"
_NOBODY = "nobody"


class Removals:
    """They are kept in the database, so that they hold for every server. The state folder has
    those that the database has not yet taken, and the tenants of the last run."""

    def __init__(self, tenants: Tenants, state: State, records: Records) -> None:
        self.waiting: list[Removal] = []
        """Those that still have records."""
        self._tenants, self._state, self._records = tenants, state, records
        note = state.recall(_NOTE) or {"served": {}, "unwritten": []}
        self._served: dict[str, str] = note["served"]
        """Each tenant's people."""
        self._unwritten = frozenset(Removal(*each) for each in note["unwritten"])
        tenants.on_change = self._follow_settings
        self._follow_settings()

    @property
    def warnings(self) -> list[str]:
        return [_warning(each, bool(self._tenants.get(each.tenant))) for each in self.waiting]

    def hidden(self, connection: Connection) -> dict[str, float]:
        """By tenant, the time up to which its name's records are another's."""
        found = self._unwritten | set(removals.listed(connection))
        return {each.tenant: each.removed_at for each in sorted(found) if not self._is_undone(each)}

    async def erase_due(self, eraser: Eraser) -> None:
        waiting = []
        for each in await self._update():
            # Settings that cannot be read may be those that bring it back.
            if each.erase_at <= time.time() and self._tenants.are_current:
                await eraser.erase(each.tenant, "tenant_records", str(each.removed_at))
            if await self._records.transact(partial(removals.has_records, removal=each)):
                waiting.append(each)
        self.waiting = waiting

    async def erase_now(self, name: str, eraser: Eraser) -> None:
        """If the name is a tenant's again, only the earlier one's records go."""
        if self._tenants.get(name) is None:
            self._unwritten |= {Removal(name, now := time.time(), now, _NOBODY)}
            self._remember()
        if times := [each.removed_at for each in await self._update() if each.tenant == name]:
            await eraser.purge_removed([name], "tenant_records", str(max(times)))

    async def erase(self, name: str, removed_at: str) -> None:
        """The eraser's place `tenant_records`."""
        work = partial(removals.erase, tenant=name, until=float(removed_at))
        await self._records.until_done(work)

    async def undo(self, name: str) -> None:
        """Gives the records to whoever has the name now."""
        for each in await self._update():
            if each.tenant == name:
                await self._records.transact(partial(removals.drop, removal=each))

    async def _update(self) -> list[Removal]:
        """Brings the database up to date, and returns those that stand."""
        unwritten = self._unwritten

        def work(connection: Connection) -> list[Removal]:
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

    def _follow_settings(self) -> None:
        before, now = self._served, time.time()
        # A tenant's table may lose its keys to a cut before it goes altogether.
        self._served = {t.name: people_of(t) or before.get(t.name, "") for t in self._tenants}
        self._unwritten |= {
            Removal(name, now, now + removals.GRACE_SECONDS, before[name])
            for name in before.keys() - self._served.keys()
        }
        if self._served != before:
            self._remember()

    def _is_undone(self, removal: Removal) -> bool:
        tenant = self._tenants.get(removal.tenant)
        return tenant is not None and removal.is_undone_by(people_of(tenant))

    def _remember(self) -> None:
        self._state.remember(_NOTE, {"served": self._served, "unwritten": sorted(self._unwritten)})


def people_of(tenant: Tenant) -> str:
    """Digests of its keys and groups, with spaces between them."""
    configuration = tenant.configuration
    people = [*configuration.keys, *((each.issuer, each.group) for each in configuration.grants)]
    return " ".join(sorted(map(digest, people)))


def in_words(moment: float) -> str:
    return time.strftime("%Y-%m-%d at %H:%M %Z", time.localtime(moment))


def _warning(removal: Removal, is_back: bool) -> str:
    name, when = removal.tenant, in_words(removal.erase_at)
    erase = f"To erase them now: `cag cache purge --tenant {name}`."
    if not is_back:
        return (
            f"Tenant {name} is gone from the settings. Unless it returns, its uploads, recorded "
            f"questions and saved chats are erased on {when}. {erase}"
        )
    return (
        f"Tenant {name} was removed, and is back with other keys or groups. Its earlier uploads, "
        f"recorded questions and saved chats are hidden, and are erased on {when}. If they are "
        f"its own, run `cag reload --tenant {name} --adopt-records`. {erase}"
    )
