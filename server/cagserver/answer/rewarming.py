"""After a start or a reload, answers the most asked questions before anybody has to wait."""

import asyncio
import contextlib
import time

from cagserver.answer.pipeline import Answering
from cagserver.auth.tenants import Tenant
from cagserver.cache.popularity import Popularity
from cagserver.documents.question_files import read_questions
from cagserver.errors import BadRequest
from cagserver.prompt.question import CacheControl, Question
from cagserver.tasks.background import BackgroundTasks


class Rewarmer:
    def __init__(self, popularity: Popularity, answering: Answering) -> None:
        self._popularity = popularity
        self._answering = answering
        self._running: dict[str, asyncio.Task[None]] = {}
        self._tasks = BackgroundTasks()

    def start(self, tenant: Tenant) -> None:
        self.stop(tenant)
        self._running[tenant.name] = self._tasks.start(self._rewarm(tenant))

    def stop(self, tenant: Tenant) -> bool:
        """Whether it was under way."""
        earlier = self._running.pop(tenant.name, None)
        return earlier is not None and earlier.cancel()

    async def close(self) -> None:
        await self._tasks.close()

    async def _rewarm(self, tenant: Tenant) -> None:
        options, planned = tenant.settings, time.monotonic()

        async def answer(questions: list[Question]) -> None:
            for question in questions:
                with contextlib.suppress(BadRequest):  # it was refused when it was asked, too
                    await self._answering.answer_ahead(tenant, question, CacheControl(), planned)

        asked = await self._popularity.top_requests(tenant.name, options.warm_top)
        await answer([question for question, count in asked if count > 1])
        if options.warm_file:
            listed = await asyncio.to_thread(read_questions, options.warm_file)
            await answer([Question(text) for text in listed])
