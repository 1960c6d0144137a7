"""Ends recorded questions: by their age, by a purge, and after their tenant's removal."""

import contextlib
import math
import time
from collections.abc import Iterable

from cagserver.app.questions.recorder import Recorder
from cagserver.app.removals import Removals
from cagserver.auth.tenants import Tenant
from cagserver.errors import Unavailable
from cagserver.records import chats, removals
from cagserver.records.database import Records
from cagserver.records.questions import erasing
from cagserver.records.questions.ids import AFTER_ALL, id_after, id_after_now, id_at
from cagserver.records.removals import Removal
from cagserver.state import State

_DAY = 86_400
_SWEEP_SECONDS = 60
_GRACE_SECONDS = 300
"""Before a lower `record_days` erases anything: the settings file may be only half saved."""
_NOTE = "record-days"


class Retention:
    def __init__(
        self, records: Records, recorder: Recorder, removed: Removals, state: State
    ) -> None:
        self._records, self._recorder, self._removed = records, recorder, removed
        self._state = state
        self._swept_at: dict[tuple[str, float], float] = {}
        self._days_in_force: dict[str, tuple[float, float]] = {}
        """By tenant, with when the settings last allowed as many."""
        self._days_last_set: dict[str, tuple[float, float | None]] = {
            name: (days, until) for name, (days, until) in (state.recall(_NOTE) or {}).items()
        }
        """By tenant. Once the settings no longer have them, with the time until which they hold."""
        self.warnings: list[str] = []

    async def since(self, tenant: Tenant) -> str:
        """The first id that may be shown. It does not wait for a sweep or an erasure."""
        hidden = await self._records.transact(self._removed.hidden)
        oldest = id_at(time.time() - tenant.settings.days_recorded * _DAY)
        return max(oldest, id_after(hidden.get(tenant.name, 0)))

    async def purge(self, tenant: str, digest: str) -> None:
        """One question's records, or with no digest all."""
        before = id_after_now()
        self._recorder.forget()
        await self._records.transact(lambda c: erasing.note_purge(c, tenant, digest, before, False))
        await self._records.until_done(lambda c: erasing.purge(c, tenant, digest, AFTER_ALL))

    async def erase_removed(self, tenant: str, removed_at: float) -> None:
        """Its uploads and chats too. What a new tenant of the name has recorded stays."""
        before = id_after(removed_at)
        self._recorder.forget()
        await self._records.transact(lambda c: erasing.note_purge(c, tenant, "", before, True))
        await self._records.until_done(lambda c: erasing.purge(c, tenant, "", before))
        await self._records.until_done(lambda c: chats.erase(c, tenant, removed_at))
        await self._records.transact(lambda c: removals.finish(c, tenant, removed_at))

    async def expire_removed(self, removal: Removal) -> None:
        """A removal lengthens no question's time."""
        oldest = id_at(time.time() - removal.record_days * _DAY)
        before = min(oldest, id_after(removal.removed_at))
        await self._records.until_done(lambda c: erasing.expire(c, removal.tenant, before))

    def end_grace(self) -> None:
        """The operator has asked for the settings as they are."""
        self._days_in_force.clear()

    async def upkeep(self, tenants: Iterable[Tenant]) -> None:
        """An outage is for the recorder and the eraser to report."""
        before, tenants = dict(self._days_last_set), list(tenants)
        days = {tenant: self._days_kept(tenant) for tenant in tenants}
        self.warnings = [
            f"Tenant {tenant.name} no longer has record_days = {kept:g}. Older questions than "
            f"{tenant.settings.days_recorded:g} days are hidden, and are erased on "
            f"{in_words(self._days_last_set[tenant.name][1] or 0)}. Set record_days to end this."
            for tenant, kept in days.items()
            if kept > tenant.settings.days_recorded
        ]
        if self._days_last_set != before:
            self._state.remember(_NOTE, self._days_last_set)
        for tenant in tenants:
            with contextlib.suppress(Unavailable):
                await self._sweep_if_due(tenant, days[tenant])

    def _days_kept(self, tenant: Tenant) -> float:
        """A setting that is gone may have been cut off the file, as a tenant may."""
        name, days, now = tenant.name, tenant.settings.days_recorded, time.time()
        if tenant.settings.record_days is not None:
            self._days_last_set[name] = days, None
        elif name in self._days_last_set:
            last, until = self._days_last_set.pop(name)
            if last > days and now < (until := until or now + removals.GRACE_SECONDS):
                self._days_last_set[name] = last, until
                return last
        return days

    async def _sweep_if_due(self, tenant: Tenant, days: float) -> None:
        name, now = tenant.name, time.monotonic()
        longer, seen_at = self._days_in_force.get(name, (days, now))
        if days < longer and now - seen_at < _GRACE_SECONDS:
            return
        self._days_in_force[name] = days, now
        pause = min(_SWEEP_SECONDS, days * _DAY or math.inf)
        if tenant.is_removed or now - self._swept_at.get((name, days), -math.inf) < pause:
            return
        before = id_at(time.time() - days * _DAY)
        await self._records.until_done(lambda c: erasing.expire(c, name, before))
        self._swept_at[name, days] = now
        self._recorder.forget()


def in_words(moment: float) -> str:
    return time.strftime("%Y-%m-%d at %H:%M %Z", time.localtime(moment))
