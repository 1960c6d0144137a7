"""vLLM's KV blocks on disk. vLLM writes and reads them but never deletes one, so we do."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import cbor2
import psutil

_FORMAT = "v1"
_MOST_STAGING_BYTES = 32 * 2**30


class Offload:
    def __init__(self, root: Path, maker: str, limit_bytes: int) -> None:
        """`maker` names all that shapes the KV besides the tokens."""
        self._folder = root.absolute() / f"kv-{_FORMAT}-{_digest(maker).hex()[:16]}"
        self._limit_bytes = limit_bytes

    def prepare(self) -> None:
        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        for other in self._folder.parent.glob(f"kv-v*-{'?' * 16}"):
            if other != self._folder:
                shutil.rmtree(other, ignore_errors=True)

    def erase(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def arguments(self) -> list[str]:
        # Blocks pass between card and disk through a buffer in shared memory.
        staging_bytes = min(
            self._limit_bytes,
            _MOST_STAGING_BYTES,
            psutil.virtual_memory().available // 4,
            shutil.disk_usage("/dev/shm").free // 2,
        )
        transfer = {
            "kv_connector": "OffloadingConnector",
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

    def sweep(self, prefixes: Iterable[tuple[str, Sequence[int]]], hashed_tokens: int) -> None:
        """Delete every block but those of these salted prefixes, and their tails past the limit.

        Should vLLM come to name blocks otherwise, all are deleted: that costs only a prefill.
        """
        files: dict[str, list[Path]] = {}
        for file in self._folder.rglob("*.bin"):
            files.setdefault(file.stem, []).append(file)
        room = self._limit_bytes
        for salt, token_ids in prefixes:
            for name in block_names(salt, token_ids, hashed_tokens):
                room -= sum(file.stat().st_size for file in files.get(name, ()))
                if room >= 0:
                    files.pop(name, None)
        for unwanted in files.values():
            for file in unwanted:
                file.unlink(missing_ok=True)


def block_names(salt: str, token_ids: Sequence[int], hashed_tokens: int) -> Iterator[str]:
    """vLLM's chain of hashes: each covers the one before, and the first covers the salt."""
    parent = _digest("vllm-none-hash")
    for start in range(0, len(token_ids) - hashed_tokens + 1, hashed_tokens):
        extra = None if start else [["cache_salt", salt]]
        parent = _digest([parent, token_ids[start : start + hashed_tokens], extra])
        yield parent.hex()


def _digest(value: object) -> bytes:
    return hashlib.sha256(cbor2.dumps(value, canonical=True)).digest()
