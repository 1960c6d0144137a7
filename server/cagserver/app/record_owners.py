"""Uploads and recorded questions follow a tenant's name, and end only with its removal.

Nothing can tell a rotated key and a moved folder from new people under an old name, so where it
might be either, the records stay and the operator is told.
"""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from cagserver.auth.tenants import Tenant, Tenants, source_ids
from cagserver.corpus.eraser import Eraser
from cagserver.errors import Unavailable
from cagserver.records.database import Records
from cagserver.state import State

if TYPE_CHECKING:
    from sqlalchemy import Connection, Table

log = logging.getLogger(__name__)

GRACE_SECONDS = 300
"""A half-saved cag.toml may parse, and lack a tenant."""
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
        on_return: Callable[[], None],
    ) -> None:
        """`on_return` is told of a tenant that is back, perhaps with other documents."""
        self._tenants, self._state, self._records = tenants, state, records
        self._eraser, self._on_return = eraser, on_return
        self._owners = {name: _Holders(*each) for name, each in (state.recall(_NOTE) or {}).items()}
        """As each tenant was when its records began, or when the operator last confirmed it."""
        self._missing_since: dict[str, float] = {}
        self._handed_over: set[str] = set()
        self.orphans: set[str] = set()
        """Names with records that this state folder has never served. Another server may."""
        self._seen: object = None
        self._looked_at = 0.0
        self._turn = asyncio.Lock()

    @property
    def warnings(self) -> list[str]:
        warnings = [_handover_warning(name) for name in sorted(self._handed_over)]
        for name, since in self._missing_since.items():
            left = max(0, since + GRACE_SECONDS - time.monotonic())
            warnings.append(
                f"Tenant {name} is gone from the settings. Unless it returns, its uploads and "
                f"recorded questions are erased in {left:.0f} s, or on `cag reload`."
            )
        return warnings + [
            f"The database has uploads or questions of {name}, which is no tenant here. A new one "
            f"of that name would get them. To erase them: `cag cache purge --tenant {name}`."
            for name in sorted(self.orphans)
        ]

    async def upkeep(self) -> None:
        is_due = self._missing_since or time.monotonic() > self._looked_at + _LOOK_SECONDS
        if is_due or self._seen is not self._tenants.settings:
            await self.follow_settings()

    async def follow_settings(self, *, at_once: bool = False) -> None:
        """`at_once` is for a start or `cag reload`, where the operator stands by the settings."""
        async with self._turn:
            self._seen, self._looked_at = self._tenants.settings, time.monotonic()
            before = dict(self._owners)
            for tenant in self._tenants:
                await self._note_present(tenant)
            for name in list(self._owners):
                if self._tenants.get(name) is None:
                    await self._note_missing(name, at_once)
            with contextlib.suppress(Unavailable):  # which the eraser and the recorder report
                self._compare(*await self._records.transact(_names_with_records))
            if self._owners != before:
                self._state.remember(_NOTE, self._owners)

    def confirm(self, tenants: list[Tenant]) -> None:
        self._owners |= {tenant.name: _holders_of(tenant) for tenant in tenants}
        self._handed_over -= {tenant.name for tenant in tenants}
        self._state.remember(_NOTE, self._owners)

    async def erase_orphan(self, name: str) -> None:
        await self._eraser.records_ended(name)
        self.orphans.discard(name)

    async def _note_present(self, tenant: Tenant) -> None:
        name, now = tenant.name, _holders_of(tenant)
        then = self._owners.setdefault(name, _UNKNOWN if name in self.orphans else now)
        if self._missing_since.pop(name, None) is not None or name in self.orphans:
            self.orphans.discard(name)
            self._on_return()
            if _has_moved_to_others(then, now):
                await self._eraser.erase(name, "recorded_answers")

    async def _note_missing(self, name: str, at_once: bool) -> None:
        since = self._missing_since.setdefault(name, now := time.monotonic())
        # Settings that cannot be read may be those that bring it back.
        if self._tenants.are_current and (at_once or now - since >= GRACE_SECONDS):
            await self._eraser.records_ended(name)
            del self._owners[name], self._missing_since[name]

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
        for name in handed_over - self._handed_over:
            log.warning("%s", _handover_warning(name))
        self._handed_over, self.orphans = handed_over, with_records - self._owners.keys()


def _has_moved_to_others(then: _Holders, now: _Holders) -> bool:
    return bool(set(then.sources) - set(now.sources) and set(now.people) - set(then.people))


def _handover_warning(name: str) -> str:
    return (
        f"Tenant {name} has other keys or groups than when its uploads or recorded questions "
        f"began, and these can read them. If that is right, run `cag reload --tenant {name} "
        "--force`. To erase them, remove the tenant, run `cag reload`, and add it again."
    )


def _holders_of(tenant: Tenant) -> _Holders:
    configuration = tenant.configuration
    people = [*configuration.keys, *((each.issuer, each.group) for each in configuration.grants)]
    sources = map(str, source_ids(tenant.settings.kb))
    return _Holders(sorted(map(_digest, sources)), sorted(map(_digest, people)))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def _names_with_records(connection: "Connection") -> tuple[set[str], set[str]]:
    from sqlalchemy import select

    from cagserver.records.tables import chats, exchanges, uploads

    def names_in(table: "Table") -> set[str]:
        return set(connection.scalars(select(table.c.tenant).distinct()))

    return names_in(uploads), names_in(exchanges) | names_in(chats)
