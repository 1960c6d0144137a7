"""Blocking transactions, each on a database whose schema is exactly ours."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TypeVar

from sqlalchemy import Connection, column, inspect, select, table

from cagserver.errors import CagError
from cagserver.records.backends import DAMAGED, Backend, cause_of
from cagserver.records.tables import VERSION_TABLE

T = TypeVar("T")

_MIGRATIONS = Path(__file__).with_name("migrations")
_ALEMBIC = threading.Lock()
"""Alembic keeps the running migration in globals."""


class Transactions:
    def __init__(self, backend: Backend) -> None:
        self.is_opening = False
        """While it is being checked or migrated."""
        self._backend = backend
        self._engine = backend.create_engine()
        self._is_checked = False

    def run(self, work: Callable[[Connection], T]) -> T:
        try:
            while True:
                with self._begin() as connection:
                    # Asked every time: a newer server may migrate it, or a backup replace it.
                    if self._is_current(connection):
                        return work(connection)
                self._migrate()
        except Exception as error:
            # Checking a large file takes seconds, and a lock or a full disk gives no cause to.
            self._is_checked &= cause_of(error, self._backend) != DAMAGED
            self.close()
            raise

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _begin(self) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            self._backend.begin(connection)
            if not self._is_checked:
                with self._opening():
                    self._backend.check_integrity(connection)
                self._is_checked = True
            yield connection

    def _is_current(self, connection: Connection) -> bool:
        return revision_of(connection) == _revisions()[0]

    def _migrate(self) -> None:
        with self._begin() as connection:
            self._backend.lock_schema(connection)
            if self._is_current(connection):
                return
            with self._opening():
                migrate(connection, "head")

    @contextmanager
    def _opening(self) -> Iterator[None]:
        self.is_opening = True
        try:
            yield
        finally:
            self.is_opening = False


def revision_of(connection: Connection) -> str | None:
    """Of the schema. None if there are no tables yet."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    revision = connection.scalar(select(column("version_num")).select_from(table(VERSION_TABLE)))
    if revision is not None and revision not in _revisions():
        raise CagError(
            f"a newer cagserver has migrated it to schema {revision}, and this one knows "
            f"{_revisions()[0]}. Upgrade, or restore a backup"
        )
    return None if revision is None else str(revision)


def migrate(connection: Connection, revision: str) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    with _ALEMBIC:
        command.upgrade(config, revision)


@cache
def _revisions() -> list[str]:
    """Newest first. The files' names tell them, so that only a migration loads Alembic."""
    return sorted((file.name[1:5] for file in _MIGRATIONS.glob("versions/v*.py")), reverse=True)
