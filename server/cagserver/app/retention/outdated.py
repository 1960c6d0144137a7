"""Erases recorded answers once the words that they may quote have left the documents.

An outage is not a deletion. While a source is away, the answers that may quote it stay.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from cagserver.app.questions.recorder import Recorder, passage_digest
from cagserver.auth.tenants import Tenant, Tenants
from cagserver.corpus.edition import Edition
from cagserver.documents.corpus import Corpus, text_digest
from cagserver.documents.selection import Mirror, Root
from cagserver.errors import Unavailable
from cagserver.records.database import Records
from cagserver.records.questions import erasing
from cagserver.records.uploads import Uploads


class _Lineage(NamedTuple):
    """A corpus that a tenant was seen to serve."""

    version: str
    paths: dict[str, str]
    """By their documents' digests."""
    versions: frozenset[str]
    """Its own, and the earlier ones all of whose documents it still holds."""


@dataclass(frozen=True)
class Absent:
    """What a tenant has, and does not serve just now."""

    sources: dict[str, bool]
    """Whether each is away, by the start of its documents' paths."""
    files: frozenset[str]
    """Uploads that are not live yet, and scans that wait for OCR."""

    @classmethod
    def of(cls, roots: list[Root], corpus: Corpus, uploaded: Collection[str]) -> "Absent":
        """A source that brings no file may be a mount that has dropped, or not yet synced."""
        prefixes = [root.prefix for root in roots]
        seen = {file.path for file in corpus.files if file.status != "ignored"}
        filled = {_source_of(path, prefixes) for path in seen}
        sources = {root.prefix: root.prefix not in filled for root in roots}
        files = {file.path for file in corpus.files if file.status == "pending"}
        for root in roots:
            if isinstance(root.entry, Mirror) and root.entry.remote is None:
                sources[root.prefix] = False
                listed = {file.path for file in corpus.files}
                files |= {root.prefix + name for name in uploaded} - listed
        return cls(sources, frozenset(files))

    def __bool__(self) -> bool:
        return bool(self.files) or any(self.sources.values())

    def __contains__(self, path: str) -> bool:
        source = _source_of(path, self.sources)
        return path in self.files or (source is not None and self.sources[source])


_NOTHING = Absent({}, frozenset())


class OutdatedAnswers:
    def __init__(
        self,
        records: Records,
        recorder: Recorder,
        tenants: Tenants,
        uploads: Uploads,
        served: Callable[[str], Edition | None],
    ) -> None:
        self._records, self._recorder, self._tenants = records, recorder, tenants
        self._uploads, self._served = uploads, served
        self._lineages: dict[str, list[_Lineage]] = {}
        """The present one, and then those with documents that it lacks."""
        self._checked: dict[Tenant, str] = {}
        self._checking: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def note_corpus(self, name: str) -> str:
        """Returns its version."""
        corpus, known = _corpus_of(self._served(name)), self._lineages.get(name, [])
        if not known or known[0].version != corpus.version:
            paths = {text_digest(each.digest): each.path for each in corpus.documents}
            held = [each for each in known if each.paths.keys() <= paths.keys()]
            versions = frozenset([corpus.version]).union(*(each.versions for each in held))
            others = [each for each in known if each not in held]
            self._lineages[name] = [_Lineage(corpus.version, paths, versions), *others]
        return corpus.version

    def check_again(self) -> None:
        """After a restore, whose answers may be of any corpus."""
        self._checked.clear()

    async def upkeep(self) -> None:
        """An outage of the database is for the recorder and the eraser to report."""
        self._checked = {each: self._checked.get(each, "") for each in self._tenants}
        for tenant in self._tenants:
            edition = self._served(tenant.name)
            if edition and edition.corpus.version != self._checked.get(tenant):
                with contextlib.suppress(Unavailable):
                    await self.erase(tenant.name)

    async def erase(self, name: str, *, spares_absent: bool = True) -> None:
        """Goes by what is served now, so it needs to be told nothing of what has changed."""
        async with self._checking[name]:
            if (tenant := self._tenants.get(name)) is None:
                return  # its records wait whole, in case it returns
            await self._recorder.upkeep()
            # First, as the documents that follow must be no older than the answers.
            quoted = await self._records.transact(partial(erasing.quoted, tenant=name))
            uploaded = await self._uploads.listing(name)
            edition, version = self._served(name), self.note_corpus(name)
            present, *earlier = self._lineages[name]
            roots = await asyncio.to_thread(tenant.folders.selection.roots)
            absent = _NOTHING
            if spares_absent:
                absent = await asyncio.to_thread(Absent.of, roots, _corpus_of(edition), uploaded)
            ended = [each for each in earlier if _has_lost_a_document(each, present, absent)]
            standing = await asyncio.to_thread(_passages, edition) | present.versions
            gone = frozenset[str]().union(*(each.versions for each in ended)) - standing

            def is_gone(digest: str, sources: Iterable[str] | None) -> bool:
                """Without `sources`, the digest is a corpus's version."""
                if digest in standing:
                    return False
                if sources is None:
                    return digest in gone or not absent
                return not any(path in absent for path in sources)

            self._recorder.erase_answers(name, is_gone)
            await self._blank(name, [each for each in quoted if is_gone(each, quoted[each])])
            for old in quoted.keys() & present.versions - {version}:  # unknown to a later run
                work = partial(erasing.carry_over, tenant=name, old=old, new=version)
                await self._records.until_done(work)
            self._lineages[name] = [each for each in self._lineages[name] if each not in ended]
            self._checked[tenant] = version

    async def _blank(self, name: str, gone: list[str]) -> None:
        for start in range(0, len(gone), erasing.AT_ONCE):
            some = gone[start : start + erasing.AT_ONCE]
            await self._records.until_done(partial(erasing.erase_answers, tenant=name, gone=some))


def _source_of(path: str, prefixes: Collection[str]) -> str | None:
    """Each prefix is one folder's name, or empty."""
    folder = path.partition("/")[0] + "/"
    return folder if folder in prefixes else "" if "" in prefixes else None


def _has_lost_a_document(old: _Lineage, new: _Lineage, absent: Absent) -> bool:
    return any(old.paths[digest] not in absent for digest in old.paths.keys() - new.paths.keys())


def _corpus_of(edition: Edition | None) -> Corpus:
    return edition.corpus if edition else Corpus(())


def _passages(edition: Edition | None) -> set[str]:
    passages = edition.index.passages if edition else ()
    return {passage_digest(each.path, each.text) for each in passages}
