"""One commit of a git repository.

Nothing is checked out, so no hook, filter or link of the repository takes effect. Objects go to a
scratch repository that ends with the sync, so a deleted document lingers in no history.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from cagserver import __version__
from cagserver.connectors import programs
from cagserver.connectors.draft import Draft, SyncFailed
from cagserver.connectors.git_hosts import RefKind, file_url
from cagserver.remotes import Remote
from cagserver.settings import inherited_environment

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_LFS_POINTER = re.compile(rb"version https://git-lfs\.\S+\n(?:.+\n)*?size (\d+)\n")
_LONGEST_POINTER = 1024
_NOT_FILES = {
    "120000": "a link; what it leads to is read under its own name, if it is a document here",
    "160000": "a submodule; to read it, add its repository to kb",
}
_FETCH = ("fetch", "--progress", "--no-tags", "--recurse-submodules=no")
_WITHOUT_CONTENTS = "--filter=blob:none"
_HELPER = (
    """!f() { printf 'username=%s\\npassword=%s\\n' "$CAG_GIT_USER" "$CAG_GIT_PASSWORD"; }; f"""
)
_NO_CREDENTIALS = "terminal prompts disabled"


@dataclass(frozen=True)
class _Version:
    kind: RefKind
    name: str
    id: str

    @property
    def refspec(self) -> str:
        folders = {"branch": "refs/heads/", "tag": "refs/tags/", "commit": ""}
        return folders[self.kind] + self.name


@dataclass(frozen=True)
class _File:
    path: str
    blob: str
    url: str


async def sync(remote: Remote, draft: Draft) -> None:
    repository = _Repository(remote, draft)
    await repository.create()
    version = await repository.find_version()
    terms = repr((version, draft.job, __version__))
    if draft.notes.get("synced") == terms and not draft.force and draft.keep_all():
        return
    await repository.fetch(version)
    missing = []
    for file in await repository.files(version):
        if not draft.holds(file.path, file.blob):
            missing.append(file)
        elif draft.has_room(file.path, draft.held[file.path].size):
            draft.keep(file.path, file.url)
    sizes = await repository.fetch_blobs({file.blob for file in missing})
    missing = [file for file in missing if draft.has_room(file.path, sizes[file.blob])]
    contents = await repository.extract({file.blob for file in missing})
    for file in missing:
        await _add(file, contents[file.blob], repository, draft)
    draft.notes = {} if draft.faults else {"synced": terms}


async def _add(file: _File, content: Path, repository: "_Repository", draft: Draft) -> None:
    is_small = content.stat().st_size <= _LONGEST_POINTER
    if pointer := _LFS_POINTER.match(content.read_bytes() if is_small else b""):
        if not draft.has_room(file.path, int(pointer[1])):
            return
        if not shutil.which("git-lfs"):
            return draft.fail(file.path, "it is kept in Git LFS; install git-lfs")
        try:
            content = await repository.git("lfs", "smudge", given=content.read_bytes())
        except SyncFailed as error:
            return draft.fail(file.path, str(error))
        if content.stat().st_size != int(pointer[1]):
            return draft.fail(file.path, "Git LFS is configured to skip it")
    draft.add(file.path, content, file.blob, file.url)


class _Repository:
    def __init__(self, remote: Remote, draft: Draft) -> None:
        self._remote, self._draft = remote, draft
        self._folder = draft.scratch.absolute() / "repository"
        self._environment = _environment(remote, self._folder)

    async def git(self, *arguments: str, given: bytes = b"") -> Path:
        """Returns the file that holds its output."""
        done = await programs.run(
            ["git", *arguments], self._environment, self._draft.scratch, given, self._check_size
        )
        if done.code:
            raise SyncFailed(_cause(done))
        return done.output

    async def create(self, commit: str = "") -> None:
        """Git fetches only between repositories of one hash, which the length of an id shows."""
        shutil.rmtree(self._folder, ignore_errors=True)
        object_format = "sha256" if len(commit) == 64 else "sha1"
        await self.git(
            "init", "--quiet", "--bare", "--template=", f"--object-format={object_format}"
        )

    async def find_version(self) -> _Version:
        name = self._remote.ref.removeprefix("refs/heads/").removeprefix("refs/tags/") or "HEAD"
        if _COMMIT.fullmatch(name):
            return _Version("commit", name, name)
        listing = (await self.git("ls-remote", "--symref", "origin", name)).read_bytes()
        pairs = [line.split("\t") for line in os.fsdecode(listing).splitlines()]
        ids = {ref: value for value, ref in pairs if not value.startswith("ref: ")}
        if name == "HEAD" and name in ids:
            if branch := re.match(rb"ref: refs/heads/(\S+)\tHEAD\n", listing):
                return _Version("branch", os.fsdecode(branch[1]), ids[name])
            return _Version("commit", ids[name], ids[name])
        if (ref := f"refs/heads/{name}") in ids and not self._remote.ref.startswith("refs/tags/"):
            return _Version("branch", name, ids[ref])
        if (ref := f"refs/tags/{name}") in ids:
            return _Version("tag", name, ids[ref])
        if name == "HEAD":
            raise SyncFailed("It has no default branch. Name one, as in REPOSITORY.git@main.")
        raise SyncFailed(f"It has no branch or tag {name}. A commit needs its whole id.")

    async def fetch(self, version: _Version) -> None:
        """Its trees. A server that cannot leave out the files' contents sends those too."""
        await self.create(version.id)
        try:
            await self.git(*_FETCH, "--depth=1", _WITHOUT_CONTENTS, "origin", version.refspec)
        except SyncFailed as error:
            if "shallow" not in str(error):
                raise
            # A plain file server. Git would hang on it in a repository that has seen the filter.
            await self.create(version.id)
            await self.git(*_FETCH, "origin", version.refspec)

    async def files(self, version: _Version) -> list[_File]:
        """Those that are wanted."""
        listing = (await self.git("ls-tree", "-r", "-z", "FETCH_HEAD")).read_bytes()
        within = self._remote.subdirectory and f"{self._remote.subdirectory}/"
        rows = (row.split("\t", 1) for row in os.fsdecode(listing).split("\0") if row)
        entries = [(about.split(), path) for about, path in rows if path.startswith(within)]
        if not entries:
            self._draft.doubt(f"{version.name} has no files in {within or 'it'}.")
        files = []
        for (mode, _, blob), whole_path in entries:
            path = whole_path.removeprefix(within)
            if mode in _NOT_FILES:
                self._draft.omit(path, "ignored", _NOT_FILES[mode])
            elif self._draft.admits(path):
                url = file_url(self._remote.address, version.kind, version.name, whole_path)
                files.append(_File(path, blob, url))
        return files

    async def fetch_blobs(self, blobs: set[str]) -> dict[str, int]:
        """In one request, where git would make one for each. Returns the objects' sizes."""
        sizes = await self._sizes()
        if absent := blobs - sizes.keys():
            await self.git(*_FETCH, _WITHOUT_CONTENTS, "--stdin", "origin", given=_lines(absent))
            sizes = await self._sizes()
        if blobs - sizes.keys():
            raise SyncFailed("The server sent only some of the files.")
        return sizes

    async def extract(self, blobs: set[str]) -> dict[str, Path]:
        contents = {}
        with (await self.git("cat-file", "--batch", given=_lines(blobs))).open("rb") as batch:
            while header := batch.readline():
                blob, _, size = header.decode().split()
                contents[blob] = self._draft.scratch / blob
                contents[blob].write_bytes(batch.read(int(size)))
                batch.readline()
        return contents

    async def _sizes(self) -> dict[str, int]:
        listing = await self.git("cat-file", "--batch-check", "--batch-all-objects", "--unordered")
        return {
            blob: int(size) for blob, _, size in map(str.split, listing.read_text().splitlines())
        }

    def _check_size(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # a pack is renamed once it is whole
            packs = self._folder.glob("objects/pack/*")
            self._draft.require_within_limit(sum(pack.stat().st_size for pack in packs))


def _lines(blobs: Iterable[str]) -> bytes:
    return "".join(f"{blob}\n" for blob in blobs).encode()


def _environment(remote: Remote, folder: Path) -> dict[str, str]:
    """Holds the URL and the credentials, which so stand in no command line and no file."""
    environment = inherited_environment()
    for name in ("WORK_TREE", "OBJECT_DIRECTORY", "COMMON_DIR", "INDEX_FILE", "NAMESPACE"):
        environment.pop(f"GIT_{name}", None)  # set if a hook of another repository runs us
    count = int(environment.get("GIT_CONFIG_COUNT") or 0)
    for key, value in _configuration(remote):
        environment |= {f"GIT_CONFIG_KEY_{count}": key, f"GIT_CONFIG_VALUE_{count}": value}
        count += 1
    return environment | {
        "GIT_CONFIG_COUNT": str(count),
        "GIT_DIR": str(folder),
        "GIT_TERMINAL_PROMPT": "0",
        "GIT_LFS_FORCE_PROGRESS": "1",
        "GCM_INTERACTIVE": "never",
        "SSH_ASKPASS_REQUIRE": "never",
        "LANGUAGE": "en",
        "CAG_GIT_USER": remote.user,
        "CAG_GIT_PASSWORD": remote.password,
    }


def _configuration(remote: Remote) -> Iterator[tuple[str, str]]:
    yield "remote.origin.url", remote.address
    yield "core.hooksPath", os.devnull
    yield "maintenance.auto", "false"
    yield "fetch.unpackLimit", "1"
    yield "fetch.negotiationAlgorithm", "noop"
    if remote.user or remote.password:
        parts = urlsplit(remote.address)
        section = f"credential.{parts.scheme}://{parts.netloc}"
        yield f"{section}.username", remote.user
        if remote.password:
            yield f"{section}.helper", ""  # or one of the machine's would store the password
        yield f"{section}.helper", _HELPER


def _cause(done: programs.Finished) -> str:
    """What git said, less its progress."""
    if _NO_CREDENTIALS in done.errors:
        return (
            "It needs credentials, or does not exist. Give this machine's git a credential helper, "
            "or write git+https://USER:TOKEN@HOST/…."
        )
    lines = [line.strip() for line in done.errors.splitlines()]
    said = [
        line
        for line in lines
        if line and not re.search(r": +\d+% |objects: |^(warning|hint)", line)
    ]
    fatal = next((n for n, line in enumerate(said) if line.startswith("fatal: ")), len(said))
    words = " ".join(said[max(0, fatal - 2) : fatal + 1]).replace("fatal: ", "")
    return f"git says: {words.rstrip('.')}." if words else f"git exited with {done.code}."
