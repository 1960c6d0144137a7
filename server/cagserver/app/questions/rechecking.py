"""Asks the gaps again once the documents have changed, and closes those that they now answer."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from functools import partial

from cagserver.answer.pipeline import Answering
from cagserver.app.questions.gaps import Gaps
from cagserver.app.questions.recorder import passage_digest
from cagserver.auth.tenants import Tenant
from cagserver.corpus.edition import Edition
from cagserver.errors import BadRequest, Overloaded, Unavailable
from cagserver.prompt.events import Answer, End
from cagserver.prompt.question import CacheControl, Question
from cagserver.records.database import Records
from cagserver.records.questions.gaps import OpenQuestion, rejected_passages
from cagserver.records.questions.ids import id_after_now
from cagserver.tasks.background import BackgroundTasks
from cagserver.tasks.traffic import Traffic

_MOST_ASKED_AGAIN = 500
"""Of a tenant's different questions, the most asked first."""
_RETRY_SECONDS = 30


class Rechecker:
    """It asks one question at a time, behind live traffic, and stores no answer."""

    def __init__(
        self,
        records: Records,
        gaps: Gaps,
        served: Callable[[str], Edition | None],
        answering: Answering,
        traffic: Traffic,
        tasks: BackgroundTasks,
    ) -> None:
        self._records, self._gaps, self._served = records, gaps, served
        self._answering, self._traffic, self._tasks = answering, traffic, tasks
        self._one_at_a_time = asyncio.Lock()
        self._running: dict[str, asyncio.Task[None]] = {}

    def start(self, tenant: Tenant) -> None:
        self.stop(tenant.name)
        if tenant.settings.days_recorded:
            self._running[tenant.name] = self._tasks.start(self._until_done(tenant))

    def stop(self, name: str) -> bool:
        """Whether it was under way."""
        earlier = self._running.pop(name, None)
        return earlier is not None and earlier.cancel()

    async def _until_done(self, tenant: Tenant) -> None:
        while not tenant.is_removed and (edition := self._served(tenant.name)):
            version = edition.corpus.version
            del edition  # or it would outlast its documents
            with contextlib.suppress(Unavailable, Overloaded):
                return await self._ask_all(tenant, version)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _ask_all(self, tenant: Tenant, corpus: str) -> None:
        async with self._one_at_a_time:
            found = await self._gaps.most_asked(tenant, _MOST_ASKED_AGAIN)
        for gap in found:
            is_checked = gap.is_public or tenant.settings.grounding != "off"
            if gap.corpus == corpus or not is_checked:
                continue
            async with self._one_at_a_time:
                await self._traffic.lull()
                before, answer = id_after_now(), await self._answer(tenant, gap)
            if answer and await self._settles(tenant, gap, answer):
                await self._gaps.close(tenant, [gap.digest], before)

    async def _answer(self, tenant: Tenant, gap: OpenQuestion) -> Answer | None:
        question = Question(gap.question, grounding="strict" if gap.is_public else None)
        control = CacheControl(no_store=True)
        with contextlib.suppress(BadRequest):
            events = self._answering.answer(tenant, question, control, time.monotonic())
            return [event.answer async for event in events if isinstance(event, End)][-1]
        return None

    async def _settles(self, tenant: Tenant, gap: OpenQuestion, answer: Answer) -> bool:
        """An answer that was rated down may have been supported too. It needs a new source."""
        if answer.verdict != "supported":
            return False
        if not gap.rated_down:
            return True
        rejected = await self._records.transact(
            partial(rejected_passages, tenant=tenant.name, digest=gap.digest)
        )
        cited = {passage_digest(each.path, each.text) for each in answer.sources}
        return answer.text != gap.answer and not cited <= rejected
