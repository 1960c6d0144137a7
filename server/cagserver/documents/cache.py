"""Conversions on disk, by content. Any fault here costs a conversion and nothing else."""

import hashlib
import json
from collections.abc import Container
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cagserver.documents.selection import Limits
from cagserver.state import write_private

_LIBRARIES = (
    *("xberg", "pypdfium2", "openpyxl", "xlrd"),
    *("selectolax", "lxml", "chardet", "pyyaml"),
    *("rapidocr", "pillow"),
)


@cache
def _converter_version() -> bytes:
    """Covers this package's source, and with it the format of the entries."""
    digest = hashlib.sha256(" ".join(map(version, _LIBRARIES)).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()


def name_for(*parts: object, data: bytes = b"") -> str:
    digest = hashlib.sha256(_converter_version() + json.dumps(parts).encode())
    digest.update(data)
    return digest.hexdigest()


def key_of(data: bytes, suffix: str, limits: Limits) -> str:
    """Of a file's conversion."""
    return name_for(suffix, limits.max_unpacked_bytes, data=data)


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).hexdigest().encode()


class ConversionCache:
    """Each entry is a line with a checksum, then JSON."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def get(self, key: str) -> Any:
        if self._folder is not None:
            with suppress(OSError):
                checksum, _, body = (self._folder / f"{key}.entry").read_bytes().partition(b"\n")
                if checksum == _checksum(key, body):
                    return json.loads(body)
        return None

    def put(self, key: str, value: object) -> None:
        if self._folder is None:
            return
        body = json.dumps(value).encode()
        with suppress(OSError):
            write_private(self._folder / f"{key}.entry", _checksum(key, body) + b"\n" + body)

    def keep_only(self, keys: Container[str]) -> bool:
        """Erases every other entry, and the drafts that failed writes left. False if it cannot.

        A key also keeps the entries that are named after it with a dash.
        """
        try:
            for path in self._folder.iterdir() if self._folder else ():
                key = path.name.removesuffix(".entry")
                if key not in keys and key.partition("-")[0] not in keys:
                    path.unlink(missing_ok=True)
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)
        return True
