"""Puts one tenant's next edition in place: warmed, and swapped in by one assignment."""

import asyncio
import logging
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from os.path import commonprefix

from cagserver.corpus.context import LoadContext, Owner
from cagserver.corpus.edition import Candidate, Edition
from cagserver.corpus.interim import Interim
from cagserver.corpus.planning import WARMING, Placement
from cagserver.corpus.retries import Backoff
from cagserver.engines.protocol import OutOfRoom, Prefix, Warmth
from cagserver.errors import explained
from cagserver.retrieval import Index

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 60
_QUICK_PREFILL_SECONDS = 1
"""Requests wait so long for the whole new corpus, which answers better than passages of it."""


class Publisher:
    def __init__(self, tenant: Owner, context: LoadContext) -> None:
        self.edition: Edition | None = None
        self.embedding_trouble: str | None = None
        """Why its passages have no vectors."""
        self.interim = Interim()
        self._tenant, self._context, self._runtime = tenant, context, context.runtime
        self._nothing = Prefix(tenant.kv_owner)
        self._embedding: tuple[Index, asyncio.Task[None]] | None = None
        self._embedding_job: Future[Index | None] | None = None
        self._embedding_retry = Backoff()
        self._is_planned = False

    @property
    def planned(self) -> Placement | None:
        """None once withdrawn, even if a new tenant has taken the name."""
        return self._context.plan.placement(self._tenant.name) if self._is_planned else None

    async def publish(self, candidate: Candidate, *, fresh: bool = False) -> int:
        """As the plan places it. Returns the tokens that were prefilled.

        If that fails, retrieval answers meanwhile.
        """
        old, self._is_planned = self.edition, True
        self._context.plan.set(self._tenant.name, candidate.wish)
        try:
            try:
                return await self._warm_and_swap(candidate, fresh)
            except OutOfRoom:
                if old is None:
                    raise
                self._swap(candidate, WARMING, self._nothing)
                if old.prefix.token_ids:
                    await self._runtime.residency.released(old.prefix, _DRAIN_SECONDS)
                return await self._warm_and_swap(candidate, fresh)
        except Exception as failure:
            error = explained(failure)
            if candidate.options.mode == "full" and old is None:
                self.withdraw()
                raise error from None
            log.warning("Tenant %s is answered by retrieval for now. %s", self._tenant.name, error)
            self._swap(candidate, replace(WARMING, reason=str(error)), self._nothing)
            return 0

    def replace_placement(self, placement: Placement) -> None:
        """For a change that needs no prefill."""
        if (old := self.edition) and old.placement != placement:
            self._swap(old, placement, old.prefix)

    def withdraw(self) -> None:
        edition, self.edition = self.edition, None
        self.interim.end()
        if edition:
            self._runtime.residency.drop(edition.prefix)
        if self._is_planned:
            self._is_planned = False
            self._context.plan.set(self._tenant.name, None)

    async def embedding_ended(self) -> None:
        """Its last batch may store vectors of a document that has been deleted since."""
        if self._embedding:
            await self._ended(self._embedding[1])

    async def _ended(self, embedding: asyncio.Task[None]) -> None:
        if self._embedding_job:
            self._embedding_job.cancel()  # if it is still queued behind other tenants'
        await asyncio.wait([embedding])

    def embed_again_if_due(self) -> None:
        if self.embedding_trouble is None:
            self._embedding_retry.reset()
        elif self._embedding_retry.is_due:
            self._embedding_retry.note_failure()
            self._start_embedding()

    async def _warm_and_swap(self, candidate: Candidate, fresh: bool) -> int:
        engine = self._runtime.engine
        prefix = Prefix(self._tenant.kv_owner, candidate.tokenized.token_ids)
        tokens = reused = len(prefix.token_ids)
        if (planned := self.planned) is None or planned.mode == "retrieval":
            self._swap(candidate, planned, self._nothing)
            return 0
        unchanged = self.edition and self.edition.prefix.key == prefix.key
        with self._runtime.residency.holding(prefix):
            if fresh or not unchanged or engine.health(prefix).cold_reason:
                reused = (await self._warm(candidate, prefix, fresh)).reused_tokens
            # Meanwhile, another tenant may have taken its place.
            self._swap(candidate, self.planned, prefix)
        return tokens - reused

    async def _warm(self, candidate: Candidate, prefix: Prefix, fresh: bool) -> Warmth:
        """If that takes long, retrieval from the new text takes the place of outdated text."""
        name, old = self._tenant.name, self.edition
        swap = partial(self._swap, candidate, WARMING, self._nothing)
        patience = self._patience(candidate, old.prefix if old and not fresh else self._nothing)
        swapping = asyncio.get_running_loop().call_later(patience, swap)
        kept = candidate.tokenized.document_tokens.keys()
        if old is None or old.tokenized.document_tokens.keys() <= kept:
            swapping.cancel()
        label = f"Reading {len(prefix.token_ids):,} tokens of {name} into memory"
        try:
            # The old prefix is kept even so, as the engine reuses the part that is unchanged.
            with (
                self._runtime.residency.holding(old.prefix if old else self._nothing),
                self._context.progress.step(label) as step,
            ):
                warmth = await self._runtime.engine.warm(prefix, step.advance_to, fresh=fresh)
        finally:
            swapping.cancel()
        if warmth.cold_reason:
            log.warning("The corpus of %s is cold. %s", name, warmth.cold_reason)
        return warmth

    def _patience(self, candidate: Candidate, reused: Prefix) -> float:
        """One retrieved prompt would take longer than a smaller prefill, and would hold it up."""
        ids = candidate.tokenized.token_ids
        new_tokens = len(ids) - len(commonprefix([reused.token_ids, ids]))
        is_small = new_tokens <= candidate.options.retrieval_tokens
        return max(_QUICK_PREFILL_SECONDS, self.interim.seconds_left if is_small else 0)

    def _swap(self, candidate: Candidate, placement: Placement | None, prefix: Prefix) -> None:
        if placement is None or not self._is_planned:
            return  # the tenant was removed while it loaded
        prefix = prefix if placement.mode == "full" else self._nothing
        old, index = self.edition, candidate.index
        if old and old.index.passages is index.passages:
            index = old.index  # it may have gained its vectors since the candidate was made
        awaits_vectors = self._runtime.embedder is not None and index.kind == "bm25"
        self._runtime.residency.take(prefix)
        self.edition = Edition(
            candidate.tokenized, candidate.options, index, placement, prefix, awaits_vectors
        )
        if old:
            self._runtime.residency.drop(old.prefix)
        if not old or old.tokenized is not candidate.tokenized:
            self.interim.end()
        if not old or old.index is not index:
            self._start_embedding()

    def _start_embedding(self) -> None:
        """Give the edition its vectors in the background, unless it has them or is getting them."""
        if self.edition is None or not self.edition.awaits_vectors:
            return
        index = self.edition.index
        earlier = self._embedding if self._embedding and not self._embedding[1].done() else None
        if not (earlier and earlier[0] is index):
            work = self._add_vectors(index, earlier[1] if earlier else None)
            self._embedding = index, self._context.tasks.start(work)

    async def _add_vectors(self, index: Index, superseded: asyncio.Task[None] | None) -> None:
        context, name = self._context, self._tenant.name

        def is_served() -> bool:
            return self.edition is not None and self.edition.index is index

        if superseded:
            await self._ended(superseded)
            await context.eraser.erase(name, "vectors")
        if not (self._runtime.embedder and is_served()):
            return
        self._embedding_job = context.embedding_threads.submit(
            index.with_vectors,
            self._runtime.embedder,
            context.state.tenant_folder(name),
            lambda: is_served() and context.traffic.wait_for_lull() and is_served(),
            self._runtime.reranker,
        )
        try:
            fused = await asyncio.wrap_future(self._embedding_job)
        except Exception as error:
            fused, self.embedding_trouble = None, str(explained(error))
            log.warning("%s is searched by words alone. %s", name, self.embedding_trouble)
        if fused and self.edition and is_served():
            self.embedding_trouble = None
            self.edition = replace(self.edition, index=fused, awaits_vectors=False)
            if self.edition.placement.mode == "retrieval" and self.edition.placement != WARMING:
                context.rewarm(name)
        if self._embedding and self._embedding[0] is index:
            self._embedding = None
