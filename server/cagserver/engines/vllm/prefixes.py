"""The prefixes that we keep in vLLM, the requests that use them, and their owners' salts."""

import hashlib
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from cagserver.engines.protocol import Prefix


class Prefixes:
    """One that is released is held until the last request on it has ended."""

    def __init__(self, on_removal: Callable[[Prefix], None]) -> None:
        self.held: dict[str, Prefix] = {}
        """By key."""
        self._on_removal = on_removal
        self._released: set[str] = set()
        self._users: Counter[str] = Counter()
        self._renewals: dict[str, str] = {}

    def is_resident(self, prefix: Prefix) -> bool:
        return prefix.key in self.held and prefix.key not in self._released

    def add(self, prefix: Prefix) -> None:
        self.held.setdefault(prefix.key, prefix)
        self._released.discard(prefix.key)

    def release(self, prefix: Prefix) -> None:
        if prefix.key not in self.held:
            return
        if self._users[prefix.key]:
            self._released.add(prefix.key)
        else:
            self._released.discard(prefix.key)
            self._on_removal(self.held.pop(prefix.key))

    @contextmanager
    def using(self, prefix: Prefix) -> Iterator[None]:
        self._users[prefix.key] += 1
        try:
            yield
        finally:
            self._users[prefix.key] -= 1
            if not self._users[prefix.key]:
                del self._users[prefix.key]
                if prefix.key in self._released:
                    self.release(prefix)

    def salt(self, owner: str) -> str:
        """Hashed, since vLLM limits a salt's length and alphabet."""
        return hashlib.sha256(f"{self._renewals.get(owner, '')}:{owner}".encode()).hexdigest()

    def renew_salt(self, owner: str) -> None:
        """vLLM cannot drop one owner's blocks, but under a new salt it never finds them."""
        self._renewals[owner] = secrets.token_hex(16)


def kv_tokens(prefixes: Iterable[Prefix], block: int) -> int:
    """The KV that these take. An owner's prefixes share the blocks that they begin with."""
    held, previous = 0, Prefix("")
    for prefix in sorted(prefixes, key=lambda each: (each.owner, each.token_ids)):
        ours = prefix.token_ids
        theirs = previous.token_ids if previous.owner == prefix.owner else ()
        whole, shared = len(ours) // block * block, 0
        while shared < whole and ours[shared : shared + block] == theirs[shared : shared + block]:
            shared += block
        held += whole - shared
        previous = prefix
    return held
