"""Puts a tenant's next edition in place: warmed first, then swapped in by one assignment."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from cagserver.app.stack import Stack
from cagserver.auth.tenants import Tenant
from cagserver.chores import Chores
from cagserver.corpus.edition import Edition, Manuscript
from cagserver.corpus.planning import Placement
from cagserver.documents.corpus import Corpus
from cagserver.engines.protocol import OutOfRoom, Prefix
from cagserver.errors import CagError, explained
from cagserver.progress import Progress
from cagserver.retrieval import Index
from cagserver.settings import TenantOptions
from cagserver.state import State
from cagserver.traffic import Traffic

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 60


@dataclass(frozen=True)
class Draft:
    manuscript: Manuscript
    options: TenantOptions
    index: Index


class Publisher:
    def __init__(
        self,
        stack: Stack,
        state: State,
        traffic: Traffic,
        progress: Progress,
        rewarm: Callable[[Tenant], None],
    ) -> None:
        self._stack = stack
        self._state = state
        self._traffic = traffic
        self._progress = progress
        self.rewarm = rewarm
        self._embedding_threads = ThreadPoolExecutor(2, thread_name_prefix="vectors")
        self._embedding: dict[str, tuple[Index, asyncio.Task[None]]] = {}
        self._chores = Chores()

    async def publish(
        self, tenant: Tenant, draft: Draft, placement: Placement, fresh: bool = False
    ) -> int:
        """Returns the tokens that were prefilled. If that fails, retrieval answers meanwhile."""
        nothing = Prefix(tenant.kv_owner)
        if placement.mode == "retrieval":
            self._swap(tenant, draft, placement, nothing)
            return 0
        prefix = Prefix(tenant.kv_owner, draft.manuscript.token_ids)
        was_served = tenant.edition is not None
        meanwhile = Placement("retrieval", "the corpus is being warmed", temporary=True)
        try:
            try:
                return await self._warm_and_swap(tenant, draft, placement, prefix, fresh)
            except OutOfRoom:
                old = tenant.edition.prefix if tenant.edition else nothing
                if not was_served:
                    raise
                self._swap(tenant, draft, meanwhile, nothing)
                if old.token_ids:
                    await self._stack.residency.released(old, _DRAIN_SECONDS)
                return await self._warm_and_swap(tenant, draft, placement, prefix, fresh)
        except Exception as failure:
            error = explained(failure)
            if draft.options.mode == "full" and not was_served:
                raise error from None
            log.warning("Tenant %s is answered by retrieval for now. %s", tenant.name, error)
            self._swap(tenant, draft, replace(meanwhile, reason=str(error)), nothing)
            return 0

    async def withdraw(self, tenant: Tenant) -> None:
        edition, tenant.edition = tenant.edition, None
        if edition:
            self._stack.residency.drop(edition.prefix)
            await self.erase_kv(tenant.kv_owner)
            if embedding := self._embedding.pop(tenant.name, None):
                await asyncio.wait([embedding[1]])
            await self.erase_vectors(tenant, Index(Corpus(()), self._stack.template.count_tokens))

    def start_embedding(self, tenant: Tenant) -> None:
        """Give the edition its vectors in the background, unless it has them or is getting them."""
        if tenant.edition is None or not tenant.edition.awaits_vectors:
            return
        index, embedding = tenant.edition.index, self._embedding.get(tenant.name)
        if not (embedding and embedding[0] is index and not embedding[1].done()):
            work = self._add_vectors(tenant, index, embedding[1] if embedding else None)
            self._embedding[tenant.name] = (index, self._chores.start(work))

    async def erase_vectors(self, tenant: Tenant, kept: Index) -> None:
        try:
            await asyncio.to_thread(kept.forget_others, self._state.tenant_folder(tenant.name))
        except CagError as error:
            log.warning("%s", error)

    async def erase_kv(self, owner: str) -> None:
        try:
            await self._stack.engine.erase(owner)
        except CagError as error:
            log.warning("%s", error)

    async def erase_idle_kv(self) -> None:
        """KV on disk holds documents, and may be from a run with other tenants, keys or modes."""
        resident = self._stack.residency.owners
        if resident != (earlier := set(self._state.recall("kv-owners") or ())):
            for owner in earlier - resident:
                await self.erase_kv(owner)
            self._state.remember("kv-owners", sorted(resident))

    async def close(self) -> None:
        await self._chores.close()
        self._embedding_threads.shutdown(wait=False, cancel_futures=True)

    async def _warm_and_swap(
        self, tenant: Tenant, draft: Draft, placement: Placement, prefix: Prefix, fresh: bool
    ) -> int:
        engine, tokens = self._stack.engine, len(prefix.token_ids)
        unchanged = tenant.edition and tenant.edition.prefix.key == prefix.key
        if unchanged and not fresh and engine.health(prefix).cold_reason is None:
            self._swap(tenant, draft, placement, prefix)
            return 0
        with (
            self._stack.residency.holding(prefix),
            self._progress.step(f"Prefilling {tokens:,} tokens for {tenant.name}") as step,
        ):
            warmth = await engine.warm(prefix, step.advance_to, fresh=fresh)
            if warmth.cold_reason:
                log.warning("The corpus of %s is cold. %s", tenant.name, warmth.cold_reason)
            self._swap(tenant, draft, placement, prefix)
        return tokens - warmth.reused_tokens

    def _swap(self, tenant: Tenant, draft: Draft, placement: Placement, prefix: Prefix) -> None:
        old, index = tenant.edition, draft.index
        if old and old.index.passages is index.passages:
            index = old.index  # it may have gained its vectors since the draft was made
        awaits_vectors = self._stack.embedder is not None and index.kind == "bm25"
        self._stack.residency.take(prefix)
        tenant.edition = Edition(
            draft.manuscript, draft.options, index, placement, prefix, awaits_vectors
        )
        if old:
            self._stack.residency.drop(old.prefix)
        self.start_embedding(tenant)

    async def _add_vectors(
        self, tenant: Tenant, index: Index, superseded: asyncio.Task[None] | None
    ) -> None:
        def is_served() -> bool:
            return tenant.edition is not None and tenant.edition.index is index

        if superseded and not superseded.done():
            # Its last batch may yet store vectors of a document that has been deleted.
            await asyncio.wait([superseded])
            await self.erase_vectors(tenant, index)
        assert self._stack.embedder
        try:
            fused = await asyncio.get_running_loop().run_in_executor(
                self._embedding_threads,
                index.with_vectors,
                self._stack.embedder,
                self._state.tenant_folder(tenant.name),
                lambda: is_served() and self._traffic.wait_for_lull() and is_served(),
            )
        except Exception as error:
            fused, tenant.embedding_trouble = None, str(explained(error))
            log.warning("%s is searched by words alone. %s", tenant.name, tenant.embedding_trouble)
        if fused and tenant.edition and is_served():
            tenant.embedding_trouble = None
            tenant.edition = replace(tenant.edition, index=fused, awaits_vectors=False)
            if tenant.edition.placement.mode == "retrieval":
                self.rewarm(tenant)
        if self._embedding.get(tenant.name, (None,))[0] is index:
            del self._embedding[tenant.name]
