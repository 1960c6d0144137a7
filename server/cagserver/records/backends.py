"""All that differs between SQLite and PostgreSQL."""

import contextlib
import os
import socket
import sqlite3
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakSet

from sqlalchemy import Connection, Engine, NullPool, create_engine

from cagserver.errors import CagError, first_line

FILE_NAME = "records.sqlite"
DAMAGED = "the file is damaged. Restore it with `cag restore`, or move it away to start afresh"
_LOCK_SECONDS = 2
"""Below a transaction's deadline, so that the message can say that a lock was the cause."""
_FULL_CHECK_BYTES = 64 << 20
"""Beyond this, holding each row against its indexes would outlast that deadline."""
_MIGRATION_LOCK = int.from_bytes(b"cag_migr")
_CONNECTION_DEFAULTS: dict[str, Any] = {
    "connect_timeout": 3,
    "fallback_application_name": "cagserver",
    "client_encoding": "utf8",
    "keepalives_idle": 10,
    "tcp_user_timeout": 10_000,
}


class Backend(Protocol):
    name: str
    """For messages, so it holds no secret."""

    def create_engine(self) -> Engine: ...

    def begin(self, connection: Connection) -> None:
        """The first thing in every transaction."""

    def check_integrity(self, connection: Connection) -> None: ...

    def lock_schema(self, connection: Connection) -> None:
        """Keep other servers from migrating until this transaction ends."""

    def interrupt(self) -> None:
        """From another thread, make a call that hangs fail."""

    def explain(self, error: BaseException) -> str:
        """The cause, without any secret."""


class _SqliteConnection(sqlite3.Connection):
    """Closes its cursors with itself. One that an error left half read would keep the file
    locked for as long as the error's traceback lives."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, timeout=_LOCK_SECONDS, isolation_level=None)
        self._cursors = WeakSet[sqlite3.Cursor]()

    def cursor(self, factory: Any = sqlite3.Cursor) -> Any:
        self._cursors.add(cursor := super().cursor(factory))
        return cursor

    def close(self) -> None:
        while self._cursors:
            self._cursors.pop().close()
        super().close()


class SqliteBackend:
    """Keeps the rollback journal: one file holds all, and deleted text lingers in no log."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self.name = str(self._path)

    def create_engine(self) -> Engine:
        # A connection that was kept would go on writing to a file that has been deleted.
        return create_engine("sqlite://", creator=self._connect, poolclass=NullPool)

    def begin(self, connection: Connection) -> None:
        connection.exec_driver_sql("PRAGMA secure_delete = ON")
        # Left to itself, the driver would commit each step of a migration.
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def check_integrity(self, connection: Connection) -> None:
        """Writing to a damaged file would spoil what could still be saved from it."""
        is_small = self._path.stat().st_size < _FULL_CHECK_BYTES
        check = "PRAGMA integrity_check(1)" if is_small else "PRAGMA quick_check(1)"
        if connection.exec_driver_sql(check).scalar() != "ok":
            raise sqlite3.DatabaseError(DAMAGED)

    def lock_schema(self, connection: Connection) -> None:
        """`begin` has locked the whole file."""

    def interrupt(self) -> None:
        """A wait for a lock ends by itself, and nothing ends a wait for the disk."""

    def explain(self, error: BaseException) -> str:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        # SQLite quotes a damaged schema in its message, which then may not decode.
        is_garbled = isinstance(error, UnicodeDecodeError)
        if is_garbled or code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return DAMAGED
        return str(error)

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self._path.touch(mode=0o600, exist_ok=False)
        return _SqliteConnection(self._path)


class PostgresBackend:
    def __init__(self, url: str) -> None:
        self._options = _CONNECTION_DEFAULTS | _parse_url(url)
        self._socket: socket.socket | None = None
        """Our own descriptor of the one connection: the driver's may be closed and reused."""
        place = ":".join(str(self._options[k]) for k in ("host", "port") if k in self._options)
        self.name = f"postgresql://{place}/{self._options.get('dbname', '')}"

    def create_engine(self) -> Engine:
        return create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            pool_size=1,
            pool_pre_ping=True,
            # A server that has waited for another's migration must then see it.
            isolation_level="READ COMMITTED",
        )

    def begin(self, connection: Connection) -> None:
        # By default, PostgreSQL keeps the locks of a machine that has vanished for two hours.
        connection.exec_driver_sql(
            f"SET LOCAL lock_timeout = '{_LOCK_SECONDS}s'; "
            "SET LOCAL tcp_keepalives_idle = 10; SET LOCAL tcp_keepalives_interval = 2"
        )

    def check_integrity(self, connection: Connection) -> None:
        """PostgreSQL looks after its own files."""

    def lock_schema(self, connection: Connection) -> None:
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")

    def interrupt(self) -> None:
        held, self._socket = self._socket, None
        if held:
            with contextlib.suppress(OSError), held:
                held.shutdown(socket.SHUT_RDWR)

    def explain(self, error: BaseException) -> str:
        password = self._options.get("password")
        return str(error).replace(password, "***") if password else str(error)

    def _connect(self) -> Any:
        import psycopg

        self.interrupt()
        # Prepared statements do not survive a pooler such as PgBouncer.
        connection = psycopg.connect(**self._options, prepare_threshold=None)
        self._socket = socket.socket(fileno=os.dup(connection.fileno()))
        return connection


def backend_for(url: str | None, folder: Path) -> Backend:
    return PostgresBackend(url) if url else SqliteBackend(folder)


def cause_of(error: BaseException, backend: Backend) -> str:
    # SQLAlchemy's own message quotes the statement and its values.
    cause = getattr(error, "orig", None) or error
    return first_line(backend.explain(cause)).rstrip(".") or type(cause).__name__


def _parse_url(url: str) -> dict[str, Any]:
    """No message quotes the URL: in a malformed one, any part may be the password."""
    malformed = CagError(
        "database_url must look like postgresql://user:password@host:5432/database. "
        "In a password, write @ as %40, / as %2F and % as %25."
    )
    if not url.startswith(("postgresql://", "postgres://")):
        raise malformed
    try:
        from psycopg import Error
        from psycopg.conninfo import conninfo_to_dict
    except ImportError:
        raise CagError(
            "database_url needs the PostgreSQL driver. Run pip install 'psycopg[binary]', "
            "or install cagserver with its extra `postgres`."
        ) from None
    try:
        options = conninfo_to_dict(url)
    except (Error, UnicodeError):
        raise malformed from None
    # A bare @ or / in a password pushes the rest of it into these.
    host, port, database = (str(options.get(key, "")) for key in ("host", "port", "dbname"))
    are_ports = all(each.isdecimal() and int(each) < 65_536 for each in port.split(",") if each)
    if "@" in host + database or not are_ports:
        raise malformed
    return options
