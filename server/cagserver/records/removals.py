"""Tenants that have left the settings, and whose records are not yet erased."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection, exists, or_, select

from cagserver.records.chats import erase as erase_chats
from cagserver.records.questions import erasing
from cagserver.records.questions.ids import id_after
from cagserver.records.tables import chats, insert_missing, removals, replies, uploads

GRACE_SECONDS = 7 * 86_400
"""A cag.toml that was cut short may parse. This leaves time to notice, over a holiday too."""


class Removal(NamedTuple):
    tenant: str
    removed_at: float
    """It covers the records up to then. Later ones are a new tenant's."""
    erase_at: float
    people: str
    """Digests of the keys and groups that it had, with spaces between them."""

    def is_undone_by(self, people: str) -> bool:
        """If the tenant is back, and lets in nobody new. One with no keys may be open to all."""
        now, then = set(people.split()), set(self.people.split())
        return now <= then and bool(now) == bool(then)


def listed(connection: Connection) -> list[Removal]:
    return [Removal(*row) for row in connection.execute(removals.select())]


def add(connection: Connection, new: Iterable[Removal]) -> None:
    for removal in new:
        connection.execute(insert_missing(connection, removals), removal._asdict())


def drop(connection: Connection, removal: Removal) -> None:
    chosen = {"tenant": removal.tenant, "removed_at": removal.removed_at}
    connection.execute(removals.delete().filter_by(**chosen))


def has_records(connection: Connection, removal: Removal) -> bool:
    name, until = removal.tenant, removal.removed_at
    uploaded = exists().where(uploads.c.tenant == name, uploads.c.stored_at <= until)
    asked = exists().where(replies.c.tenant == name, replies.c.id < id_after(until))
    saved = exists().where(chats.c.tenant == name, chats.c.saved_at <= until)
    return bool(connection.scalar(select(or_(uploaded, asked, saved))))


def erase(connection: Connection, tenant: str, until: float) -> bool:
    """Some of what a removed tenant left. Returns whether more is left."""
    erasing.note_purge(connection, tenant, "", before := id_after(until), is_removal=True)
    if erasing.purge(connection, tenant, "", before) or erase_chats(connection, tenant, until):
        return True
    # The removal goes last, as it is what hides the records.
    for table, column in ((uploads, uploads.c.stored_at), (removals, removals.c.removed_at)):
        connection.execute(table.delete().where(table.c.tenant == tenant, column <= until))
    return False
