"""Saved chats. All but their erasure goes by an `Owner`, so nobody's query reaches another's."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from sqlalchemy import Connection, select, tuple_

from cagserver.records.tables import chats, insert_missing

MOST_CHATS = 1000
MOST_BYTES = 32 << 20
"""Of one owner. Beyond either, those that were saved longest ago make room."""
_ERASED_AT_ONCE = 200


class Owner(NamedTuple):
    tenant: str
    person: str


class Chat(NamedTuple):
    id: str
    revision: int
    title: str
    words: str
    """What a search looks in."""
    content: bytes


@dataclass(frozen=True)
class ChatSummary:
    id: str
    title: str
    saved_at: float


def save(connection: Connection, owner: Owner, chat: Chat) -> bool:
    """False, and nothing changes, if this revision or a later one is there."""
    row = owner._asdict() | chat._asdict() | {"saved_at": time.time(), "size": len(chat.content)}
    present = chats.update().filter_by(**owner._asdict(), id=chat.id)
    for statement in (
        present.where(chats.c.revision < chat.revision),
        insert_missing(connection, chats),
    ):
        if connection.execute(statement.values(row).returning(chats.c.id)).first():
            _make_room(connection, owner)
            return True
    return False


def find(
    connection: Connection, owner: Owner, since: float, words: Sequence[str]
) -> list[ChatSummary]:
    """Those that have all the words, the latest first."""
    has_words = [chats.c.words.contains(word, autoescape=True) for word in words]
    own = select(*chats.c["id", "title", "saved_at"]).filter_by(**owner._asdict())
    found = own.where(chats.c.saved_at > since, *has_words).order_by(chats.c.saved_at.desc())
    return [ChatSummary(*row) for row in connection.execute(found)]


def read(connection: Connection, owner: Owner, since: float, id: str) -> bytes | None:
    chosen = select(chats.c.content).filter_by(**owner._asdict(), id=id)
    content = connection.scalar(chosen.where(chats.c.saved_at > since))
    return None if content is None else bytes(content)


def delete(connection: Connection, owner: Owner, id: str | None) -> None:
    """One, or with no id all."""
    own = chats.delete().filter_by(**owner._asdict())
    connection.execute(own if id is None else own.filter_by(id=id))


def erase(connection: Connection, tenant: str, before: float) -> bool:
    """Some of a tenant's chats that were last saved by then. Returns whether more are left."""
    key = chats.c["tenant", "person", "id"]
    old = select(*key).filter_by(tenant=tenant).where(chats.c.saved_at <= before)
    some = chats.delete().where(tuple_(*key).in_(old.limit(_ERASED_AT_ONCE)))
    return connection.execute(some).rowcount == _ERASED_AT_ONCE


def _make_room(connection: Connection, owner: Owner) -> None:
    own = select(chats.c.id, chats.c.size).filter_by(**owner._asdict())
    rows = connection.execute(own.order_by(chats.c.saved_at.desc())).all()
    fitting = sum(total <= MOST_BYTES for total in accumulate(row.size for row in rows))
    if excess := [row.id for row in rows[min(fitting, MOST_CHATS) :]]:
        connection.execute(
            chats.delete().filter_by(**owner._asdict()).where(chats.c.id.in_(excess))
        )
