"""Puts together, starts and stops the parts that look after recorded questions."""

import contextlib
from collections.abc import Callable

from cagserver.answer.pipeline import Answering
from cagserver.app.questions.gaps import Gaps
from cagserver.app.questions.grouping import Grouper
from cagserver.app.questions.rechecking import Rechecker
from cagserver.app.questions.recorder import WRITE_SECONDS, Recorder
from cagserver.app.retention.expiry import Expiry
from cagserver.app.retention.outdated import OutdatedAnswers
from cagserver.auth.tenants import Tenant, Tenants
from cagserver.corpus.edition import Edition
from cagserver.corpus.eraser import Eraser
from cagserver.errors import Unavailable
from cagserver.models.embedding import Embedder
from cagserver.prompt.events import End, Start
from cagserver.prompt.question import Question
from cagserver.records.database import Records
from cagserver.records.questions import erasing
from cagserver.records.questions.ids import AFTER_ALL, id_after_now
from cagserver.records.questions.writing import GAP_VERDICTS
from cagserver.records.uploads import Uploads
from cagserver.tasks.background import BackgroundTasks
from cagserver.tasks.traffic import Traffic

_UPKEEP_SECONDS = 2
_PREPARE_SECONDS = 300


class QuestionRecords:
    def __init__(
        self,
        records: Records,
        tenants: Tenants,
        served: Callable[[str], Edition | None],
        answering: Answering,
        embedder: Embedder,
        traffic: Traffic,
        uploads: Uploads,
        expiry: Expiry,
    ) -> None:
        self.records, self._served = records, served
        self._tasks = BackgroundTasks()
        self.recorder = Recorder(records)
        self.outdated = OutdatedAnswers(records, self.recorder, tenants, uploads, served)
        self._grouper = Grouper(records, embedder, self._tasks)
        self.gaps = Gaps(records, self.recorder, expiry, self._grouper)
        self._rechecker = Rechecker(records, self.gaps, served, answering, traffic, self._tasks)
        self._tenants, self._traffic = tenants, traffic
        self._with_new_gaps: set[str] = set()

    def add_places_to(self, eraser: Eraser) -> None:
        eraser.add_place("records", self._purge)
        eraser.add_place("outdated_answers", lambda name, _: self.outdated.erase(name))
        eraser.add_place(
            "recorded_answers", lambda name, _: self.outdated.erase(name, spares_absent=False)
        )

    def start(self) -> None:
        self._tasks.repeat(self.recorder.upkeep, WRITE_SECONDS)
        self._tasks.repeat(self.outdated.upkeep, _UPKEEP_SECONDS)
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

    def follow_corpus(self, tenant: Tenant) -> None:
        """After a start or a reload."""
        self.outdated.note_corpus(tenant.name)
        self._rechecker.start(tenant)

    async def close(self) -> None:
        await self._tasks.close()
        await self.recorder.close()
        self._grouper.close()

    async def _purge(self, name: str, digest: str) -> None:
        """One question's records, or with no digest all."""
        was_asking, before = self._rechecker.stop(name), id_after_now()
        self.recorder.forget()
        await self.records.transact(lambda c: erasing.note_purge(c, name, digest, before, False))
        await self.records.until_done(lambda c: erasing.purge(c, name, digest, AFTER_ALL))
        if was_asking and digest and (tenant := self._tenants.get(name)):
            self._rechecker.start(tenant)

    async def _prepare_lists(self) -> None:
        """So that they open grouped. Only where the semantic cache has loaded the model anyway."""
        names, self._with_new_gaps = self._with_new_gaps, set()
        for tenant in filter(None, map(self._tenants.get, names)):
            if tenant.settings.semantic != "off" and tenant.settings.cache_ttl:
                await self._traffic.lull()
                with contextlib.suppress(Unavailable):
                    await self.gaps.of(tenant)
