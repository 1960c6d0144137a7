"""The sessions of people who have signed in."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection

from cagserver.records.tables import among, sessions


class SessionRow(NamedTuple):
    id: str
    """The hash of the cookie, so that a copy of the database signs nobody in."""
    person: str
    name: str
    grants: str
    expires: float


def add(connection: Connection, row: SessionRow) -> None:
    connection.execute(sessions.insert(), row._asdict())


def find(connection: Connection, id: str) -> SessionRow | None:
    row = connection.execute(sessions.select().filter_by(id=id)).first()
    return SessionRow(*row) if row else None


def listed(connection: Connection) -> list[SessionRow]:
    return [SessionRow(*row) for row in connection.execute(sessions.select())]


def remove(connection: Connection, ids: Collection[str]) -> None:
    connection.execute(sessions.delete().where(among(connection, sessions.c.id, ids)))


def remove_all(connection: Connection) -> None:
    connection.execute(sessions.delete())
