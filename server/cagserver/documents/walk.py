"""Finds a selection's files. The walk itself opens none."""

import os
import re
import stat
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from cagserver.documents.conversion import Unreadable
from cagserver.documents.corpus import FileReport
from cagserver.documents.filetypes import SCANNABLE, Verdict, is_litter, refusal, suffix_of
from cagserver.documents.selection import FolderGone, Limits, Mirror, Selection, printable
from cagserver.documents.sites import generated, is_site
from cagserver.errors import CagError

_OWN: Verdict = ("ignored", "the server's configuration and state are never documents")
_EXCLUDED: Verdict = ("ignored", "matches an exclude pattern")
_NOT_INCLUDED: Verdict = ("ignored", "matches no include pattern")
_HIDDEN: Verdict = ("ignored", "hidden or temporary")
_LINK_TO_HIDDEN: Verdict = ("ignored", "a link to something hidden or temporary")
_LINK_OUT: Verdict = ("ignored", "a link that leaves the knowledge base's folders")
_GENERATED: Verdict = ("ignored", "only serves a built site; to read it, name it in include")
_WITHHELD = {_OWN, _EXCLUDED, _NOT_INCLUDED, _HIDDEN, _LINK_TO_HIDDEN, _LINK_OUT}


@dataclass(frozen=True)
class Found:
    path: str
    location: str
    """Absolute, and free of links."""
    stamp: tuple[int, ...]
    """Its inode, its size, and when its contents and its inode last changed."""

    def contents(self, limits: Limits, first: int = -1) -> bytes:
        """All its bytes, or the `first` so many."""
        try:
            # The flags guard against a link or a pipe that took the file's place since the walk.
            with os.fdopen(os.open(self.location, os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as opened:
                info = os.fstat(opened.fileno())
                if not stat.S_ISREG(info.st_mode):
                    raise Unreadable("not a regular file")
                if info.st_size > limits.max_file_bytes:
                    raise Unreadable(
                        f"{info.st_size:,} bytes, over the limit of {limits.max_file_bytes:,}; "
                        "split it or raise max_file_bytes"
                    )
                return opened.read(first)
        except OSError as error:
            raise Unreadable(f"cannot be read: {error.strerror}") from error


@dataclass(frozen=True)
class _Place:
    prefix: str
    relative: str
    location: str
    in_site: bool = False
    is_generated: bool = False


def snapshot(selection: Selection, limits: Limits) -> Hashable:
    """Differs from the last one if a read might give other documents or failures."""
    try:
        entries = walk(selection, limits)
    except CagError as error:
        return str(error)
    return tuple(entry for entry in entries if _counts(entry))


def walk(selection: Selection, limits: Limits) -> list[Found | FileReport]:
    """The files to read and a report on everything else, sorted by path."""
    entries, count = [], 0
    for entry in _Walk(selection).entries():
        entries.append(entry)
        count += _counts(entry) and suffix_of(entry.path) not in SCANNABLE
        if count > limits.max_files:
            raise CagError(
                f"The knowledge base has more than {limits.max_files:,} files. "
                "Exclude some, or raise max_files."
            )
    return sorted(entries, key=lambda entry: entry.path)


def name_judge(selection: Selection, prefix: str) -> Callable[[str], Verdict | None]:
    """Tells why a file at a path within one of the folders would not be read, before it exists."""
    judge = _Walk(selection)._judge_name

    def verdict(relative: str) -> Verdict | None:
        if any(map(is_litter, relative.split("/"))):
            return _HIDDEN
        return judge(_Place(prefix, relative, relative), printable(relative))

    return verdict


def is_withheld(status: str, reason: str | None) -> bool:
    """Whether a file was kept out on purpose. Then even its name is only for the operator."""
    return (status, reason) in _WITHHELD


def _counts(entry: Found | FileReport) -> bool:
    return isinstance(entry, Found) or entry.status == "failed"


def _patterns(setting: str, lines: tuple[str, ...]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(lines)
    except (ValueError, re.error) as error:
        raise CagError(f"{setting} takes patterns as in .gitignore: {error}") from error


def _matches(patterns: GitIgnoreSpec, prefix: str, relative: str) -> bool:
    return bool(patterns) and (
        patterns.match_file(relative) or (bool(prefix) and patterns.match_file(prefix + relative))
    )


class _Walk:
    """Links wait until all else is seen, so a file keeps its own name and is read only once."""

    def __init__(self, selection: Selection) -> None:
        self._include = _patterns("include", selection.include)
        self._exclude = _patterns("exclude", selection.exclude)
        self._named_suffixes = {suffix_of(pattern) for pattern in selection.include}
        self._named_files = {Path(pattern).name for pattern in selection.include}
        self._entries = selection.readable_roots()
        self._roots = [_Place(r.prefix, "", r.location) for r in self._entries]
        self._mirrors = tuple(
            f"{r.location}/" for r in self._entries if isinstance(r.entry, Mirror)
        )
        self._never = [os.path.realpath(path) for path in selection.never]
        self._never_inodes = set()
        for path in selection.never:
            with suppress(OSError):
                info = path.stat()
                self._never_inodes.add((info.st_dev, info.st_ino))
        self._seen: dict[str, str] = {}
        self._pending: deque[_Place] = deque()
        self._links: deque[_Place] = deque()

    def entries(self) -> Iterator[Found | FileReport]:
        for root, given in zip(self._roots, self._entries, strict=True):
            try:
                if root.location not in self._seen:
                    self._enter(root)
            except OSError as error:
                raise FolderGone(
                    f"Cannot read the folder {given.entry}: {error.strerror}. "
                    "Check its path, its mount and its permissions."
                ) from error
        while self._pending or self._links:
            follow = not self._pending
            place = (self._links if follow else self._pending).popleft()
            if entry := self._visit(place, follow):
                yield entry

    def _enter(self, folder: _Place) -> None:
        with os.scandir(folder.location) as listing:
            children = {child.name: child for child in listing}
        in_site = folder.in_site or is_site(children)
        unwanted = generated(children) - self._named_files if in_site else set()
        for name, child in sorted(children.items()):
            relative = folder.relative + printable(name)
            place = _Place(folder.prefix, relative, child.path, in_site, name in unwanted)
            (self._links if child.is_symlink() else self._pending).append(place)
        self._seen[folder.location] = folder.prefix + folder.relative or "the folder itself"

    def _visit(self, place: _Place, follow: bool) -> Found | FileReport | None:
        location = os.path.realpath(place.location) if follow else place.location
        info, trouble = None, None
        try:
            info = os.lstat(location)
        except OSError as error:
            trouble = error.strerror
        is_folder = info is not None and stat.S_ISDIR(info.st_mode)
        relative = place.relative + "/" * is_folder
        path = place.prefix + relative
        verdict = (
            self._judge_name(place, relative)
            or (self._judge_target(location, is_folder) if follow else None)
            or self._judge_identity(location, info)
        )
        if verdict:
            return FileReport(path, *verdict)
        if follow and (info is None or stat.S_ISLNK(info.st_mode)):
            return FileReport(path, "failed", "a link that leads nowhere; repair or remove it")
        if info is None:
            return FileReport(path, "failed", f"cannot be read: {trouble}")
        if is_folder:
            try:
                self._enter(_Place(place.prefix, relative, location, place.in_site))
            except OSError as error:
                return FileReport(path, "failed", f"cannot be listed: {error.strerror}")
            return None
        if not stat.S_ISREG(info.st_mode):
            return FileReport(path, "ignored", "not a regular file")
        self._seen[location] = path
        # A mirror's files are never rewritten, but each sync links them anew.
        changed = 0 if location.startswith(self._mirrors) else info.st_ctime_ns
        stamp = (info.st_ino, info.st_size, info.st_mtime_ns, changed)
        return Found(path, location, stamp)

    def _judge_name(self, place: _Place, relative: str) -> Verdict | None:
        name = place.location.rpartition("/")[2]
        if is_litter(name):
            return _HIDDEN
        if _matches(self._exclude, place.prefix, relative):
            return _EXCLUDED
        if place.is_generated:
            return _GENERATED
        if relative.endswith("/"):
            return None
        if self._include and not _matches(self._include, place.prefix, relative):
            return _NOT_INCLUDED
        suffix = suffix_of(name)
        verdict = refusal(suffix)
        asked_for = verdict and verdict[0] == "ignored" and suffix in self._named_suffixes
        return None if asked_for else verdict

    def _judge_target(self, location: str, is_folder: bool) -> Verdict | None:
        target = Path(location)
        root = next((root for root in self._roots if target.is_relative_to(root.location)), None)
        if root is None:
            return _LINK_OUT
        inside = target.relative_to(root.location)
        # Kubernetes mounts each file of a ConfigMap as a link into a folder named "..<date>".
        if any(is_litter(part) and not part.startswith("..") for part in inside.parts):
            return _LINK_TO_HIDDEN
        if _matches(self._exclude, root.prefix, inside.as_posix() + "/" * is_folder):
            return _EXCLUDED
        return None

    def _judge_identity(self, location: str, info: os.stat_result | None) -> Verdict | None:
        nevers = () if location.startswith(self._mirrors) else self._never  # in the state folder
        if (
            location.lower().endswith("/cag.toml")
            or any(f"{location}/".startswith(f"{never}/") for never in nevers)
            or (info is not None and (info.st_dev, info.st_ino) in self._never_inodes)
        ):
            return _OWN
        if location in self._seen:
            return "ignored", f"the same as {self._seen[location]}"
        return None
