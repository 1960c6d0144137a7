"""Who is signed in. Sessions are records, so that they outlast a restart and servers share them."""

import asyncio
import contextlib
import json
import logging
import math
import time
from collections.abc import AsyncIterator
from functools import partial

from cagserver.auth.groups import Grant, Person
from cagserver.auth.tenants import Tenants
from cagserver.errors import Unavailable
from cagserver.keys import key_hash
from cagserver.records import sessions as rows
from cagserver.records.database import Records
from cagserver.records.sessions import SessionRow

log = logging.getLogger(__name__)

_CONFIRM_SECONDS = 0.5
_DEADLINE_SECONDS = 10
_SWEEP_SECONDS = 3600


class Sessions:
    def __init__(self, records: Records, tenants: Tenants) -> None:
        self.fault: str | None = None
        self._records = records
        self._tenants = tenants
        self._is_shared = tenants.settings.database_url is not None
        """If so, another server may end a session."""
        self._known: dict[str, Person] = {}
        """By their tokens' hashes. These stay signed in while the database is failing."""
        self._swept_at = -math.inf
        self._one_at_a_time = asyncio.Lock()
        """Also keeps made-up cookies from crowding out the database's other work."""

    async def open(self, token: str, person: Person) -> None:
        hashed, grants = key_hash(token), json.dumps(sorted(person.grants))
        row = SessionRow(hashed, person.id, person.name, grants, person.expires)
        async with self._database():
            await self._records.transact(partial(rows.add, row=row))
            self._known[hashed] = person

    async def find(self, token: str) -> Person | None:
        hashed = key_hash(token)
        if (person := self._known.get(hashed)) is None:
            async with self._database():
                if row := await self._records.transact(partial(rows.find, id=hashed)):
                    person = self._known.setdefault(hashed, _person(row))
        elif self._is_shared and not self.fault:
            await self._confirm(hashed, person)
        return person if person and self._holds(person) else None

    async def end(self, token: str) -> None:
        if person := await self.find(token):
            person.end()
            self._swept_at = -math.inf
            await self.upkeep()

    async def upkeep(self) -> None:
        if self.fault or self._is_sweep_due():
            with contextlib.suppress(Unavailable):
                async with self._database():
                    pass

    def _holds(self, person: Person) -> bool:
        tenants = self._tenants
        is_granted = person.grants <= tenants.grants and person.grants.isdisjoint(tenants.withdrawn)
        return is_granted and person.is_current

    def _is_sweep_due(self) -> bool:
        return bool(self._tenants.withdrawn) or time.monotonic() - self._swept_at > _SWEEP_SECONDS

    async def _sweep(self) -> None:
        """Delete what has ended, so that a group that is mapped again revives no session."""
        self._swept_at, withdrawn = time.monotonic(), set(self._tenants.withdrawn)
        ended = {hashed for hashed, person in self._known.items() if not self._holds(person)}
        stored = await self._records.transact(rows.listed)
        ended |= {row.id for row in stored if not self._holds(_person(row))}
        await self._records.transact(partial(rows.remove, ids=ended))
        for hashed in ended & self._known.keys():
            self._known.pop(hashed).end()
        self._tenants.withdrawn -= withdrawn

    async def _confirm(self, hashed: str, person: Person) -> None:
        try:
            async with asyncio.timeout(_CONFIRM_SECONDS):
                if await self._records.transact(partial(rows.find, id=hashed)) is None:
                    person.end()
        except (Unavailable, TimeoutError) as error:
            self._failed(error)

    @contextlib.asynccontextmanager
    async def _database(self) -> AsyncIterator[None]:
        """Nothing is read or added before what has ended is deleted."""
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS), self._one_at_a_time:
                if self.fault or self._is_sweep_due():
                    await self._sweep()
                yield
                self.fault = None
        except (Unavailable, TimeoutError) as error:
            self._failed(error)
            # The cause names a path or a host, and a stranger may be asking.
            raise Unavailable(
                "Sessions cannot be read or kept just now. Try again shortly."
            ) from None

    def _failed(self, error: Exception) -> None:
        fault = f"Sign-in is failing. {str(error) or 'The records database is slow to answer.'}"
        if not self.fault:
            log.warning("%s", fault)
        self.fault = fault


def _person(row: SessionRow) -> Person:
    grants = frozenset(Grant(*each) for each in json.loads(row.grants))
    return Person(row.person, row.name, grants, row.expires)
