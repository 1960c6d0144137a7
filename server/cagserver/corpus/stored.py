"""Erases what was stored for a tenant's earlier corpus, by this run or the last."""

import asyncio
from collections.abc import Sequence

from cagserver.corpus.context import LoadContext, Owner
from cagserver.documents.corpus import Corpus, version_of


class StoredCorpus:
    """The documents whose answers, vectors and KV may be stored."""

    def __init__(self, tenant: Owner, context: LoadContext, *, is_erased: bool) -> None:
        self._tenant, self._context = tenant, context
        self.order: Sequence[str] = () if is_erased else context.state.recall_order(tenant.name)
        """Their digests, as they stand in the prompt."""

    async def replace(self, corpus: Corpus, *, has_deletions: bool, is_pruned: bool) -> None:
        """`is_pruned` says that a whole reading has erased the earlier conversions."""
        context, name = self._context, self._tenant.name
        earlier, order = self.order, [document.digest for document in corpus.documents]
        self.order = order
        if order == list(earlier):
            return
        erasing = None
        if earlier:
            kv_owner = self._tenant.kv_owner if has_deletions else None
            erasing = await context.eraser.superseded(
                name, version_of(earlier), kv_owner, conversions=not is_pruned
            )
        # Only now, as the note is all that would lead a later run to what is to be erased.
        await asyncio.to_thread(context.state.remember_order, name, order)
        if erasing and has_deletions:
            await erasing
