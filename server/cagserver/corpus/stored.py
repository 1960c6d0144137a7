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

    async def replace(self, served: Corpus | None, corpus: Corpus, *, is_pruned: bool) -> None:
        """`is_pruned` says that a whole reading has erased the earlier conversions."""
        context, name = self._context, self._tenant.name
        earlier, order = self.order, [document.digest for document in corpus.documents]
        self.order = order
        # They differ if `served` stood in for a late mount.
        versions = {version_of(earlier)} if earlier else set()
        versions |= {served.version} if served else set()
        # After a restart, a deletion cannot be told from an edit.
        keeps_all = served and len(versions) == 1 and _paths(served) <= _paths(corpus)
        kv_owner = None if keeps_all else self._tenant.kv_owner
        erasing = [
            await context.eraser.superseded(name, version, kv_owner, conversions=not is_pruned)
            for version in versions - {corpus.version}
        ]
        # Only now, as the note is all that would lead a later run to what is to be erased.
        if order != list(earlier):
            await asyncio.to_thread(context.state.remember_order, name, order)
        if not keeps_all:
            await asyncio.gather(*erasing)


def _paths(corpus: Corpus) -> set[str]:
    return {document.path for document in corpus.documents}
