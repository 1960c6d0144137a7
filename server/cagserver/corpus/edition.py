"""An edition: one corpus made ready to answer from. A request keeps its edition to the end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cagserver.cache.key import digest
from cagserver.cache.semantic import Glossary
from cagserver.corpus.planning import Placement, Wish
from cagserver.documents.corpus import Corpus, Document, text_digest
from cagserver.documents.walk import is_withheld
from cagserver.engines.protocol import Prefix
from cagserver.prompt import DEFAULT_INSTRUCTIONS, ChatTemplate, document_text, system_text
from cagserver.prompt.events import Source
from cagserver.retrieval import Index, Passage
from cagserver.settings import TenantOptions


@dataclass(frozen=True)
class FileStatus:
    path: str
    status: str
    tokens: int
    reason: str | None


@dataclass(frozen=True, eq=False)
class TokenizedCorpus:
    """A corpus in its prompt order, measured in the model's tokens."""

    corpus: Corpus
    instructions: str
    document_tokens: Mapping[str, int]
    """By the document's digest."""
    tokens: int
    instruction_tokens: int
    token_ids: tuple[int, ...]
    """Empty when the corpus is far beyond the window."""

    @cached_property
    def glossary(self) -> Glossary:
        return Glossary.of(document.text for document in self.corpus.documents)

    @cached_property
    def by_path(self) -> dict[str, Document]:
        return {document.path: document for document in self.corpus.documents}

    @cached_property
    def revision(self) -> str:
        return revision_of(self.corpus)

    def files(self) -> list[FileStatus]:
        tokens = {each.path: self.document_tokens[each.digest] for each in self.corpus.documents}
        return [
            FileStatus(file.path, file.status, tokens.get(file.path, 0), file.reason)
            for file in self.corpus.files
        ]


@dataclass(frozen=True, eq=False)
class Candidate:
    """What is ready to be published."""

    tokenized: TokenizedCorpus
    options: TenantOptions
    index: Index

    @property
    def wish(self) -> Wish:
        return self.options.mode, self.tokenized.tokens


@dataclass(frozen=True, eq=False)
class Edition(Candidate):
    placement: Placement
    prefix: Prefix
    """Holds no tokens in retrieval mode."""
    awaits_vectors: bool

    @property
    def corpus(self) -> Corpus:
        return self.tokenized.corpus

    def source_of(self, passage: Passage) -> Source:
        document = self.tokenized.by_path[passage.path]
        title, url = document.title or None, document.link(passage.start) or None
        place = passage.heading, passage.page, passage.start
        return Source(passage.path, passage.text, *place, title, url)


def revision_of(corpus: Corpus) -> str:
    """Changes with the list of files that a tenant sees, and tells nothing of the others."""
    shown = (file for file in corpus.files if not is_withheld(file.status, file.reason))
    return digest(corpus.version, [(file.path, file.status, file.reason) for file in shown])


def in_prompt_order(corpus: Corpus, earlier_order: Sequence[str]) -> Corpus:
    """Unchanged documents keep their order and the others go last, so the most KV is reused."""
    place = {text_digest(digest): number for number, digest in enumerate(earlier_order)}
    documents = sorted(corpus.documents, key=lambda d: place.get(text_digest(d.digest), len(place)))
    return replace(corpus, documents=tuple(documents))


def instructions_of(options: TenantOptions) -> str:
    return DEFAULT_INSTRUCTIONS if options.instructions is None else options.instructions


def measure(
    corpus: Corpus,
    options: TenantOptions,
    template: ChatTemplate,
    window: int,
    previous: TokenizedCorpus | None = None,
) -> TokenizedCorpus:
    instructions = instructions_of(options)
    known = dict(previous.document_tokens) if previous else {}
    new = [document for document in corpus.documents if document.digest not in known]
    counts = template.count_tokens([document_text(document) for document in new])
    known |= {document.digest: count for document, count in zip(new, counts, strict=True)}
    by_document = {document.digest: known[document.digest] for document in corpus.documents}

    instruction_tokens = len(template.prefix(system_text(instructions, ())))
    tokens = instruction_tokens + sum(by_document.values())
    # The sum is over by a token for each joint at most, and by a few for each slice counted.
    may_fit = tokens - len(by_document) - 1 <= 1.01 * window
    ids = template.prefix(system_text(instructions, corpus.documents)) if may_fit else ()
    return TokenizedCorpus(
        corpus, instructions, by_document, len(ids) or tokens, instruction_tokens, ids
    )
