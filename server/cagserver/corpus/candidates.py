"""Measures and indexes a corpus for publishing: all of it, or what may answer after a setback."""

import asyncio
from collections.abc import Mapping

from cagserver.corpus.context import LoadContext
from cagserver.corpus.edition import Candidate, Edition, in_prompt_order, measure
from cagserver.corpus.fallback import leaving_out, part_that_fits
from cagserver.corpus.stored import StoredCorpus
from cagserver.documents.corpus import Corpus
from cagserver.retrieval import Index
from cagserver.settings import TenantOptions


class Candidates:
    """One tenant's. Each reuses the work that was done for `old`."""

    def __init__(self, tenant: str, context: LoadContext, stored: StoredCorpus) -> None:
        self._tenant, self._plan, self._runtime = tenant, context.plan, context.runtime
        self._stored = stored

    async def of(
        self, corpus: Corpus, options: TenantOptions, old: Edition | None
    ) -> Candidate | None:
        template, window = self._runtime.template, self._runtime.engine.window

        def prepare() -> Candidate:
            ordered = in_prompt_order(corpus, self._stored.order)
            tokenized = measure(ordered, options, template, window, old.tokenized if old else None)
            if old and old.corpus.documents == ordered.documents:
                return Candidate(tokenized, options, old.index)
            index = Index(ordered, template.count_tokens, old.index if old else None)
            return Candidate(tokenized, options, index)

        return await asyncio.to_thread(prepare) if corpus.documents else None

    async def without(self, outdated: Mapping[str, str | None], old: Edition) -> Candidate | None:
        if not outdated:
            return old
        return await self.of(leaving_out(old.corpus, outdated), old.options, old)

    async def part_that_fits(self, wanted: Candidate, old: Edition | None) -> Candidate | None:
        if old is None:
            return None
        template, window = self._runtime.template, self._runtime.engine.window
        # These two may be why it does not fit.
        earlier = old.options.model_dump(include={"mode", "instructions"})
        options = wanted.options.model_copy(update=earlier)

        def fits(part: Corpus) -> bool:
            size = measure(part, options, template, window, wanted.tokenized)
            return not self._plan.refusal(self._tenant, (options.mode, size.tokens))

        part = await asyncio.to_thread(part_that_fits, wanted.tokenized, old.tokenized, fits)
        return await self.of(part, options, old)
