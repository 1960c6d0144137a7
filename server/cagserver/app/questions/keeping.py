"""The parts that keep the questions, put together and kept running."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from cagserver.answer.pipeline import Answering
from cagserver.app.questions.gaps import Gaps
from cagserver.app.questions.grouping import Grouper
from cagserver.app.questions.outdated import OutdatedAnswers
from cagserver.app.questions.recorder import WRITE_SECONDS, Recorder
from cagserver.app.questions.retention import Retention
from cagserver.app.removals import Removals
from cagserver.auth.tenants import Tenant, Tenants
from cagserver.cache.patterns import may_cache
from cagserver.corpus.edition import Edition
from cagserver.corpus.eraser import Eraser
from cagserver.errors import Overloaded, Unavailable
from cagserver.models.embedding import Embedder
from cagserver.prompt.events import End, Start
from cagserver.prompt.question import CacheControl, Question
from cagserver.records.backup import RESTORED_NOTE
from cagserver.records.database import Records
from cagserver.records.questions.writing import GAP_VERDICTS
from cagserver.records.uploads import Uploads
from cagserver.state import State
from cagserver.tasks.background import BackgroundTasks
from cagserver.tasks.traffic import Traffic

_UPKEEP_SECONDS = 2
_PREPARE_SECONDS = 300
_RETRY_SECONDS = 30


class QuestionRecords:
    def __init__(
        self,
        records: Records,
        state: State,
        tenants: Tenants,
        served: Callable[[str], Edition | None],
        answering: Answering,
        embedder: Embedder,
        traffic: Traffic,
        removed: Removals,
    ) -> None:
        self.records, self._served = records, served
        self.recorder = Recorder(records)
        self.retention = Retention(records, self.recorder, removed, state)
        uploads = Uploads(records, removed.hidden)
        self.outdated = OutdatedAnswers(records, self.recorder, tenants, uploads, served)
        self._grouper = Grouper(records, embedder)
        self.gaps = Gaps(records, self.recorder, self.retention, self._grouper, answering, traffic)
        self._state, self._tenants, self._traffic = state, tenants, traffic
        self._restored_at = state.recall(RESTORED_NOTE)
        self._asking_again: dict[str, asyncio.Task[None]] = {}
        self._with_new_gaps: set[str] = set()
        self._tasks = BackgroundTasks()

    def add_places_to(self, eraser: Eraser) -> None:
        eraser.add_place("records", self._purge)
        eraser.add_place(
            "tenant_records", lambda name, at: self.retention.erase_removed(name, float(at))
        )
        eraser.add_place("outdated_answers", lambda name, _: self.outdated.erase(name))
        eraser.add_place(
            "recorded_answers", lambda name, _: self.outdated.erase(name, spares_absent=False)
        )

    def start(self, on_restore: Callable[[], Awaitable[None]]) -> None:
        self._tasks.repeat(self.recorder.upkeep, WRITE_SECONDS)
        self._tasks.repeat(lambda: self.retention.upkeep(self._tenants), _UPKEEP_SECONDS)
        self._tasks.repeat(self.outdated.upkeep, _UPKEEP_SECONDS)
        self._tasks.repeat(lambda: self._notice_a_restore(on_restore), _UPKEEP_SECONDS)
        self._tasks.repeat(self._prepare_lists, _PREPARE_SECONDS, at_once=False)

    def note(
        self, id: str, tenant: Tenant, question: Question, end: End, start: Start, is_public: bool
    ) -> None:
        if tenant.settings.days_recorded and not tenant.is_removed:
            edition, answer = self._served(tenant.name), end.answer
            is_outdated = edition is None or edition.corpus.version != answer.corpus
            self.recorder.note(
                id, tenant.name, question, answer, start.cache, is_public, is_outdated
            )
            if answer.verdict in GAP_VERDICTS:
                self._with_new_gaps.add(tenant.name)

    def follow_corpus(self, name: str) -> None:
        """After a start or a reload."""
        self.outdated.note_corpus(name)
        self._start_asking(name)

    async def close(self) -> None:
        await self._tasks.close()
        await self.recorder.close()
        await self._grouper.close()

    def _start_asking(self, name: str) -> None:
        self._stop_asking(name)
        if (tenant := self._tenants.get(name)) and tenant.settings.days_recorded:
            self._asking_again[name] = self._tasks.start(self._ask_again(tenant))

    async def _ask_again(self, tenant: Tenant) -> None:
        while not tenant.is_removed and self._served(tenant.name):
            version = self.outdated.note_corpus(tenant.name)
            with contextlib.suppress(Unavailable, Overloaded):
                return await self.gaps.ask_again(tenant, version)
            await asyncio.sleep(_RETRY_SECONDS)

    def _stop_asking(self, name: str) -> bool:
        """Whether it was under way."""
        earlier = self._asking_again.pop(name, None)
        return earlier is not None and earlier.cancel()

    async def _purge(self, name: str, digest: str) -> None:
        was_asking = self._stop_asking(name)
        await self.retention.purge(name, digest)
        if was_asking and digest:
            self._start_asking(name)

    async def _notice_a_restore(self, on_restore: Callable[[], Awaitable[None]]) -> None:
        if (restored_at := self._state.recall(RESTORED_NOTE)) != self._restored_at:
            self._restored_at = restored_at
            await on_restore()
            self.outdated.check_again()

    async def _prepare_lists(self) -> None:
        """So that they open grouped. Only where the semantic cache has loaded the model anyway."""
        names, self._with_new_gaps = self._with_new_gaps, set()
        for tenant in filter(None, map(self._tenants.get, names)):
            if tenant.settings.semantic != "off" and tenant.settings.cache_ttl:
                await self._traffic.lull()
                with contextlib.suppress(Unavailable):
                    await self.gaps.of(tenant)


async def records_a_bypass(
    tenant: Tenant, question: Question, control: CacheControl, is_public: bool
) -> bool:
    """Only if it passed the caches by for no other reason than that they are off."""
    options = tenant.settings
    if options.cache_ttl or control.no_store or not options.days_recorded:
        return False
    return await may_cache(options, question, tenant.gate_for(is_public).threads)
