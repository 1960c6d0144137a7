"""Prefixes' KV on disk, so that a restart needs no prefill."""

import hashlib
import logging
import os
import tempfile
import threading
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cagserver.engines.embedded.kv import copy_tokens, shared_length
from cagserver.engines.protocol import Prefix
from cagserver.errors import CagError

_VERSION = "3"
_SUFFIX = ".safetensors"
_HEADER_BYTES = 4096
_CANNOT_ERASE = "KV on disk could not be erased. Make the state folder readable and writable."
_log = logging.getLogger(__name__)


class Snapshots:
    """One thread at a time for each owner. A failing disk costs a prefill, never an answer."""

    def __init__(self, folder: Path, most_bytes: int, identity: str) -> None:
        """`identity` stands for all, beside the tokens, that shapes the KV."""
        self._folder = folder
        self._most_bytes = most_bytes
        self._identity = f"{_VERSION} {identity}"
        self._writing = threading.Lock()

    @torch.inference_mode()
    def restore(self, prefix: Prefix, block: Tensor) -> int:
        """Fill `block` with the leading tokens that the owner has stored. Returns how many."""
        own = self._path(prefix)
        for path in sorted(self._of_owner(prefix.owner), key=lambda path: path != own):
            try:
                if length := self._read(path, prefix, block):
                    return length
            except (OSError, SafetensorError, ValueError, RuntimeError) as error:
                _log.warning("The KV snapshot %s is damaged and is recomputed: %s", path, error)
                _erase(path)
        return 0

    def store(self, prefix: Prefix, block: Tensor, *, replace: bool) -> None:
        path = self._path(prefix)
        if replace:
            _erase(path)
        size = block.nbytes + 4 * len(prefix.token_ids) + _HEADER_BYTES
        if path.exists() or size > self._most_bytes:
            return
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._writing:
                self._make_room(size)
                self._write(path, prefix, _on_host(block))
        except (OSError, SafetensorError) as error:
            _log.warning("Cannot write a KV snapshot, so a restart will prefill again: %s", error)

    def keep_only(self, owner: str, prefixes: Collection[Prefix]) -> None:
        """Erase the owner's other snapshots, whichever weights they were made with."""
        kept = set(map(self._path, prefixes))
        try:
            # Not `glob`, to which a folder that cannot be read is empty.
            files = list(self._folder.iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            raise CagError(_CANNOT_ERASE) from error
        stale = [path for path in files if path.name.startswith(_digest(owner))]
        erased = [_erase(path) for path in stale if path not in kept]
        if not all(erased):
            raise CagError(_CANNOT_ERASE)

    def erase_unfinished(self) -> None:
        """Remove what a process that was killed while writing left behind."""
        for path in self._folder.glob("unfinished-*/*"):
            _erase(path)
        for path in self._folder.glob("unfinished-*"):
            with suppress(OSError):
                path.rmdir()

    def _read(self, path: Path, prefix: Prefix, block: Tensor) -> int:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("identity") != self._stamp(prefix):
                if path == self._path(prefix):
                    raise ValueError("its header does not match its name")
                return 0
            tokens, kv = file.get_tensor("tokens"), file.get_tensor("kv")
            if metadata.get("checksum") != _checksum(tokens, kv):
                raise ValueError("its checksum does not match")
            length = shared_length(tokens.tolist(), prefix.token_ids)
            copy_tokens(kv, block, length)
        os.utime(path)
        return length

    def _write(self, path: Path, prefix: Prefix, kv: Tensor) -> None:
        tokens = torch.tensor(prefix.token_ids, dtype=torch.int32)
        metadata = {"identity": self._stamp(prefix), "checksum": _checksum(tokens, kv)}
        with tempfile.TemporaryDirectory(prefix="unfinished-", dir=self._folder) as folder:
            unfinished = Path(folder, path.name)
            save_file({"tokens": tokens, "kv": kv}, unfinished, metadata)
            unfinished.chmod(0o600)
            unfinished.replace(path)

    def _make_room(self, size: int) -> None:
        files = []
        for path in self._folder.glob(f"*{_SUFFIX}"):
            with suppress(FileNotFoundError):  # its owner has just erased it
                files.append((path.stat(), path))
        for stat, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            size += stat.st_size
            if size > self._most_bytes:
                _erase(path)

    def _stamp(self, prefix: Prefix) -> str:
        return f"{self._identity} {_digest(prefix.owner)}"

    def _path(self, prefix: Prefix) -> Path:
        name = f"{_digest(prefix.owner)}-{_digest(self._identity + prefix.key)}"
        return self._folder / (name + _SUFFIX)

    def _of_owner(self, owner: str) -> list[Path]:
        return list(self._folder.glob(f"{_digest(owner)}-*{_SUFFIX}"))


def _on_host(block: Tensor) -> Tensor:
    """In small pieces and on a stream of its own, or every step would wait seconds for the copy."""
    if not block.is_cuda:
        return block.cpu()
    copy, stream = torch.zeros_like(block, device="cpu"), torch.cuda.Stream(block.device)
    stream.wait_stream(torch.cuda.default_stream(block.device))
    with torch.cuda.stream(stream):
        for source, target in zip(block.flatten(0, 1), copy.flatten(0, 1), strict=True):
            target.copy_(source)
    return copy


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _checksum(*tensors: Tensor) -> str:
    value = 0
    for tensor in tensors:
        value = zlib.crc32(f"{tensor.dtype} {tuple(tensor.shape)}".encode(), value)
        value = zlib.crc32(tensor.view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


def _erase(path: Path) -> bool:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        _log.warning("Cannot erase a KV snapshot, which holds documents' contents: %s", error)
        return False
    return True
