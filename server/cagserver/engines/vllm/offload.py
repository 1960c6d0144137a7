"""vLLM's KV blocks on disk. vLLM writes and reads them but never deletes one, so we do."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path

import cbor2
from pydantic import TypeAdapter

from cagserver.engines.vllm.staging import Staging

_FORMAT = "v1"
_MOST_LOOKAHEAD = 8
_MANIFEST = TypeAdapter(dict[str, list[str]])

Salted = tuple[str, str, Sequence[int]]
"""A prefix's owner, salt and tokens."""


class Offload:
    def __init__(self, root: Path, maker: str, limit_bytes: int) -> None:
        """`maker` names all that shapes the KV besides the tokens."""
        self._folder = root.absolute() / f"kv-{_FORMAT}-{_digest(maker).hex()[:16]}"
        self._manifest = self._folder / "owners"
        self._limit_bytes = limit_bytes
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.staging = Staging(root)

    def prepare(self) -> None:
        """Make the folder, and delete what earlier launches left that this one cannot use."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        erase_stores(self._folder.parent, but=self._folder)
        self.clean_up()

    def clean_up(self) -> None:
        """Delete a vLLM's staging, and the blocks that it was writing when it ended."""
        self.staging.erase()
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

    def sweep(self, prefixes: Iterable[Salted], owners: Collection[str]) -> None:
        """Keep the blocks of these prefixes, and those that earlier sweeps kept for others than
        `owners`. Delete the rest, and the prefixes' tails past the limit.

        A block's name does not say whose it is, so a manifest does. A block that it lacks, as
        when vLLM has come to name them otherwise, is deleted: that costs only a prefill.
        """
        files: dict[str, list[Path]] = {}
        for file in _blocks_in(self._folder):
            files.setdefault(file.stem, []).append(file)
        wanted = [
            (_label(owner), _stored_names(salt, token_ids, hashed_tokens, files))
            for (owner, salt, token_ids), hashed_tokens in product(prefixes, self._hash_sizes())
        ]
        swept = set(map(_label, owners))
        wanted += [entry for entry in self._read_manifest().items() if entry[0] not in swept]
        room = self._limit_bytes
        manifest: dict[str, list[str]] = {}
        for label, names in wanted:
            for name in names:
                room -= sum(file.stat().st_size for file in files.get(name, ()))
                if room >= 0 and name in files:
                    del files[name]
                    manifest.setdefault(label, []).append(name)
        for unwanted in files.values():
            for file in unwanted:
                file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # a full disk must not stand in the way of erasing
            self._manifest.write_text(json.dumps(manifest))

    def _read_manifest(self) -> dict[str, list[str]]:
        try:
            return _MANIFEST.validate_json(self._manifest.read_bytes())
        except (OSError, ValueError):
            return {}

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


def _blocks_in(folder: Path) -> Iterator[Path]:
    """Not `rglob`, to which a folder that cannot be read is empty."""

    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    for parent, _, names in os.walk(folder, onerror=fail):
        yield from (Path(parent, name) for name in names if name.endswith(".bin"))


def _label(owner: str) -> str:
    """An owner's name is a secret, from which its salt is made."""
    return _digest(owner).hex()


def _digest(value: object) -> bytes:
    return hashlib.sha256(cbor2.dumps(value, canonical=True)).digest()
