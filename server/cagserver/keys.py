"""API keys. Only their hashes are configured or compared, so timing tells nothing of a key."""

import hashlib
import secrets


def new_key() -> str:
    return "cag-" + secrets.token_urlsafe(32)


def key_hash(key: str) -> str:
    return "sha256:" + hashlib.sha256(key.encode()).hexdigest()
