"""Passage vectors, kept in one SQLite file for each tenant."""

import hashlib
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar
from zlib import crc32

import numpy as np

from cagserver.errors import Unavailable
from cagserver.models.embedding import Embedder, Vectors

_FILE = "vectors.sqlite"
_VERSION = 1
_BATCH = 4
_PROBE = "The same weights give this sentence the same vector."
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS vectors (
    passage BLOB, embedder TEXT, vector BLOB, checksum INTEGER, PRIMARY KEY (passage, embedder)
);
PRAGMA user_version = {_VERSION};
"""

_T = TypeVar("_T")


def embed(
    texts: Sequence[str], embedder: Embedder, folder: Path, pause: Callable[[], bool]
) -> Vectors | None:
    """One row for each text, computing only those not stored. None if `pause` says to stop."""
    if not pause():
        return None
    [probe] = embedder.encode([_PROBE])
    keys = [_key(text) for text in texts]

    def complete(store: sqlite3.Connection) -> Vectors | None:
        known = _read(store, embedder.name, probe)
        missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in known}
        # Texts of like length share a batch, which spares padding.
        queue = sorted(missing, key=lambda key: len(missing[key]))
        for start in range(0, len(queue), _BATCH):
            if not pause():
                return None
            batch = queue[start : start + _BATCH]
            fresh = dict(zip(batch, embedder.encode([missing[key] for key in batch]), strict=True))
            _write(store, embedder.name, fresh)
            known |= fresh
        return np.array([known[key] for key in keys], np.float32).reshape(len(keys), len(probe))

    return _in_store(folder, complete)


def keep_only(texts: Sequence[str], folder: Path) -> None:
    """Erases the vectors of all other texts, by whichever embedder."""

    def erase(store: sqlite3.Connection) -> None:
        kept = {_key(text) for text in (*texts, _PROBE)}
        rows = store.execute("SELECT rowid, passage FROM vectors").fetchall()
        with store:
            gone = [(row,) for row, key in rows if key not in kept]
            store.executemany("DELETE FROM vectors WHERE rowid = ?", gone)

    if (folder / _FILE).exists():
        _in_store(folder, erase)


def _read(store: sqlite3.Connection, embedder: str, probe: Vectors) -> dict[bytes, Vectors]:
    """The sound rows, unless the probe shows that other weights now go by this name."""
    rows = store.execute(
        "SELECT passage, vector, checksum FROM vectors WHERE embedder = ?"
        " AND typeof(passage) = 'blob' AND typeof(vector) = 'blob'",
        [embedder],
    )
    known = {
        key: np.frombuffer(vector, np.float32)
        for key, vector, checksum in rows
        if crc32(key + vector) == checksum
    }
    before = known.get(_key(_PROBE))
    if before is not None and before.shape == probe.shape and before @ probe > 0.999:
        return known
    store.execute("DELETE FROM vectors WHERE embedder = ?", [embedder])
    _write(store, embedder, {_key(_PROBE): probe})
    return {}


def _write(store: sqlite3.Connection, embedder: str, vectors: dict[bytes, Vectors]) -> None:
    rows = [(key, embedder, v.tobytes(), crc32(key + v.tobytes())) for key, v in vectors.items()]
    with store:
        store.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?, ?)", rows)


def _in_store(folder: Path, work: Callable[[sqlite3.Connection], _T]) -> _T:
    """Does the work, starting again from an empty file if this one is damaged or foreign."""
    path = folder / _FILE
    try:
        try:
            return _in_file(path, work)
        # SQLite quotes a damaged schema in its message, which then may not decode.
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if getattr(error, "sqlite_errorname", "") in ("SQLITE_BUSY", "SQLITE_FULL"):
                raise
            path.unlink(missing_ok=True)
            return _in_file(path, work)
    except (OSError, sqlite3.Error) as error:
        raise Unavailable(
            f"Cannot store vectors in {folder} ({error}). Make room there, or make it writable."
        ) from error


def _in_file(path: Path, work: Callable[[sqlite3.Connection], _T]) -> _T:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)
    with closing(sqlite3.connect(path)) as store:
        # Deleted rows are overwritten. A power cut may cost rows, which are only computed again.
        store.executescript("PRAGMA secure_delete = ON; PRAGMA synchronous = OFF")
        if store.execute("PRAGMA user_version").fetchone()[0] not in (0, _VERSION):
            raise sqlite3.DatabaseError("written by another version")
        store.executescript(_SCHEMA)
        return work(store)


def _key(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
