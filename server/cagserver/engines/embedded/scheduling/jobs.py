"""Blocking work off the step loop: in order for each owner, and side by side for several."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")


class OwnerJobs:
    """A thread for each job: one that has run torch keeps its OpenMP workers until it ends."""

    def __init__(self) -> None:
        self._latest: dict[str, Future[Any]] = {}

    def submit(self, owner: str, job: Callable[..., T], *arguments: object) -> Future[T]:
        future: Future[T] = Future()
        earlier = self._latest.get(owner)
        self._latest[owner] = future

        def run() -> None:
            if earlier:
                wait([earlier])
            future.set_running_or_notify_cancel()
            try:
                future.set_result(job(*arguments))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="cag-snapshots").start()
        return future

    def join(self) -> None:
        wait(self._latest.values())
