"""Every place that holds a tenant's, a document's or a question's data, and the way to erase it.

An erasure is written to the records first, and tried until its place confirms it: through an
outage of that place or of the records, and after a restart.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Literal

from cagserver.cache.caches import Caches
from cagserver.cache.key import question_digest
from cagserver.engines.protocol import Engine
from cagserver.errors import CagError, Unavailable, explained
from cagserver.records.erasures import Erasure, PendingErasures
from cagserver.retrieval import Index, vectors
from cagserver.state import State
from cagserver.tasks.background import BackgroundTasks

log = logging.getLogger(__name__)

Place = Literal[
    "answers",
    "questions",
    "kv",
    "conversions",
    "vectors",
    "mirrors",
    "uploads",
    "folder",
    "records",
    "outdated_answers",
    "recorded_answers",
    "tenant_records",
]
"""These names are stored in the records."""


class Eraser:
    def __init__(
        self,
        records: PendingErasures,
        engine: Engine,
        caches: Caches,
        state: State,
        served: Callable[[str], Index | None],
        is_tenant: Callable[[str], bool],
    ) -> None:
        """A late erasure asks the last two, to spare what a tenant of that name now needs."""
        self._records, self._state = records, state
        self._served, self._is_tenant = served, is_tenant
        self._places: dict[str, Callable[[str, str], Awaitable[int | None]]] = {
            "answers": caches.erase_corpus,
            "questions": caches.purge,
            "kv": lambda _, owner: engine.erase(owner),
            "conversions": lambda name, _: asyncio.to_thread(state.erase_conversions, name),
            "vectors": self._erase_vectors,
            "folder": self._erase_folder,
        }
        self._failed: dict[Erasure, str] = {}
        """Each with its cause. Retries take these, and leave first attempts alone."""
        self._under_way: set[Erasure] = set()
        self._unrecorded: set[Erasure] = set()
        self._confirmed: set[Erasure] = set()
        """And yet to be struck from the records."""
        self._has_resumed = False
        self._records_fault: str | None = None
        self._tasks = BackgroundTasks()

    def add_place(self, place: Place, erase: Callable[[str, str], Awaitable[None]]) -> None:
        self._places[place] = erase

    @property
    def faults(self) -> list[str]:
        faults = [self._records_fault] if self._records_fault else []
        if causes := list(dict.fromkeys(self._failed.values())):
            faults.append(
                f"Some data is not yet erased, and is tried again. {' '.join(causes[:3])}"
            )
        return faults

    async def purge(self, tenant: str, kv_owner: str, question: str | None) -> int:
        """One question or all, with their answers and traces. Returns how many answers went."""
        digest = "" if question is None else question_digest(question)
        erasures = await self._record(tenant, questions=digest, kv=kv_owner, records=digest)
        return await self._attempt_or_fail(erasures)

    async def purge_removed(self, tenants: Iterable[str], place: Place, detail: str) -> None:
        """Of tenants that have nothing left but records."""
        recorded = [await self._record(tenant, **{place: detail}) for tenant in tenants]
        await self._attempt_or_fail([each for erasures in recorded for each in erasures])

    async def superseded(
        self, tenant: str, version: str, kv_owner: str | None, *, conversions: bool
    ) -> Awaitable[object]:
        """A corpus that is served no more. Returns once that is recorded, with the work under way.

        `kv_owner` is given if documents were deleted, whose text KV may hold. A whole reading of
        the folders erases their `conversions` itself.
        """
        details: dict[str, str] = {"answers": version, "vectors": ""}
        details |= {"kv": kv_owner} if kv_owner else {}
        details |= {"conversions": ""} if conversions else {}
        details |= {"outdated_answers": ""}
        return self._tasks.start(self._attempt(await self._record(tenant, **details)))

    async def departed(self, tenant: str, kv_owner: str) -> None:
        """All that can be made again. Its records wait, in case it returns."""
        details = {"questions": "", "kv": kv_owner, "conversions": "", "vectors": ""}
        details |= {"uploads": "", "mirrors": "", "folder": ""}
        await self._attempt(await self._record(tenant, **details))

    async def erase(self, tenant: str, place: Place, detail: str = "") -> None:
        """The same erasure, if it has failed before, is tried again and not recorded twice."""
        wanted = (tenant, place, detail)
        known = [each for each in self._failed if (each.tenant, each.place, each.detail) == wanted]
        await self._attempt(known or await self._record(tenant, **{place: detail}))

    async def retry(self) -> None:
        """Takes up what an earlier run left, and all that has failed since."""
        await self._update_records()
        failing: set[str] = set()
        for erasure in list(self._failed):
            if erasure.place not in failing:  # each attempt at a frozen store takes seconds
                await self._attempt([erasure])
                failing |= {erasure.place} if erasure in self._failed else set()

    async def close(self) -> None:
        await self._tasks.close()
        if not self._records_fault:
            await self._update_records()

    async def _record(self, tenant: str, **details: str) -> list[Erasure]:
        erasures = [Erasure(secrets.token_hex(16), tenant, *each) for each in details.items()]
        self._under_way.update(erasures)
        self._unrecorded.update(erasures)
        if not self._records_fault:  # or each reload would wait for them. Retries catch up.
            await self._update_records()
        return erasures

    async def _attempt_or_fail(self, erasures: Sequence[Erasure]) -> int:
        answers = await self._attempt(erasures)
        if causes := [self._failed[each] for each in erasures if each in self._failed]:
            raise Unavailable(f"The purge failed, and will be tried again. {causes[0]}")
        return answers

    async def _attempt(self, erasures: Sequence[Erasure]) -> int:
        answers = 0
        for erasure in erasures:
            try:
                answers += await self._places[erasure.place](erasure.tenant, erasure.detail) or 0
            except Exception as error:
                # It goes to the back, so that one which never succeeds holds up no other.
                if self._failed.pop(erasure, None) is None:
                    log.warning("Cannot yet erase %s: %s", erasure.place, explained(error))
                self._failed[erasure] = str(error if isinstance(error, CagError) else "")
            else:
                self._failed.pop(erasure, None)
                self._confirmed.add(erasure)
            self._under_way.discard(erasure)
        return answers

    async def _update_records(self) -> None:
        new, done = self._unrecorded - self._confirmed, set(self._confirmed)
        try:
            if not self._has_resumed:
                for each in set(await self._records.all()) - self._under_way - self._confirmed:
                    self._failed.setdefault(each, "An earlier run left it.")
                self._has_resumed = True
            if new:
                await self._records.add(list(new))
            if done:
                await self._records.remove([each.id for each in done])
        except Unavailable as error:
            if not self._records_fault:
                log.warning("%s", error)
            self._records_fault = str(error)
        else:
            self._unrecorded -= new | done
            self._confirmed -= done
            self._records_fault = None

    async def _erase_vectors(self, tenant: str, _: str) -> None:
        folder, index = self._state.tenant_folder(tenant), self._served(tenant)
        await asyncio.to_thread(
            index.forget_others if index else partial(vectors.keep_only, []), folder
        )

    async def _erase_folder(self, tenant: str, _: str) -> None:
        if not self._is_tenant(tenant):
            await asyncio.to_thread(self._state.erase_tenant, tenant)
