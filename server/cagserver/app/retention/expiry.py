"""Ends recorded questions and saved chats by their age."""

import contextlib
import logging
import math
import time
from typing import NamedTuple

from sqlalchemy import Connection

from cagserver.app.retention.removals import Removals, in_words
from cagserver.auth.tenants import Tenant, Tenants
from cagserver.errors import Unavailable
from cagserver.records import chats, removals
from cagserver.records.database import Records
from cagserver.records.questions import erasing
from cagserver.records.questions.ids import id_after
from cagserver.settings import TenantOptions
from cagserver.state import State

log = logging.getLogger(__name__)

_DAY = 86_400
_SWEEP_SECONDS = 60
_SECONDS_TO_SAVE = 300
"""Before a lower setting erases anything: the file may be only half saved."""
_NOTE = "retention"


class _Term(NamedTuple):
    """How long one kind of record is kept."""

    days: float
    setting: str
    """The one that stated them. Empty for the default."""
    lowered_at: float | None = None
    """Since when the settings have given fewer."""

    def is_cut_off(self, options: TenantOptions) -> bool:
        return bool(self.setting) and getattr(options, self.setting) is None


class Expiry:
    def __init__(self, tenants: Tenants, state: State, records: Records, removed: Removals) -> None:
        self._tenants, self._state, self._records, self._removed = tenants, state, records, removed
        self._terms = {
            name: [_Term(*each) for each in terms]
            for name, terms in (state.recall(_NOTE) or {}).items()
        }
        """For questions and for chats. A removed tenant keeps its last ones."""
        self._swept_at = -math.inf

    @property
    def warnings(self) -> list[str]:
        warnings = (
            f"Tenant {tenant.name} no longer has {term.setting} = {term.days:g}. What is now too "
            f"old is hidden, and is erased on {in_words(term.lowered_at + removals.GRACE_SECONDS)}."
            f" Set {term.setting} to end this."
            for tenant in self._tenants
            for term in self._terms.get(tenant.name, ())
            if term.lowered_at and term.is_cut_off(tenant.settings)
        )
        return list(dict.fromkeys(warnings))

    def first_reply(self, connection: Connection, tenant: Tenant) -> str:
        """The least id that may be shown. What is older is hidden before it is erased."""
        return id_after(self._shown_since(connection, tenant, tenant.settings.days_recorded))

    def chats_since(self, connection: Connection, tenant: Tenant) -> float:
        return self._shown_since(connection, tenant, tenant.settings.days_of_chats)

    def follow_settings(self, *, is_saved: bool = False) -> None:
        """`is_saved` once the operator has asked for the settings as they are."""
        before, said, now = dict(self._terms), self.warnings, time.time()
        patience = 0 if is_saved else _SECONDS_TO_SAVE
        for tenant in self._tenants:
            wanted = _terms_in(tenant.settings)
            self._terms[tenant.name] = [
                _in_force(*pair, tenant.settings, now, patience)
                for pair in zip(before.get(tenant.name, wanted), wanted, strict=True)
            ]
        if self._terms != before:
            self._state.remember(_NOTE, self._terms)
            self._swept_at = -math.inf
        for warning in set(self.warnings).difference(said):
            log.warning("%s", warning)

    async def upkeep(self) -> None:
        self.follow_settings()
        kept = [term.days * _DAY for terms in self._terms.values() for term in terms if term.days]
        if time.monotonic() - self._swept_at > min([_SWEEP_SECONDS, *kept]):
            self._swept_at = time.monotonic()
            with contextlib.suppress(Unavailable):  # which the recorder and the eraser report
                for name in list(self._terms):
                    await self._sweep(name)

    def _shown_since(self, connection: Connection, tenant: Tenant, days: float) -> float:
        return max(time.time() - days * _DAY, self._removed.hidden(connection).get(tenant.name, 0))

    async def _sweep(self, name: str) -> None:
        until = math.inf
        if self._tenants.get(name) is None:
            until = (await self._records.transact(self._removed.hidden)).get(name, 0)
        if until and (terms := self._terms.get(name)):
            asked, saved = (min(until, time.time() - each.days * _DAY) for each in terms)
            await self._records.until_done(lambda c: erasing.expire(c, name, id_after(asked)))
            await self._records.until_done(lambda c: chats.erase(c, name, saved))
        else:  # its records have been erased, or are another server's
            self._terms.pop(name, None)
            self._state.remember(_NOTE, self._terms)


def _terms_in(options: TenantOptions) -> list[_Term]:
    of_questions = "" if options.record_days is None else "record_days"
    of_chats = of_questions if options.chat_days is None else "chat_days"
    return [_Term(options.days_recorded, of_questions), _Term(options.days_of_chats, of_chats)]


def _in_force(
    last: _Term, wanted: _Term, options: TenantOptions, now: float, patience: float
) -> _Term:
    lowered_at = last.lowered_at or now
    wait = removals.GRACE_SECONDS if last.is_cut_off(options) else patience
    if wanted.days < last.days and now < lowered_at + wait:
        return last._replace(lowered_at=lowered_at)
    return wanted
