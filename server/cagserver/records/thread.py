"""One thread for the database's blocking calls."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class DatabaseThread:
    """Not an executor, as Python waits for those at exit, and a database may hang for good."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="records", daemon=True)
        self._busy_since: float | None = None

    def run(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        """A job that is cancelled before its turn never runs."""
        if self._thread.ident is None:
            self._thread.start()
        outcome: Future[T] = Future()
        self._jobs.put((job, outcome))
        return asyncio.wrap_future(outcome)

    def busy_seconds(self) -> float:
        """How long the present job has run."""
        since = self._busy_since
        return 0 if since is None else time.monotonic() - since

    def stop(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        for job, outcome in iter(self._jobs.get, None):
            if not outcome.set_running_or_notify_cancel():
                continue
            self._busy_since = time.monotonic()
            try:
                outcome.set_result(job())
            except Exception as error:
                outcome.set_exception(error)
            self._busy_since = None
