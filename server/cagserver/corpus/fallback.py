"""What answers after a load that failed or was refused: no text that is known to be outdated."""

import os
from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from cagserver.corpus.edition import TokenizedCorpus
from cagserver.documents import Selection
from cagserver.documents.corpus import Corpus, FileReport
from cagserver.documents.selection import Root
from cagserver.documents.walk import Found, is_withheld, name_judge

NO_ROOM = "left out, as the documents have outgrown full mode"
OUTGROWN = f"{NO_ROOM}; its earlier text no longer answers"
OUTDATED = "left out, as it has changed while the documents cannot be loaded"
NOT_SERVED = "left out, as the documents cannot be loaded"
LEFT_OUT = (NO_ROOM, OUTGROWN, OUTDATED, NOT_SERVED)
"""The reasons of files that are not served, through no fault of their own."""


def leaving_out(corpus: Corpus, reasons: Mapping[str, str | None]) -> Corpus:
    """Without these paths' documents. Each is listed as failed, unless its reason is None."""
    documents = tuple(document for document in corpus.documents if document.path not in reasons)
    files = tuple(
        FileReport(file.path, "failed", reasons[file.path]) if file.path in reasons else file
        for file in corpus.files
        if reasons.get(file.path, "") is not None
    )
    return replace(corpus, documents=documents, files=files)


def part_that_fits(
    wanted: TokenizedCorpus, served: TokenizedCorpus, fits: Callable[[Corpus], bool]
) -> Corpus:
    """Unchanged documents stay. Edits follow while there is room, those that grew least first.

    New documents come last, so that none takes the place of one that people already rely on.
    """
    displaced = (file.path for file in served.corpus.files if file.reason in (OUTGROWN, OUTDATED))
    earlier = dict.fromkeys(displaced, 0)
    earlier |= {path: served.document_tokens[each.digest] for path, each in served.by_path.items()}
    growth = {
        path: wanted.document_tokens[each.digest] - earlier.get(path, 0)
        for path, each in wanted.by_path.items()
        if each.digest not in served.document_tokens
    }
    waiting = sorted(growth, key=lambda path: (path not in earlier, growth[path]))

    def taking(count: int) -> Corpus:
        reasons = {path: OUTGROWN if path in earlier else NO_ROOM for path in waiting[count:]}
        return leaving_out(wanted.corpus, reasons)

    counts = range(1, len(waiting) + 1)
    return taking(bisect_left(counts, True, key=lambda count: not fits(taking(count))))


@dataclass(frozen=True)
class FileStamps:
    """How the files stood at the last whole reading. They can be checked without a walk."""

    folders: Mapping[tuple[Root, str], list[Found]] = field(default_factory=dict)
    """By their folder, and where that led then."""

    @classmethod
    def of(cls, selection: Selection, snapshot: Hashable) -> Self:
        roots = sorted(selection.roots(), key=lambda root: -len(root.prefix))
        files: list[list[Found]] = [[] for _ in roots]
        for entry in snapshot if isinstance(snapshot, tuple) else ():
            if isinstance(entry, Found):
                owners = (n for n, root in enumerate(roots) if entry.path.startswith(root.prefix))
                files[next(owners, -1)].append(entry)
        return cls({(root, root.location): own for root, own in zip(roots, files, strict=True)})

    @property
    def has_local_files(self) -> bool:
        return any(own and isinstance(root.entry, Path) for (root, _), own in self.folders.items())

    def outdated(self, selection: Selection, *, in_grace: bool) -> dict[str, str | None]:
        """For `leaving_out`. `in_grace` spares a folder that has lost every file, as it may be a
        dropped mount. What a source has deleted does not return."""
        places = {root.location for root in selection.roots()}
        reasons: dict[str, str | None] = {}
        for (root, location), files in self.folders.items():
            infos, judge = list(map(_info, files)), name_judge(selection, root.prefix)
            is_away = in_grace and isinstance(root.entry, Path) and not any(infos)
            is_replaced = not in_grace and location not in places
            for file, info in zip(files, infos, strict=True):
                verdict = judge(file.path.removeprefix(root.prefix))
                if (verdict and is_withheld(*verdict)) or not (info or is_away):
                    reasons[file.path] = None
                elif info and (is_replaced or _differs(file, info)):
                    reasons[file.path] = OUTDATED
        return reasons


def _info(file: Found) -> os.stat_result | None:
    try:
        return os.lstat(file.location)
    except OSError:
        return None


def _differs(file: Found, info: os.stat_result) -> bool:
    *stamp, changed = file.stamp  # which is 0 in a mirror
    is_same = stamp == [info.st_ino, info.st_size, info.st_mtime_ns]
    return not (is_same and changed in (0, info.st_ctime_ns))
