"""One request, bound to the edition that will answer it and to its place in the caches."""

import time
from typing import NamedTuple

from cagserver.answer.calls import with_usable_tools
from cagserver.answer.grounding.evidence import source_bears_on
from cagserver.auth.tenants import Tenant
from cagserver.cache.key import Key, serving_digest
from cagserver.cache.lookup import Lookup
from cagserver.cache.patterns import may_cache
from cagserver.cache.policy import Use, decide_use, is_fresh, is_private
from cagserver.corpus.edition import Edition
from cagserver.corpus.loader import Loader
from cagserver.corpus.loaders import Loaders
from cagserver.corpus.runtime import Runtime
from cagserver.prompt.question import CacheControl, Question


class Request(NamedTuple):
    tenant: Tenant
    loader: Loader
    edition: Edition
    question: Question
    """With the model's defaults filled in."""
    as_asked: Question
    use: Use
    lookup: Lookup
    live: bool
    """A client is waiting for it."""
    is_public: bool

    def quotes(self, text: str) -> bool:
        """Whether the model may have read `text` in the messages or the documents."""
        return any(text in message.text for message in self.question.messages()) or any(
            text in document.text for document in self.edition.corpus.documents
        )


async def admit(
    runtime: Runtime,
    loaders: Loaders,
    tenant: Tenant,
    question: Question,
    control: CacheControl,
    planned: float | None,
    is_public: bool,
) -> Request:
    as_asked = with_usable_tools(question, runtime)
    use = await use_of_caches(tenant, as_asked, control, is_public)
    await loaders.of(tenant).up_to_date()
    # Nothing is awaited from here on, so the caller can hold the edition before a reload drops it.
    loader = loaders.of(tenant)
    edition = loader.serving()
    # Policy follows the settings at once, even if the reload that brought them has failed.
    options, version, final = tenant.settings, edition.corpus.version, not edition.awaits_vectors
    identity = (*runtime.identity, options.grounding, options.decline_text)
    serving = serving_digest(identity, edition.options, edition.placement.mode)
    question = as_asked.with_defaults(runtime.template.output.thinks)
    lookup = Lookup(
        Key.of(tenant.name, version, serving, question),
        question.text,
        options,
        began=planned or time.monotonic(),
        usable=lambda e: is_fresh(e.answer, e.age(), options.cache_ttl, control.max_age, final),
        bears_on_question=lambda entry: source_bears_on(entry.answer, question, edition.index),
        glossary=lambda: edition.tokenized.glossary,
        still_served=lambda: bool(loader.edition and loader.edition.corpus.version == version),
    )
    live = planned is None
    return Request(tenant, loader, edition, question, as_asked, use, lookup, live, is_public)


async def use_of_caches(
    tenant: Tenant, question: Question, control: CacheControl, is_public: bool = False
) -> Use:
    if is_private(question):
        return Use.BYPASS
    options = tenant.settings
    passes_patterns = await may_cache(options, question, tenant.gate_for(is_public).threads)
    return decide_use(control, options.cache_ttl, passes_patterns)
