"""The cache key. All that can change an answer is in this file."""

import hashlib
from functools import lru_cache
from typing import NamedTuple

from cagserver.cache.normalising import normalise
from cagserver.prompt.framing import FRAMING_VERSION
from cagserver.prompt.question import Question
from cagserver.settings import Mode, TenantOptions

_READING_VERSION = 6
"""Raised with any change to how a model's output becomes an answer, to outdate stored ones."""


def digest(*values: object) -> str:
    """Of plain values only, whose `ascii` is exact and the same in every process."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


_settings_digest = lru_cache(1024)(digest)
"""Never for a client's text, which would outlive its purge here."""


def question_digest(text: str) -> str:
    return digest(normalise(text))


def serving_digest(identity: tuple[str, ...], options: TenantOptions, mode: Mode) -> str:
    """The server's part. `identity` is of the weights, template, engine, embedder, grounding."""
    budgets = (options.focus_tokens, options.retrieval_tokens, options.max_tokens)
    versions = (FRAMING_VERSION, _READING_VERSION)
    return _settings_digest(identity, versions, options.instructions, mode, budgets)


class Key(NamedTuple):
    tenant: str
    corpus: str
    serving: str
    request: str
    question: str

    @classmethod
    def of(cls, tenant: str, corpus: str, serving: str, question: Question) -> "Key":
        # Taken from the fields themselves, so that one added later cannot be forgotten.
        fields = vars(question).copy()
        text = fields.pop("text")
        for name in ("before", "after"):  # a named tuple is slow to spell out
            fields[name] = [*map(tuple, fields[name])]
        return cls(tenant, corpus, serving, digest(*fields.values()), question_digest(text))

    @property
    def scope(self) -> str:
        """Within a tenant, what two questions must share for one's answer to serve the other."""
        return f"{self.corpus}:{self.serving}:{self.request}"

    @property
    def entry(self) -> str:
        return f"{self.scope}:{self.question}"

    @property
    def asked(self) -> str:
        """Names the request across corpus versions."""
        return f"{self.request}:{self.question}"
