"""Background tasks that end with the server, and whose failures are logged."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from cagserver.errors import explained

log = logging.getLogger(__name__)


class BackgroundTasks:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def repeat(
        self, work: Callable[[], Awaitable[object]], seconds: float, *, at_once: bool = True
    ) -> asyncio.Task[None]:
        async def forever() -> None:
            await asyncio.sleep(0 if at_once else seconds)
            while True:
                try:
                    await work()
                except Exception as error:
                    log.warning("%s", explained(error))
                await asyncio.sleep(seconds)

        return self.start(forever())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.warning("%s", explained(error))
