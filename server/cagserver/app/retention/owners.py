"""Whose the records are. They follow a tenant's name, through every change of the settings.

Nothing can tell a rotated key and a moved folder from new people under an old name, so where it
might be either, the records stay and the operator is told.
"""

import asyncio
import contextlib
import logging
import time
from typing import NamedTuple

from sqlalchemy import Connection

from cagserver.app.retention.removals import Removals, people_of
from cagserver.auth.tenants import Tenant, Tenants, source_ids
from cagserver.cache.key import digest, question_digest
from cagserver.corpus.eraser import Eraser
from cagserver.errors import Unavailable
from cagserver.records.database import Records
from cagserver.records.tables import chats, replies, tenants_in, uploads
from cagserver.state import State

log = logging.getLogger(__name__)

_LOOK_SECONDS = 60
_NOTE = "owners-of-records"


class _Holders(NamedTuple):
    """Digests of a tenant's entries of `kb`, and of its keys and groups."""

    sources: list[str]
    people: list[str]


_UNKNOWN = _Holders(["unknown"], ["unknown"])


class RecordOwners:
    def __init__(
        self, tenants: Tenants, state: State, records: Records, eraser: Eraser, removed: Removals
    ) -> None:
        self._tenants, self._state, self._records = tenants, state, records
        self._eraser, self._removed = eraser, removed
        self._owners = {name: _Holders(*each) for name, each in (state.recall(_NOTE) or {}).items()}
        """As each tenant was when its records began, or when the operator last confirmed it."""
        self._handed_over: set[str] = set()
        self._orphans: set[str] = set()
        """Names with records that this state folder has never served. Another server may."""
        self._seen: object = None
        self._looked_at = 0.0
        self._turn = asyncio.Lock()

    @property
    def warnings(self) -> list[str]:
        return [
            *self._removed.warnings,
            *map(_handover_warning, sorted(self._handed_over)),
            *map(_orphan_warning, sorted(self._orphans)),
        ]

    async def upkeep(self) -> None:
        is_due = time.monotonic() > self._looked_at + _LOOK_SECONDS
        if is_due or self._seen is not self._tenants.settings:
            await self.follow_settings()

    async def follow_settings(self) -> None:
        async with self._turn:
            settings, self._looked_at = self._tenants.settings, time.monotonic()
            before, said = self._owners, self.warnings
            self._owners = {each.name: self._first_holders(each) for each in self._tenants}
            with contextlib.suppress(Unavailable):  # which the eraser and the recorder report
                await self._removed.erase_due(self._eraser)
                self._compare(*await self._records.transact(_names_with_records))
            self._seen = settings  # only now, or `upkeep` would return before they are followed
            if self._owners != before:
                self._state.remember(_NOTE, self._owners)
            for warning in self.warnings:
                if warning not in said:
                    log.warning("%s", warning)

    async def adopt(self, tenant: Tenant) -> None:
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
        their uploads and chats too."""
        if not (names := {each for each in self._names_of_others() if name in (None, each)}):
            return
        if name is None or question is not None:
            asked = "" if question is None else question_digest(question)
            # An orphan may be another server's tenant, so it has to be named.
            gone = filter(self.is_gone, names if name else names - self._orphans)
            await self._eraser.purge_removed(gone, "records", asked)
        else:
            await self._removed.erase_now(name, self._eraser)
        await self.follow_settings()

    def _names_of_others(self) -> set[str]:
        return self._orphans | {each.tenant for each in self._removed.waiting}

    def _first_holders(self, tenant: Tenant) -> _Holders:
        if tenant.name in self._orphans:
            return _UNKNOWN
        return self._owners.get(tenant.name) or _holders_of(tenant)

    def _compare(self, with_uploads: set[str], with_questions: set[str]) -> None:
        with_records, handed_over = with_uploads | with_questions, set()
        for tenant in self._tenants:
            name, now = tenant.name, _holders_of(tenant)
            then = self._owners.setdefault(name, now)
            is_nobody_left = set(then.people).isdisjoint(now.people)
            if name not in with_records or not then.people:  # first keys only shut people out
                self._owners[name] = now
            elif _has_moved_to_others(then, now) or (name in with_uploads and is_nobody_left):
                handed_over.add(name)
        known = self._owners.keys() | {each.tenant for each in self._removed.waiting}
        self._handed_over, self._orphans = handed_over, with_records - known


def _has_moved_to_others(then: _Holders, now: _Holders) -> bool:
    return bool(set(then.sources) - set(now.sources) and set(now.people) - set(then.people))


def _handover_warning(name: str) -> str:
    return (
        f"Tenant {name} has other keys or groups than when its uploads or recorded questions "
        f"began, and these can read them. If that is right, run `cag reload --tenant {name} "
        "--adopt-records`. To take them away, remove the tenant, run `cag reload`, and then "
        f"`cag cache purge --tenant {name}`."
    )


def _orphan_warning(name: str) -> str:
    return (
        f"The database has uploads, questions or chats of {name}, which is no tenant here. A new "
        f"one of that name would get them. To erase them: `cag cache purge --tenant {name}`."
    )


def _holders_of(tenant: Tenant) -> _Holders:
    sources = map(str, source_ids(tenant.settings.kb))
    return _Holders(sorted(map(digest, sources)), people_of(tenant).split())


def _names_with_records(connection: Connection) -> tuple[set[str], set[str]]:
    uploaded, asked, saved = (tenants_in(connection, each) for each in (uploads, replies, chats))
    return uploaded, asked | saved
