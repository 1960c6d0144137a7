"""Reads a selection into a corpus."""

import logging
import math
import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cagserver.documents.cache import ConversionCache, key_of
from cagserver.documents.child import Converter, Interrupted, TimedOut
from cagserver.documents.conversion import NO_TEXT_IN_PICTURE, Conversion, Unreadable
from cagserver.documents.corpus import Corpus, Document, FileReport
from cagserver.documents.filetypes import (
    ONLY_LINKS,
    SCANNABLE,
    is_picture,
    needs_converter,
    suffix_of,
)
from cagserver.documents.formats.dispatch import convert
from cagserver.documents.ocr.jobs import Job, OcrQueue, pages_name, photo_name, size_name
from cagserver.documents.selection import Limits, Selection
from cagserver.documents.walk import Found, walk

log = logging.getLogger(__name__)

_LONGEST_TEXT_IN_PROCESS = 256 * 2**10
"""Longer text gets the child's limits of time and memory too."""
_PROGRESS_SECONDS = 5
_UNSEEN_PICTURE = "a picture that OCR has yet to look at"
# Timeouts say as much about the machine's load as about the file, so a restart forgets them.
_timeouts: dict[tuple[Selection, Limits], dict[str, Conversion]] = {}


def read(
    selection: Selection,
    limits: Limits,
    cache_folder: Path | None,
    ocr: OcrQueue | None = None,
    prunes: bool = True,
) -> Corpus:
    """Blocks while it reads every file's contents. `cache_folder` is this selection's alone.

    Scans are left in `ocr`. Without it, they are read too. `prunes` erases the conversions of
    files that are gone.
    """
    queue = OcrQueue() if ocr is None else ocr
    with queue.lock, closing(_Reader(selection, limits, cache_folder, queue)) as reader:
        outcomes = [
            (entry, None)
            if isinstance(entry, FileReport)
            else _outcome(entry.path, reader.convert(entry))
            for entry in walk(selection, limits)
        ]
        corpus = replace(_corpus(outcomes), is_pruned=reader.finish(prunes))
    return replacing(corpus, _read_scans(queue)) if ocr is None and queue else corpus


def _read_scans(queue: OcrQueue) -> Corpus:
    due = time.monotonic() + _PROGRESS_SECONDS

    def go_on() -> bool:
        nonlocal due
        if time.monotonic() > due:
            log.info("Reading scans and pictures by OCR; pages left: %d", queue.pages_left)
            due = time.monotonic() + _PROGRESS_SECONDS
        return True

    queue.work(math.inf, go_on)
    return converted(queue.take_finished())


def converted(conversions: Mapping[str, Conversion]) -> Corpus:
    return _corpus(_outcome(path, conversion) for path, conversion in conversions.items())


def replacing(corpus: Corpus, newer: Corpus) -> Corpus:
    """With what became of its files in `newer`, which may add none."""
    reports = {file.path: file for file in newer.files}
    paths = {file.path for file in corpus.files}
    documents = [document for document in corpus.documents if document.path not in reports]
    documents += [document for document in newer.documents if document.path in paths]
    return replace(
        corpus,
        documents=tuple(sorted(documents, key=lambda document: document.path)),
        files=tuple(reports.get(file.path, file) for file in corpus.files),
    )


def _corpus(outcomes: Iterable[tuple[FileReport, Document | None]]) -> Corpus:
    pairs = list(outcomes)
    return Corpus(tuple(each for _, each in pairs if each), tuple(report for report, _ in pairs))


def _outcome(path: str, result: Conversion) -> tuple[FileReport, Document | None]:
    if result.text.strip():
        pages = tuple(result.page_starts)
        anchors = tuple((start, fragment) for start, fragment in result.anchors)
        document = Document(path, result.text, pages, result.title, result.url, anchors)
        return FileReport(path, "loaded", result.reason), document
    if result.unread_scans:
        return FileReport(path, "pending", result.reason), None
    if (
        not result.reason
        or result.reason.endswith(ONLY_LINKS)
        or _is_only_a_picture(path, result.reason)
    ):
        return FileReport(path, "ignored", result.reason or "empty"), None
    return FileReport(path, "failed", result.reason), None


def _is_only_a_picture(path: str, reason: str) -> bool:
    """Nobody expects a damaged photo to be read. TIFF is what scanners write."""
    if reason in (NO_TEXT_IN_PICTURE, _UNSEEN_PICTURE):
        return True
    return suffix_of(path) in SCANNABLE - {".tif", ".tiff"} and "OCR" not in reason


class _Reader:
    def __init__(
        self, selection: Selection, limits: Limits, cache_folder: Path | None, ocr: OcrQueue
    ) -> None:
        self._limits, self._ocr = limits, ocr
        self._cache = ConversionCache(cache_folder)
        self._converter = Converter(limits)
        self._source = selection, limits
        self._timeouts: dict[str, Conversion] = {}
        self._used: set[str] = set()
        self._jobs: list[Job] = []

    def convert(self, file: Found) -> Conversion:
        suffix = suffix_of(file.path)
        try:
            if suffix in SCANNABLE and (unread := self._unread_picture(file)):
                return unread
            data = file.contents(self._limits)
        except Unreadable as error:
            return Conversion(reason=str(error))
        if not (needs_converter(data, suffix) or len(data) > _LONGEST_TEXT_IN_PROCESS):
            return convert(data, suffix, self._limits.max_unpacked_bytes)
        result = self._convert_in_child(data, suffix)
        if result.unread_scans:
            self._postpone(file, result.unread_scans)
        self._used.update(f"{pages_name(file)}-{digest}" for digest in result.scan_digests)
        return result

    def _unread_picture(self, file: Found) -> Conversion | None:
        """Only a picture that is known to hold text is read, as a folder may hold thousands."""
        if photo := self._recall(photo_name(file)):
            return Conversion(**photo)
        if self._recall(size_name(file)):
            return None
        if not is_picture(file.contents(self._limits, first=12)):
            raise Unreadable("not a picture that can be read; save it anew")
        self._postpone(file, 1)
        return Conversion(reason=_UNSEEN_PICTURE)

    def _postpone(self, file: Found, pages: int) -> None:
        self._jobs.append(Job(file, pages))
        self._used.add(pages_name(file))

    def _recall(self, name: str) -> Any:
        self._used.add(name)
        return self._ocr.recall(name) or self._cache.get(name)

    def _convert_in_child(self, data: bytes, suffix: str) -> Conversion:
        key = key_of(data, suffix, self._limits)
        if known := self._recall(key):
            return Conversion(**known)
        if timed_out := _timeouts.get(self._source, {}).get(key) or self._timeouts.get(key):
            self._timeouts[key] = timed_out
            return timed_out
        try:
            result = self._converter.convert(data, suffix)
        except Interrupted as error:
            result = Conversion(reason=str(error))
            if isinstance(error, TimedOut):
                self._timeouts[key] = result
        else:
            self._cache.put(key, asdict(result))
        return result

    def finish(self, prunes: bool) -> bool:
        """Hands the scans over, and forgets files that are gone. False if the cache cannot."""
        _timeouts.pop(self._source, None)
        if self._timeouts:  # or each upload's trial folder would leave an entry
            _timeouts[self._source] = self._timeouts
        self._ocr.refill(self._jobs, self._used, self._cache, self._limits)
        return not prunes or self._cache.keep_only(self._used)

    def close(self) -> None:
        self._converter.close()
