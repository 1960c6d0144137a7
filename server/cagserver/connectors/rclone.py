"""A folder in any store that rclone reaches: Google Drive, SharePoint, Dropbox, S3 and others.

`rclone sync` would delete whatever a broken remote fails to list, so this lists, judges the list,
and then copies only what has changed.
"""

import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from cagserver.connectors import programs
from cagserver.connectors.draft import Draft, SyncFailed, size_of
from cagserver.remotes import Remote
from cagserver.settings import inherited_environment

_ALIAS = "cagserver_source"
_OPTIONS = (
    *("--use-json-log", "--ask-password=false", "--use-server-modtime"),
    *("--contimeout=15s", "--timeout=30s", "--retries=1", "--low-level-retries=5"),
)
_LIST = ("lsjson", "--recursive", "--files-only", "--no-mimetype")
_COPY = ("copy", "--files-from-raw=-", "--stats=15s", "--stats-log-level=NOTICE")
_DEFAULTS = {
    # A remote made for another use may export Google Docs as mere links.
    "RCLONE_DRIVE_EXPORT_FORMATS": "docx,xlsx,pptx,svg",
    "RCLONE_DRIVE_SKIP_DANGLING_SHORTCUTS": "true",
}
"""Variables, since an older rclone refuses a flag that it does not know."""
_AS_LISTED = ":local,encoding='Slash,Dot,Ctl,Del':"
"""With this encoding, a copy has exactly the name that the listing gave."""
_CLOCK_SECONDS = 2
"""Many stores keep times to the second, so so new a file may change again and look the same."""
_UNKNOWN_TIME = datetime(2000, 1, 1, tzinfo=UTC).timestamp()
"""For a store that keeps no times, rclone gives this one, or that of 1970."""


@dataclass(frozen=True)
class _Listed:
    size: int
    """0 if it is not known, as for a Google Doc before its export."""
    stamp: str


async def sync(remote: Remote, draft: Draft) -> None:
    listing = await _list(remote, draft)
    if not listing:
        draft.doubt("It lists no files. It is empty, it is not a folder, or access to it is lost.")
    missing = {}
    for path, (file, *namesakes) in listing.items():
        if not draft.admits(path, file.size):
            continue
        if namesakes:
            draft.omit(path, "failed", "several files have this name; rename all but one")
        elif draft.holds(path, file.stamp) and not draft.force:
            draft.keep(path)
        else:
            missing[path] = file
    if missing:
        await _copy(remote, draft, missing)


async def _list(remote: Remote, draft: Draft) -> dict[str, list[_Listed]]:
    began = time.time()
    done = await _rclone(remote, draft, *_LIST, f"{_ALIAS}:")
    if done.code or any(_errors(done)):  # a folder that could not be listed is not empty
        raise SyncFailed(_cause(done))
    listing: dict[str, list[_Listed]] = {}
    for entry in json.loads(done.output.read_bytes()):
        size, modified, stamp = entry["Size"], entry["ModTime"], ""
        with contextlib.suppress(ValueError):
            at = datetime.fromisoformat(modified).timestamp()
            is_new = began - _CLOCK_SECONDS < at < time.time() + _CLOCK_SECONDS
            if at > _UNKNOWN_TIME and not is_new:
                stamp = f"{size} {modified} {entry.get('ID', '')}"
        listing.setdefault(entry["Path"], []).append(_Listed(max(size, 0), stamp))
    return listing


async def _copy(remote: Remote, draft: Draft, files: dict[str, _Listed]) -> None:
    folder, names = draft.scratch.absolute() / "copied", "\n".join(files).encode()
    done = await _rclone(remote, draft, *_COPY, f"{_ALIAS}:", f"{_AS_LISTED}{folder}", given=names)
    causes = dict(_errors(done))
    if done.code and not await _list(remote, draft):  # is it the remote, or only these files?
        raise SyncFailed(_cause(done))
    for path, file in files.items():
        size = size_of(folder / path)
        # After a crash, a file that no error names may yet be cut short.
        if size is None or path in causes or (done.code and file.size not in (0, size)):
            draft.fail(path, causes.get(path, "rclone lists it, but did not copy it"))
        elif file.size or draft.has_room(path, size):
            draft.add(path, folder / path, file.stamp)


async def _rclone(
    remote: Remote, draft: Draft, *arguments: str, given: bytes = b""
) -> programs.Finished:
    """An alias keeps the remote's options, which may hold a password, off the command line."""
    setting = f"RCLONE_CONFIG_{_ALIAS.upper()}"
    alias = {f"{setting}_TYPE": "alias", f"{setting}_REMOTE": remote.address}
    environment = _DEFAULTS | inherited_environment() | alias
    return await programs.run(["rclone", *arguments, *_OPTIONS], environment, draft.scratch, given)


def _errors(done: programs.Finished) -> Iterator[tuple[str, str]]:
    """Each with the file that it is about, if any."""
    for line in done.errors.splitlines():
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if (record := json.loads(line))["level"] in ("error", "critical", "fatal"):
                yield record.get("object", ""), record["msg"].strip()


def _cause(done: programs.Finished) -> str:
    last_line = done.errors.strip().rpartition("\n")[2]
    said = next((message for _, message in _errors(done)), last_line)
    if "didn't find section in config file" in said:
        return "rclone knows no such remote. Make it with `rclone config`, as the server's user."
    said = " ".join(said.split()).rpartition(f'"{_ALIAS}:": ')[2]
    return f"rclone says: {said.rstrip('.')}." if said else f"rclone exited with {done.code}."
