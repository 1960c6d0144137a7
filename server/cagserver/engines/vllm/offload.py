"""vLLM's KV blocks on disk. vLLM writes and reads them but never deletes one, so we do."""

import contextlib
import hashlib
import itertools
import json
import shutil
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path

import cbor2

from cagserver.engines.vllm.staging import Staging

_FORMAT = "v1"
_MOST_LOOKAHEAD = 8


class Offload:
    def __init__(self, root: Path, maker: str, limit_bytes: int) -> None:
        """`maker` names all that shapes the KV besides the tokens."""
        self._folder = root.absolute() / f"kv-{_FORMAT}-{_digest(maker).hex()[:16]}"
        self._limit_bytes = limit_bytes
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.staging = Staging(root)

    def prepare(self) -> None:
        """Make the folder, and delete what earlier launches left that this one cannot use."""
        self.staging.erase()
        self._folder.mkdir(mode=0o700, exist_ok=True)
        erase_stores(self._folder.parent, but=self._folder)
        self.erase_unfinished()

    def erase_unfinished(self) -> None:
        """Delete the blocks that vLLM was writing when it ended."""
        for file in self._folder.rglob("*.tmp"):
            with contextlib.suppress(OSError):
                file.unlink()

    def erase(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def arguments(self, staging_bytes: int) -> list[str]:
        transfer = {
            "kv_connector": "OffloadingConnector",
            "engine_id": self.staging.engine_id,
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {
                "spec_name": "TieringOffloadingSpec",
                "cpu_bytes_to_use": staging_bytes,
                "secondary_tiers": [{"type": "fs", "root_dir": str(self._folder)}],
            },
        }
        return [
            *("--kv-transfer-config", json.dumps(transfer)),
            # The one hash that vLLM means others to reproduce, as `block_names` does.
            *("--prefix-caching-hash-algo", "sha256_cbor"),
        ]

    def sweep(self, prefixes: Iterable[tuple[str, Sequence[int]]]) -> None:
        """Delete every block but those of these salted prefixes, and their tails past the limit.

        Should vLLM come to name blocks otherwise, all are deleted: that costs only a prefill.
        """
        files: dict[str, list[Path]] = {}
        for file in self._folder.rglob("*.bin"):
            files.setdefault(file.stem, []).append(file)
        room = self._limit_bytes
        for (salt, token_ids), hashed_tokens in itertools.product(prefixes, self._hash_sizes()):
            for name in _stored_names(salt, token_ids, hashed_tokens, files):
                room -= sum(file.stat().st_size for file in files.get(name, ()))
                if room >= 0:
                    files.pop(name, None)
        for unwanted in files.values():
            for file in unwanted:
                file.unlink(missing_ok=True)

    def _hash_sizes(self) -> set[int]:
        """The tokens in one hash, as vLLM notes beside its blocks. Its metrics do not say."""
        sizes = set()
        for config in self._folder.glob("*/config.json"):
            with contextlib.suppress(ValueError, KeyError):
                sizes.add(int(json.loads(config.read_bytes())["tokens_per_hash"]))
        return sizes


def erase_stores(root: Path, but: Path | None = None) -> None:
    for folder in root.glob(f"kv-v*-{'?' * 16}"):
        if folder != but:
            shutil.rmtree(folder, ignore_errors=True)


def block_names(
    salt: str, token_ids: Sequence[int], hashed_tokens: int, lookahead: int = 0
) -> Iterator[str]:
    """vLLM's chain of hashes: each covers the one before, and the first covers the salt.

    With a draft model such as EAGLE or MTP, each also covers the `lookahead` tokens that follow.
    """
    parent = _digest("vllm-none-hash")
    for end in range(hashed_tokens, len(token_ids) - lookahead + 1, hashed_tokens):
        extra: object = [["cache_salt", salt]] if end == hashed_tokens else None
        if lookahead:
            extra = [extra, *token_ids[end : end + lookahead]]
        parent = _digest([parent, token_ids[end - hashed_tokens : end], extra])
        yield parent.hex()


def _stored_names(
    salt: str, token_ids: Sequence[int], hashed_tokens: int, stored: Container[str]
) -> list[str]:
    """vLLM states its lookahead nowhere, so we take the first that names a stored block."""
    for lookahead in range(_MOST_LOOKAHEAD + 1):
        names = block_names(salt, token_ids, hashed_tokens, lookahead)
        if found := [name for name in names if name in stored]:
            return found
    return []


def _digest(value: object) -> bytes:
    return hashlib.sha256(cbor2.dumps(value, canonical=True)).digest()
