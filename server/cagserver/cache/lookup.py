"""One request, as the caches see it."""

from collections.abc import Callable
from typing import NamedTuple

from cagserver.cache.exact import Entry
from cagserver.cache.key import Key
from cagserver.cache.semantic import Glossary
from cagserver.cache.stores.protocol import Kind, Record
from cagserver.settings import TenantOptions


class Lookup(NamedTuple):
    key: Key
    question: str
    options: TenantOptions
    began: float
    usable: Callable[[Entry], bool]
    bears_on_question: Callable[[Entry], bool]
    """Whether the source of another question's answer does. It blocks."""
    glossary: Callable[[], Glossary]
    """It blocks."""
    still_served: Callable[[], bool]
    """Whether its corpus is still the tenant's."""

    def expiry(self, entry: Entry) -> float:
        return entry.created + self.options.cache_ttl

    def record(self, kind: Kind, name: str, value: bytes, entry: Entry) -> Record:
        """One that expires with `entry`."""
        return Record(self.key.tenant, kind, name, value, self.expiry(entry), self.began)
