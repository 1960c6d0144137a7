"""API keys. Only their hashes are configured or compared, so timing tells nothing of a key."""

import hashlib
import secrets


def new_key() -> str:
    return "cag-" + secrets.token_urlsafe(32)


def is_sendable(key: str) -> bool:
    """Whether every client would put the same bytes in its header."""
    return bool(key) and key.isascii() and key.isprintable()


def key_hash(key: str) -> str:
    return "sha256:" + hashlib.sha256(key.encode()).hexdigest()
