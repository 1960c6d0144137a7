"""What the documents lack: the list of it, and the asking again that shortens that list."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from cagserver.answer.pipeline import Answering
from cagserver.app.questions.grouping import Grouper
from cagserver.app.questions.recorder import Recorder, passage_digest
from cagserver.app.questions.retention import Retention
from cagserver.auth.tenants import Tenant
from cagserver.errors import BadRequest
from cagserver.prompt.events import Answer, End
from cagserver.prompt.question import CacheControl, Question
from cagserver.records.database import Records
from cagserver.records.questions import gaps
from cagserver.records.questions.gaps import OpenQuestion
from cagserver.records.questions.ids import id_after_now, time_of
from cagserver.tasks.traffic import Traffic

MOST_LISTED = 2000
MOST_ASKED_AGAIN = 500
"""Both count a tenant's different questions, the most asked first."""
_WORDINGS_SHOWN = 20


@dataclass(frozen=True)
class Wording:
    question: str
    count: int


@dataclass(frozen=True)
class Gap:
    tenant: str
    question: str
    """Its most asked wording."""
    count: int
    declined: int
    unsupported: int
    rated_down: int
    """These three add up to `count`."""
    last_asked: float
    answer: str | None
    """The last one that `question` got, unless it has been erased."""
    wordings: list[Wording]
    """The most asked."""
    ids: list[str]
    """One for each wording, in their order, to close it with."""


@dataclass(frozen=True)
class GapList:
    gaps: list[Gap]
    """The most asked first."""
    ungrouped: int
    """Wordings that are listed alone until they have been grouped, which is under way."""


class Gaps:
    def __init__(
        self,
        records: Records,
        recorder: Recorder,
        retention: Retention,
        grouper: Grouper,
        answering: Answering,
        traffic: Traffic,
    ) -> None:
        self._records, self._recorder, self._retention = records, recorder, retention
        self._grouper, self._answering, self._traffic = grouper, answering, traffic
        self._one_at_a_time = asyncio.Lock()

    async def of(self, tenant: Tenant) -> GapList:
        found = {each.digest: each for each in await self._open(tenant, MOST_LISTED)}
        questions = {digest: each.question for digest, each in found.items()}
        groups, pending = await self._grouper.groups(tenant.name, questions)
        listed = [_gap(tenant.name, [found[each] for each in group]) for group in groups]
        return GapList(ranked(listed), pending)

    async def close(self, tenant: Tenant, digests: Sequence[str], before: str = "") -> None:
        """A question that falls short again is a gap again."""
        before = before or id_after_now()
        await self._recorder.upkeep()
        await self._records.until_done(lambda c: gaps.close(c, tenant.name, digests, before))

    async def ask_again(self, tenant: Tenant, corpus: str) -> None:
        """Closes those that `corpus` answers. It yields to live traffic, and stores nothing."""
        async with self._one_at_a_time:
            found = await self._open(tenant, MOST_ASKED_AGAIN)
        for gap in found:
            is_checked = gap.is_public or tenant.settings.grounding != "off"
            if gap.corpus == corpus or not is_checked:
                continue
            async with self._one_at_a_time:
                await self._traffic.lull()
                before, answer = id_after_now(), await self._answer(tenant, gap)
            if answer and await self._settles(tenant, gap, answer):
                await self.close(tenant, [gap.digest], before)

    async def _open(self, tenant: Tenant, limit: int) -> list[OpenQuestion]:
        await self._recorder.upkeep()
        since = await self._retention.since(tenant)
        return await self._records.transact(lambda c: gaps.most_asked(c, tenant.name, since, limit))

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
            partial(gaps.rejected_passages, tenant=tenant.name, digest=gap.digest)
        )
        cited = {passage_digest(each.path, each.text) for each in answer.sources}
        return answer.text != gap.answer and not cited <= rejected


def ranked(found: Sequence[Gap]) -> list[Gap]:
    return sorted(found, key=lambda gap: (-gap.count, -gap.last_asked))


def _gap(tenant: str, members: list[OpenQuestion]) -> Gap:
    return Gap(
        tenant,
        members[0].question,
        sum(each.count for each in members),
        sum(each.declined for each in members),
        sum(each.unsupported for each in members),
        sum(each.rated_down for each in members),
        max(time_of(each.latest) for each in members),
        members[0].answer,
        [Wording(each.question, each.count) for each in members[:_WORDINGS_SHOWN]],
        [each.digest for each in members],
    )
