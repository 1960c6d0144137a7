"""API keys. Only their hashes are configured or compared."""

import hashlib
import hmac
import secrets
from collections.abc import Iterable


def new_key() -> str:
    return "cag-" + secrets.token_urlsafe(32)


def key_hash(key: str) -> str:
    return "sha256:" + hashlib.sha256(key.encode()).hexdigest()


def is_among(presented: str, hashes: Iterable[str]) -> bool:
    """Whether a key's hash is one of `hashes`, in time that does not depend on which."""
    return sum(hmac.compare_digest(presented, known.lower()) for known in hashes) > 0
