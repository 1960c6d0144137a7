"""The records database as the event loop sees it: transactions with a deadline."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from sqlalchemy import Connection

from cagserver.errors import Unavailable
from cagserver.records.backends import backend_for, cause_of
from cagserver.records.transactions import Transactions

T = TypeVar("T")

DEADLINE_SECONDS = 4.0
_DEADLINES_TO_OPEN = 5
"""A start is busy, and checking a large file or loading Alembic meanwhile is no outage."""
_CLOSE_SECONDS = 1.0


class RecordsUnavailable(Unavailable):
    pass


class _DatabaseThread:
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


class Records:
    """Opens and migrates on first use, and again after a failure."""

    def __init__(self, url: str | None, folder: Path) -> None:
        self._backend = backend_for(url, folder)
        self._thread = _DatabaseThread()
        self._transactions = Transactions(self._backend)
        self._closed = False

    async def transact(self, work: Callable[[Connection], T]) -> T:
        """Run `work` in one transaction, off the event loop and in the order of the calls.

        Every failure is `Unavailable`. After one, the work may or may not have been committed.
        """
        try:
            return await self._in_time(work)
        except Exception as error:
            text = cause_of(error, self._backend)
            raise RecordsUnavailable(
                f"Cannot use the records database {self._backend.name}: {text}."
            ) from None

    async def until_done(self, part: Callable[[Connection], bool]) -> None:
        """Long work, a transaction at a time. `part` returns whether more is left."""
        while await self.transact(part):
            pass

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._thread.run(self._transactions.close)
        self._backend.interrupt()
        self._thread.stop()

    async def _in_time(self, work: Callable[[Connection], T]) -> T:
        if self._closed:
            raise RuntimeError("the server is stopping")
        outcome = self._thread.run(lambda: self._transactions.run(work))
        try:
            for _ in range(_DEADLINES_TO_OPEN):
                # Not `wait_for`, which on Python 3.11 can swallow the task's cancellation.
                if (await asyncio.wait([outcome], timeout=DEADLINE_SECONDS))[0]:
                    return outcome.result()
                if not self._transactions.is_opening:
                    break
            else:  # which may rightly take longer, and so goes on
                raise TimeoutError("it is still being checked or migrated")
        finally:
            outcome.cancel()
        # What has only just had its turn is not what hangs.
        if self._thread.busy_seconds() > DEADLINE_SECONDS / 2:
            self._backend.interrupt()
        raise TimeoutError(f"it did not answer within {DEADLINE_SECONDS:g} s")
