"""Uploads and recorded questions follow a tenant's name, and end some days after its removal.

Nothing can tell a rotated key and a moved folder from new people under an old name, so where it
might be either, the records stay and the operator is told.
"""

import asyncio
import contextlib
import logging
import time
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from cagserver.app.questions.retention import Retention, in_words
from cagserver.app.removals import Removals, people_of, short_digest
from cagserver.auth.tenants import Tenant, Tenants, source_ids
from cagserver.cache.key import question_digest
from cagserver.corpus.eraser import Eraser
from cagserver.errors import Unavailable
from cagserver.records import removals
from cagserver.records.database import Records
from cagserver.records.removals import Removal
from cagserver.state import State

if TYPE_CHECKING:
    from sqlalchemy import Connection, Table

log = logging.getLogger(__name__)

_LOOK_SECONDS = 60
_NOTE = "record-owners"


class _Holders(NamedTuple):
    """Digests of a tenant's entries of `kb`, and of its keys and groups."""

    sources: list[str]
    people: list[str]


_UNKNOWN = _Holders(["unknown"], ["unknown"])


class RecordOwners:
    def __init__(
        self,
        tenants: Tenants,
        state: State,
        records: Records,
        eraser: Eraser,
        removed: Removals,
        retention: Retention,
    ) -> None:
        self._tenants, self._state, self._records = tenants, state, records
        self._eraser, self._removed, self._retention = eraser, removed, retention
        self._owners = {name: _Holders(*each) for name, each in (state.recall(_NOTE) or {}).items()}
        """As each tenant was when its records began, or when the operator last confirmed it."""
        self._handed_over: set[str] = set()
        self._waiting: list[Removal] = []
        """Those that still have records."""
        self._orphans: set[str] = set()
        """Names with records that this state folder has never served. Another server may."""
        self._seen: object = None
        self._looked_at = 0.0
        self._turn = asyncio.Lock()

    @property
    def warnings(self) -> list[str]:
        return [
            *map(self._removal_warning, self._waiting),
            *map(_handover_warning, sorted(self._handed_over)),
            *map(_orphan_warning, sorted(self._orphans)),
            *self._retention.warnings,
        ]

    async def upkeep(self) -> None:
        is_due = time.monotonic() > self._looked_at + _LOOK_SECONDS
        if is_due or self._seen is not self._tenants.settings:
            await self.follow_settings()

    async def follow_settings(self) -> None:
        async with self._turn:
            self._seen, self._looked_at = self._tenants.settings, time.monotonic()
            before, said = self._owners, self.warnings
            self._owners = {each.name: self._first_holders(each) for each in self._tenants}
            with contextlib.suppress(Unavailable):  # which the eraser and the recorder report
                await self._end_removals()
                self._compare(*await self._records.transact(_names_with_records))
            if self._owners != before:
                self._state.remember(_NOTE, self._owners)
            for warning in self.warnings:
                if warning not in said:
                    log.warning("%s", warning)

    async def confirm(self, tenant: Tenant) -> None:
        """All records under its name are its own."""
        self._owners[tenant.name] = _holders_of(tenant)
        self._state.remember(_NOTE, self._owners)
        await self._removed.undo(tenant.name)
        await self.follow_settings()

    def is_gone(self, name: str | None) -> bool:
        """Whether it has records, and is no tenant."""
        return name in self._names_of_others() and not self._tenants.get(name or "")

    async def purge_removed(self, name: str | None, question: str | None) -> None:
        """A purge also reaches removed tenants. One that names a tenant and no question takes
        their uploads too."""
        if not (names := {each for each in self._names_of_others() if name in (None, each)}):
            return
        if name is None or question is not None:
            digest = "" if question is None else question_digest(question)
            # An orphan may be another server's tenant, so it has to be named.
            gone = filter(self.is_gone, names if name else names - self._orphans)
            await self._eraser.purge_removed(gone, "records", digest)
        else:
            if self.is_gone(name):
                self._removed.end_now(name)
            if until := (await self._records.transact(self._removed.hidden)).get(name):
                await self._removed.update()
                await self._eraser.purge_removed([name], "tenant_records", str(until))
        await self.follow_settings()

    def _names_of_others(self) -> set[str]:
        return self._orphans | {each.tenant for each in self._waiting}

    def _first_holders(self, tenant: Tenant) -> _Holders:
        if tenant.name in self._orphans:
            return _UNKNOWN
        return self._owners.get(tenant.name) or _holders_of(tenant)

    async def _end_removals(self) -> None:
        waiting = []
        for removal in await self._removed.update():
            # Settings that cannot be read may be those that bring it back.
            if removal.erase_at <= time.time() and self._tenants.are_current:
                await self._eraser.erase(removal.tenant, "tenant_records", str(removal.removed_at))
            else:
                await self._retention.expire_removed(removal)
            if await self._records.transact(partial(removals.has_records, removal=removal)):
                waiting.append(removal)
        self._waiting = waiting

    def _compare(self, with_uploads: set[str], with_questions: set[str]) -> None:
        with_records, handed_over = with_uploads | with_questions, set()
        for tenant in self._tenants:
            name, now = tenant.name, _holders_of(tenant)
            then = self._owners.setdefault(name, now)
            is_nobody_left = then.people and set(then.people).isdisjoint(now.people)
            if name not in with_records:
                self._owners[name] = now
            elif _has_moved_to_others(then, now) or (name in with_uploads and is_nobody_left):
                handed_over.add(name)
        known = self._owners.keys() | {each.tenant for each in self._waiting}
        self._handed_over, self._orphans = handed_over, with_records - known

    def _removal_warning(self, removal: Removal) -> str:
        name, when = removal.tenant, in_words(removal.erase_at)
        erase = f"To erase them now: `cag cache purge --tenant {name}`."
        if self._tenants.get(name) is None:
            return (
                f"Tenant {name} is gone from the settings. Unless it returns, its uploads and "
                f"recorded questions are erased on {when}. {erase}"
            )
        return (
            f"Tenant {name} was removed, and is back with other keys or groups. Its earlier "
            f"uploads and recorded questions are hidden, and are erased on {when}. If they are "
            f"its own, run `cag reload --tenant {name} --force`. {erase}"
        )


def _has_moved_to_others(then: _Holders, now: _Holders) -> bool:
    return bool(set(then.sources) - set(now.sources) and set(now.people) - set(then.people))


def _handover_warning(name: str) -> str:
    return (
        f"Tenant {name} has other keys or groups than when its uploads or recorded questions "
        f"began, and these can read them. If that is right, run `cag reload --tenant {name} "
        "--force`. To take them away, remove the tenant, run `cag reload`, and then "
        f"`cag cache purge --tenant {name}`."
    )


def _orphan_warning(name: str) -> str:
    return (
        f"The database has uploads or questions of {name}, which is no tenant here. A new one "
        f"of that name would get them. To erase them: `cag cache purge --tenant {name}`."
    )


def _holders_of(tenant: Tenant) -> _Holders:
    sources = map(str, source_ids(tenant.settings.kb))
    return _Holders(sorted(map(short_digest, sources)), people_of(tenant))


def _names_with_records(connection: "Connection") -> tuple[set[str], set[str]]:
    from sqlalchemy import func, select

    from cagserver.records.tables import chats, replies, uploads

    def names_in(table: "Table") -> set[str]:
        """A look-up for each name. DISTINCT would read every row."""
        names, name = set(), ""
        first = select(func.min(table.c.tenant))
        while name := connection.scalar(first.where(table.c.tenant > name)) or "":
            names.add(name)
        return names

    return names_in(uploads), names_in(replies) | names_in(chats)
