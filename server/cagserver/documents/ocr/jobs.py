"""The files that wait for OCR, in the server's process. `session` is the other end."""

import threading
import time
from collections.abc import Callable, Container, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from cagserver.documents.cache import ConversionCache, key_of, name_for
from cagserver.documents.child import Converter, Interrupted, TimedOut
from cagserver.documents.conversion import Conversion, Unreadable
from cagserver.documents.filetypes import SCANNABLE, suffix_of
from cagserver.documents.ocr.scans import MOST_PAGES, Scan
from cagserver.documents.selection import Limits
from cagserver.documents.walk import Found

_MOST_FAULTS = 3  # pages that time out or crash, before the rest of their file is given up
_PATIENCE_SECONDS = 10


class _Suspended(Exception):
    """The turn is over. The job keeps the pages that it has read."""


@dataclass(eq=False)
class Job:
    file: Found
    pages: int
    key: str = ""
    """Of the contents that `scans` come from."""
    scans: list[str] = field(default_factory=list)
    faults: int = 0

    @property
    def is_picture(self) -> bool:
        return suffix_of(self.file.path) in SCANNABLE


def pages_name(file: Found) -> str:
    """Its scans are cached under this, a dash and their digest, so they outlast an edit."""
    return name_for("pages", file.path)


def photo_name(file: Found) -> str:
    """Of the entry that says why a picture is no document. It spares reading the file."""
    return name_for("photo", file.path, file.stamp[1:3])


def size_name(file: Found) -> str:
    """Of the entry that says that a picture of this size has text, so that a copy is recognised."""
    return name_for("size", file.stamp[1])


class OcrQueue:
    """A reading of the folders fills it, and `work` empties it from another thread."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """A reading holds it throughout, so that nothing is stored for a file that is gone."""
        self._jobs: dict[str, Job] = {}
        self._finished: dict[str, Conversion] = {}
        self._entries: dict[str, Any] = {}
        """As in the cache, which may not be writable, and takes nothing that timed out."""
        self._cache, self._limits = ConversionCache(None), Limits()

    def __bool__(self) -> bool:
        return bool(self._jobs or self._finished)

    @property
    def has_finished(self) -> bool:
        return bool(self._finished)

    @property
    def pages_left(self) -> int:
        return sum(max(job.pages - len(job.scans), 0) for job in list(self._jobs.values()))

    def recall(self, name: str) -> Any:
        return self._entries.get(name)

    def refill(
        self, jobs: list[Job], used: Container[str], cache: ConversionCache, limits: Limits
    ) -> None:
        """Documents come before pictures, and short ones before long ones."""
        with self.lock:
            earlier, waiting = self._jobs, {}
            for job in sorted(jobs, key=lambda job: (job.is_picture, job.pages)):
                old = earlier.get(job.file.path)
                waiting[job.file.path] = old if old and old.file == job.file else job
            self._jobs, self._finished, self._cache, self._limits = waiting, {}, cache, limits
            self._entries = {name: each for name, each in self._entries.items() if name in used}

    def clear(self) -> None:
        self.refill([], (), self._cache, self._limits)

    def take_finished(self) -> dict[str, Conversion]:
        """By path: what has been read since the last reading of the folders."""
        with self.lock:
            finished, self._finished = self._finished, {}
        return finished

    def work(self, seconds: float, pause: Callable[[], bool]) -> None:
        """Until the first page that ends after `seconds`, or until `pause` returns False."""
        deadline = time.monotonic() + seconds
        with closing(Converter(self._limits)) as converter, suppress(_Suspended):
            while time.monotonic() < deadline and pause() and (job := self._next()):
                self._read(job, converter, partial(self._answer, job, deadline, pause))

    @contextmanager
    def _between_readings(self) -> Iterator[None]:
        """A long reading ends the turn, or it would hold up the scans of other tenants."""
        if not self.lock.acquire(timeout=_PATIENCE_SECONDS):
            raise _Suspended
        try:
            yield
        finally:
            self.lock.release()

    def _next(self) -> Job | None:
        with self._between_readings():
            return next(iter(self._jobs.values()), None)

    def _read(self, job: Job, converter: Converter, answer: Callable[[Any], object]) -> None:
        suffix = suffix_of(job.file.path)
        try:
            data = job.file.contents(self._limits)
        except Unreadable as error:
            job.key = ""
            return self._finish(job, Conversion(reason=str(error)))
        if (key := key_of(data, suffix, self._limits)) != job.key:
            job.key, job.scans[:], job.faults = key, [], 0
        known = self.recall(key) or self._cache.get(key)
        if known and not known["unread_scans"]:
            return self._finish(job, Conversion(**known))
        try:
            self._finish(job, converter.convert(data, suffix, job.scans, answer))
        except Interrupted as error:
            job.faults += 1
            if job.faults > _MOST_FAULTS:
                return self._finish(job, Conversion(reason=str(error)))
            lost = Scan("slow" if isinstance(error, TimedOut) else "crashed").to_json()
            job.scans += [lost] * (MOST_PAGES if job.faults == _MOST_FAULTS else 1)

    def _answer(
        self, job: Job, deadline: float, pause: Callable[[], bool], message: dict[str, Any]
    ) -> object:
        goes_on = "pause" not in message or pause()
        with self._between_readings():
            if not goes_on or self._jobs.get(job.file.path) is not job:
                raise _Suspended
            if "find" in message:
                return self._cache.get(f"{pages_name(job.file)}-{message['find']}")
            if "scan" in message:
                job.scans.append(message["scan"])
                if message["digest"]:
                    self._cache.put(f"{pages_name(job.file)}-{message['digest']}", message["scan"])
                if len(job.scans) != job.pages and time.monotonic() > deadline:
                    raise _Suspended
        return None

    def _finish(self, job: Job, result: Conversion) -> None:
        entries: dict[str, object] = {}
        if job.key and job.is_picture and not result.text:
            entries[photo_name(job.file)] = asdict(result)
        elif job.key:
            entries[job.key] = asdict(result)
            entries |= {size_name(job.file): True} if job.is_picture else {}
        with self._between_readings():
            if self._jobs.get(job.file.path) is job:
                self._entries |= entries
                for name, entry in entries.items() if not job.faults else ():
                    self._cache.put(name, entry)
                self._finished[job.file.path] = result
                del self._jobs[job.file.path]
