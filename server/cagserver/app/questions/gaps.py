"""The list of what the documents lack."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from cagserver.app.questions.grouping import Grouper
from cagserver.app.questions.recorder import Recorder
from cagserver.app.retention.expiry import Expiry
from cagserver.auth.tenants import Tenant
from cagserver.records.database import Records
from cagserver.records.questions import gaps
from cagserver.records.questions.gaps import OpenQuestion
from cagserver.records.questions.ids import id_after_now, time_of

MOST_LISTED = 2000
"""Of a tenant's different questions, the most asked first."""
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
        self, records: Records, recorder: Recorder, expiry: Expiry, grouper: Grouper
    ) -> None:
        self._records, self._recorder = records, recorder
        self._expiry, self._grouper = expiry, grouper

    async def of(self, tenant: Tenant) -> GapList:
        found = {each.digest: each for each in await self.most_asked(tenant, MOST_LISTED)}
        if not found:
            return GapList([], 0)
        questions = {digest: each.question for digest, each in found.items()}
        groups, pending = await self._grouper.groups(tenant.name, questions)
        listed = [_gap(tenant.name, [found[each] for each in group]) for group in groups]
        return GapList(ranked(listed), pending)

    async def close(self, tenant: Tenant, digests: Sequence[str], before: str = "") -> None:
        """A question that falls short again is a gap again."""
        before = before or id_after_now()
        await self._recorder.upkeep()
        await self._records.until_done(lambda c: gaps.close(c, tenant.name, digests, before))

    async def most_asked(self, tenant: Tenant, limit: int) -> list[OpenQuestion]:
        await self._recorder.upkeep()
        since = partial(self._expiry.first_reply, tenant=tenant)
        return await self._records.transact(
            lambda c: gaps.most_asked(c, tenant.name, since(c), limit)
        )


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
