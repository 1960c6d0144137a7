"""The default store: one SQLite file in the state folder."""

import asyncio
import math
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from cagserver.cache.stores.protocol import Kind, Ranked, Record, StoreError

T = TypeVar("T")

FILE_NAME = "answers-v2.sqlite"
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS records (
    tenant TEXT, kind TEXT, key TEXT, expires REAL, rank REAL, value BLOB,
    PRIMARY KEY (tenant, kind, key)
);
CREATE INDEX IF NOT EXISTS by_rank ON records (tenant, kind, rank);
CREATE INDEX IF NOT EXISTS by_expiry ON records (expires);
"""
_PUT = """
INSERT INTO records VALUES (:tenant, :kind, :key, :expires, coalesce(:tally, :now), :value)
ON CONFLICT DO UPDATE SET value = :value, expires = :expires,
    rank = coalesce(:tally + rank * (expires > :now), :now)
"""
_EVICT = """
DELETE FROM records WHERE rowid IN (
    SELECT rowid FROM records WHERE tenant = ? AND kind = ? ORDER BY rank DESC LIMIT -1 OFFSET ?
)
"""
_LAYOUT = "SELECT type, name, sql FROM sqlite_master WHERE tbl_name = 'records' ORDER BY name"
_ERRORS = (sqlite3.Error, OSError, UnicodeDecodeError)
"""SQLite quotes a damaged schema in its message, which then may not decode."""
_NOT_THE_FILES_FAULT = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
)


class SqliteStore:
    """`get` reads on the event loop, as a lookup costs less than a hop to a thread and a WAL
    reader never waits. All else runs on one thread with its own connection."""

    name = "sqlite"

    def __init__(self, folder: Path, max_entries: int) -> None:
        self._path = folder / FILE_NAME
        self._max_entries = max_entries
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sqlite")
        self._reader: sqlite3.Connection | None = None
        self._writer: sqlite3.Connection | None = None
        self._grown: set[tuple[str, Kind]] = set()
        self._purged: dict[str, float] = {}
        """By tenant. One server has the file, and none of its work outlives it."""
        self._damaged = False

    async def get(self, tenant: str, kind: Kind, key: str) -> bytes | None:
        try:
            if self._reader is None:
                existing = f"{self._path.as_uri()}?mode=rw"
                self._reader = sqlite3.connect(existing, timeout=0.05, uri=True)
            rows = self._reader.execute(
                "SELECT CAST(value AS BLOB) FROM records "
                "WHERE tenant = ? AND kind = ? AND key = ? AND expires > ?",
                (tenant, kind, key, time.time()),
            ).fetchall()
        except _ERRORS as error:
            raise self._failure(error) from None
        return rows[0][0] if rows else None

    async def put(self, records: Sequence[Record]) -> None:
        def write(db: sqlite3.Connection) -> None:
            for record in records:
                if record.began <= self._purged.get(record.tenant, -math.inf):
                    continue
                fields = {name: getattr(record, name) for name in Record.__slots__}
                db.execute(_PUT, fields | {"now": time.time()})
                self._grown.add((record.tenant, record.kind))

        await self._run(write)

    async def touch(self, tenant: str, kind: Kind, keys: Sequence[str]) -> None:
        query = "UPDATE records SET rank = ? WHERE tenant = ? AND kind = ? AND key = ?"
        rows = [(time.time(), tenant, kind, key) for key in keys]
        await self._run(lambda db: db.executemany(query, rows).rowcount)

    async def ranked(
        self, tenant: str, kind: Kind, limit: int, above: float | None = None
    ) -> list[Ranked]:
        query = (
            "SELECT key, CAST(value AS BLOB), rank FROM records "
            "WHERE tenant = ? AND kind = ? AND rank > ? AND expires > ? "
            # A damaged row may hold anything.
            "AND rank < 1e15 AND typeof(key) = 'text' AND value IS NOT NULL "
            f"ORDER BY rank {'DESC' if above is None else 'ASC'} LIMIT ?"
        )
        values = (tenant, kind, above or 0, time.time(), limit)
        return await self._run(lambda db: [Ranked(*row) for row in db.execute(query, values)])

    async def erase(self, tenant: str, fragment: str, *, purge: bool) -> int:
        def delete(db: sqlite3.Connection) -> int:
            if purge:
                self._purged[tenant] = time.monotonic()
            # Damage can make a row and its index disagree without an error. A purge goes by both.
            kinds = []
            for table in ("records", "records NOT INDEXED") if purge else ("records",):
                query = f"DELETE FROM {table} WHERE tenant = ? AND instr(key, ?) RETURNING kind"
                kinds += db.execute(query, (tenant, fragment or ":")).fetchall()
            _commit_and_scrub(db)
            return kinds.count(("answer",))

        return await self._run(delete)

    async def lease(self, tenant: str, key: str, holder: str, seconds: float) -> bool:
        return True  # within one server, identical requests already share a flight

    async def upkeep(self) -> None:
        try:
            await self._run(self._sweep)
        except StoreError:
            if not self._damaged:
                raise
        if self._damaged:
            await self._disconnect()
            try:
                erase_answer_files(self._path.parent)
            except OSError as error:
                raise self._failure(error) from None
            self._damaged = False
            await self._run(self._sweep)

    async def close(self) -> None:
        await self._disconnect()
        self._thread.shutdown()

    def _sweep(self, db: sqlite3.Connection) -> None:
        while self._grown:
            db.execute(_EVICT, (*self._grown.pop(), self._max_entries))
        if db.execute("DELETE FROM records WHERE expires <= ?", (time.time(),)).rowcount:
            _commit_and_scrub(db)

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def in_transaction() -> T:
            self._writer = self._writer or _open(self._path)
            with self._writer as db:
                return work(db)

        try:
            return await asyncio.wrap_future(self._thread.submit(in_transaction))
        except _ERRORS as error:
            raise self._failure(error) from None

    async def _disconnect(self) -> None:
        def close_writer() -> None:
            if self._writer:
                self._writer.close()
            self._writer = None

        await asyncio.wrap_future(self._thread.submit(close_writer))
        if self._reader:
            self._reader.close()
        self._reader = None

    def _failure(self, error: Exception) -> StoreError:
        self._damaged |= _is_damage(error, self._path)
        return StoreError(f"{self._path}: {error}", down=self._damaged)


def erase_answer_files(folder: Path, but: str = "") -> None:
    """Of every version. In a file that is not in use, nothing expires or is purged."""
    for ending in ("", "-wal", "-shm"):
        for path in folder.glob(f"answers-v[0-9].sqlite{ending}"):
            if path.name != but + ending:
                path.unlink(missing_ok=True)


def _open(path: Path) -> sqlite3.Connection:
    erase_answer_files(path.parent, but=path.name)
    path.touch(mode=0o600)
    db = sqlite3.connect(path, timeout=0.5)
    try:
        with closing(sqlite3.connect(":memory:")) as sound:
            found, expected = (
                each.executescript(_SCHEMA).execute(_LAYOUT).fetchall() for each in (db, sound)
            )
        if found != expected:
            raise sqlite3.DatabaseError("its table is not as it was made")
    except BaseException:
        db.close()
        raise
    return db


def _is_damage(error: Exception, path: Path) -> bool:
    """Our statements are fixed, so a failure that is not the system's is the file's."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code == sqlite3.SQLITE_READONLY:  # a byte in the header can say so too
        return os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
    return not isinstance(error, OSError) and code not in _NOT_THE_FILES_FAULT


def _commit_and_scrub(db: sqlite3.Connection) -> None:
    """Deleted text would otherwise linger in the write-ahead log."""
    db.commit()
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
