"""The tables as they are now. Every change here needs a `migrations/versions/vNNNN_*.py`."""

import json
from collections.abc import Iterable
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    Dialect,
    Double,
    Index,
    Insert,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
    cast,
    func,
    literal,
    select,
    text,
)
from sqlalchemy.dialects import postgresql, sqlite

VERSION_TABLE = "records_version"
"""Not Alembic's usual name, which another program in the same database may use."""
SIGNATURE_COLUMNS = [f"bits_{number}" for number in range(16)]


class AnyText(TypeDecorator[str]):
    """Text kept as bytes. SQL's text cannot hold a NUL, or a file name that is not UTF-8."""

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> bytes | None:
        return None if value is None else value.encode(errors="surrogatepass")

    def process_result_value(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else str(value, errors="surrogatepass")


metadata = MetaData()

pending_erasures = Table(
    "pending_erasures",
    metadata,
    # SQLite numbers the rows only of a key that is spelt INTEGER.
    Column("position", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("server", Text, nullable=False),
    Column("id", Text, nullable=False),
    Column("tenant", Text, nullable=False),
    Column("place", Text, nullable=False),
    Column("detail", AnyText, nullable=False),
    UniqueConstraint("server", "id", name="pending_erasures_server_id"),
)

uploads = Table(
    "uploads",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("digest", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("stored_at", Double, nullable=False),
    Column("revision", Integer, nullable=False),  # random, so that their sum shows any change
    Column("content", LargeBinary, nullable=False),
)

sessions = Table(
    "sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("person", Text, nullable=False),
    Column("name", AnyText, nullable=False),
    Column("grants", Text, nullable=False),
    Column("expires", Double, nullable=False),
)

chats = Table(
    "chats",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("person", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("revision", Integer, nullable=False),
    Column("saved_at", Double, nullable=False),
    Column("size", Integer, nullable=False),
    Column("title", AnyText, nullable=False),
    Column("words", Text, nullable=False),
    Column("content", LargeBinary, nullable=False),
    Index("chats_by_age", "tenant", "saved_at"),
)

_HEX = Text().with_variant(Text(collation="C"), "postgresql")
"""Sorts by its bytes, whatever the database's language."""


def _index_where_set(name: str, needed: str, *columns: str) -> Index:
    where = text(f"{needed} IS NOT NULL")
    return Index(name, *columns, sqlite_where=where, postgresql_where=where)


exchanges = Table(
    "exchanges",
    metadata,
    Column("id", _HEX, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("digest", _HEX, nullable=False),
    Column("verdict", Text, nullable=False),
    Column("cache", Text, nullable=False),
    Column("corpus", Text, nullable=False),
    Column("is_public", Boolean, nullable=False),
    Column("is_follow_up", Boolean, nullable=False),
    Column("passages", Text, nullable=False),
    Column("question", Text, nullable=False),
    Column("answer", Text),
    Column("sources", Text),
    Index("exchanges_by_question", "tenant", "digest"),
    Index("exchanges_by_verdict", "tenant", "verdict"),
)

replies = Table(
    "replies",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("id", _HEX, primary_key=True),
    Column("exchange", _HEX, nullable=False),
    Column("gap", _HEX),  # the question's digest, while this reply counts as an open gap
    Column("reason", Text),  # why it does
    Column("rating", Text),
    Column("comment", Text),
    Index("replies_by_exchange", "exchange", "id"),
    _index_where_set("replies_with_gaps", "gap", "tenant", "gap", "reason", "id"),
    _index_where_set("replies_with_ratings", "rating", "tenant", "id", "rating"),
    _index_where_set("replies_with_comments", "comment", "tenant", "id", "exchange"),
    sqlite_with_rowid=False,
)

quotations = Table(
    "quotations",
    metadata,
    Column("exchange", _HEX, primary_key=True),
    Column("quoted", _HEX, primary_key=True),  # a passage's digest, or a corpus version
    Column("tenant", Text, nullable=False),
    Index("quotations_by_quoted", "tenant", "quoted"),
    sqlite_with_rowid=False,
)

signatures = Table(
    "signatures",
    metadata,
    Column("exchange", _HEX, primary_key=True),
    Column("tenant", Text, nullable=False),
    *(Column(name, BigInteger, nullable=False) for name in SIGNATURE_COLUMNS),
    sqlite_with_rowid=False,
)

gap_vectors = Table(
    "gap_vectors",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("digest", _HEX, primary_key=True),
    Column("model", Text, nullable=False),
    Column("vector", LargeBinary, nullable=False),  # float16. Empty if the model cannot read it
)

removals = Table(
    "removals",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("removed_at", Double, primary_key=True),
    Column("erase_at", Double, nullable=False),
    Column("people", Text, nullable=False),
)

purges = Table(
    "purges",
    metadata,
    Column("before", _HEX, primary_key=True),
    Column("tenant", Text, primary_key=True),
    Column("digest_start", _HEX, primary_key=True),
    Column("is_removal", Boolean, primary_key=True),
)


def among(
    connection: Connection, column: ColumnElement[str], values: Iterable[str]
) -> ColumnElement[bool]:
    """IN, for more values than a statement could bind one by one."""
    if connection.dialect.name == "sqlite":
        each = func.json_each(literal(json.dumps(list(values)), Text)).table_valued("value")
        return column.in_(select(each.c.value))
    return column == func.any(cast(list(values), postgresql.ARRAY(Text)))


def tenants_in(connection: Connection, table: Table) -> set[str]:
    """A look-up for each name. DISTINCT would read every row."""
    names, name = set(), ""
    first = select(func.min(table.c.tenant))
    while name := connection.scalar(first.where(table.c.tenant > name)) or "":
        names.add(name)
    return names


def insert_or_replace(connection: Connection, table: Table) -> Insert:
    insert = (sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert)(table)
    others = {each.name: insert.excluded[each.name] for each in table.c if not each.primary_key}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=others)


def insert_missing(connection: Connection, table: Table) -> Insert:
    """An INSERT that passes over the rows that are already there."""
    if connection.dialect.name == "sqlite":
        return sqlite.insert(table).on_conflict_do_nothing()
    return postgresql.insert(table).on_conflict_do_nothing()
