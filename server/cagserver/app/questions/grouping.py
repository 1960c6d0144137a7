"""Groups questions by their meaning."""

import asyncio
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from cagserver.errors import CagError
from cagserver.models.embedding import Embedder, Vectors
from cagserver.records.database import Records
from cagserver.records.questions import gaps
from cagserver.tasks.background import BackgroundTasks

log = logging.getLogger(__name__)

LEAST_COSINE = 0.75
_AT_ONCE = 32
"""Between these, live requests get the embedder."""
_SHORT_LIST = 100
"""One of at most so many questions waits for the model to load. A longer one opens at once."""
_PATIENCE_SECONDS = 0.2
_STORED = np.dtype("<f2")


class Grouped(NamedTuple):
    groups: list[list[str]]
    pending: int
    """Questions that stand alone only until the model has read them."""


def group(vectors: Vectors, least: float = LEAST_COSINE) -> list[list[int]]:
    """Each row joins the closest earlier row that leads a group, or else leads its own.

    All members are close to their leader, so a chain of likenesses cannot join two topics.
    """
    cosines = vectors @ vectors.T
    groups: dict[int, list[int]] = {}
    leads = np.zeros(len(vectors), np.bool_)
    for row in range(len(vectors)):
        to_leaders = np.where(leads, cosines[row], -1)
        if to_leaders[best := int(to_leaders.argmax())] >= least:
            groups[best].append(row)
        else:
            groups[row], leads[row] = [row], True
    return list(groups.values())


class Grouper:
    """Keeps the vectors in the records, so that the model loads only for a new question."""

    def __init__(self, records: Records, embedder: Embedder, tasks: BackgroundTasks) -> None:
        self._records, self._embedder, self._tasks = records, embedder, tasks
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="gaps")
        self._embedding: dict[str, asyncio.Task[None]] = {}

    async def groups(self, tenant: str, questions: Mapping[str, str]) -> Grouped:
        """Of the digests that `questions` has as keys, where earlier ones lead.

        Without the model, each question is a group of its own.
        """
        known = await self._stored(tenant, questions)
        if new := {digest: text for digest, text in questions.items() if digest not in known}:
            if tenant not in self._embedding:
                self._embedding[tenant] = self._tasks.start(self._embed_all(tenant, new))
            patience = None if len(questions) <= _SHORT_LIST else _PATIENCE_SECONDS
            await asyncio.wait([self._embedding[tenant]], timeout=patience)
            known |= await self._stored(tenant, new)
        read = [digest for digest in questions if known.get(digest)]
        rows = await asyncio.to_thread(_group_stored, [known[digest] for digest in read])
        alone = [[digest] for digest in questions if not known.get(digest)]
        pending = len(questions) - len(known) if tenant in self._embedding else 0
        return Grouped([[read[row] for row in members] for members in rows] + alone, pending)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _stored(self, tenant: str, questions: Mapping[str, str]) -> dict[str, bytes]:
        model = self._embedder.name
        work = partial(gaps.stored_vectors, tenant=tenant, model=model, digests=questions)
        return await self._records.transact(work)

    async def _embed_all(self, tenant: str, questions: dict[str, str]) -> None:
        store = partial(gaps.store_vectors, tenant=tenant, model=self._embedder.name)
        digests = list(questions)
        try:
            for start in range(0, len(digests), _AT_ONCE):
                some = {digest: questions[digest] for digest in digests[start : start + _AT_ONCE]}
                found = await asyncio.wrap_future(self._thread.submit(self._embed, some))
                await self._records.transact(partial(store, vectors=found))
        except CagError as error:
            log.warning("Gaps are not grouped by meaning for now. %s", error)
        finally:
            del self._embedding[tenant]

    def _embed(self, questions: dict[str, str]) -> dict[str, bytes]:
        """What the model reads only in part looks like much else: all Chinese does to ours."""
        readable = {d: text for d, text in questions.items() if self._embedder.reads_whole(text)}
        rows = self._embedder.encode(list(readable.values())).astype(_STORED)
        return dict.fromkeys(questions, b"") | dict(zip(readable, map(bytes, rows), strict=True))


def _group_stored(stored: list[bytes]) -> list[list[int]]:
    if not stored:
        return []
    vectors = np.frombuffer(b"".join(stored), _STORED).reshape(len(stored), -1)
    return group(vectors.astype(np.float32))
