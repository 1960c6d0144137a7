"""Blocking transactions, each on a database whose schema is exactly ours."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, column, inspect, select, table

from cagserver.errors import CagError
from cagserver.records.backends import Backend
from cagserver.records.tables import VERSION_TABLE

T = TypeVar("T")

_MIGRATIONS = Path(__file__).with_name("migrations")
_ALEMBIC = threading.Lock()
"""Alembic keeps the running migration in globals."""


class Transactions:
    def __init__(self, backend: Backend) -> None:
        self.is_migrating = False
        self._backend = backend
        self._engine = backend.create_engine()
        self._revisions = [each.revision for each in ScriptDirectory(_MIGRATIONS).walk_revisions()]
        """Newest first."""
        self._is_checked = False

    def run(self, work: Callable[[Connection], T]) -> T:
        try:
            while True:
                with self._begin() as connection:
                    # Asked every time: a newer server may migrate it, or a backup replace it.
                    if self._is_current(connection):
                        return work(connection)
                self._migrate()
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        self._is_checked = False
        self._engine.dispose()

    @contextmanager
    def _begin(self) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            self._backend.begin(connection)
            if not self._is_checked:
                self._backend.check_integrity(connection)
                self._is_checked = True
            yield connection

    def _is_current(self, connection: Connection) -> bool:
        if not inspect(connection).has_table(VERSION_TABLE):
            return False
        revision = connection.scalar(
            select(column("version_num")).select_from(table(VERSION_TABLE))
        )
        if revision is not None and revision not in self._revisions:
            raise CagError(
                f"a newer cagserver has migrated it to schema {revision}, and this one knows "
                f"{self._revisions[0]}. Upgrade, or restore a backup"
            )
        return bool(revision == self._revisions[0])

    def _migrate(self) -> None:
        with self._begin() as connection:
            self._backend.lock_schema(connection)
            if self._is_current(connection):
                return
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
            self.is_migrating = True
            try:
                with _ALEMBIC:
                    command.upgrade(config, "head")
            finally:
                self.is_migrating = False
