"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_HEX = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    _uploads_sessions_and_chats()
    _questions()
    _indexes_of_questions()
    _erasures()


def _uploads_sessions_and_chats() -> None:
    op.create_table(
        "uploads",
        sa.Column("tenant", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("stored_at", sa.Double, nullable=False),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "sessions",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("person", sa.Text, nullable=False),
        sa.Column("name", sa.LargeBinary, nullable=False),
        sa.Column("grants", sa.Text, nullable=False),
        sa.Column("expires", sa.Double, nullable=False),
    )
    op.create_table(
        "chats",
        sa.Column("tenant", sa.Text, primary_key=True),
        sa.Column("person", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.Column("saved_at", sa.Double, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("title", sa.LargeBinary, nullable=False),
        sa.Column("words", sa.Text, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_index("chats_by_age", "chats", ["tenant", "saved_at"])


def _questions() -> None:
    op.create_table(
        "exchanges",
        sa.Column("id", _HEX, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("digest", _HEX, nullable=False),
        sa.Column("verdict", sa.Text, nullable=False),
        sa.Column("cache", sa.Text, nullable=False),
        sa.Column("corpus", sa.Text, nullable=False),
        sa.Column("is_public", sa.Boolean, nullable=False),
        sa.Column("is_follow_up", sa.Boolean, nullable=False),
        sa.Column("passages", sa.Text, nullable=False),
        sa.Column("question", sa.Text, nullable=False),
        sa.Column("answer", sa.Text),
        sa.Column("sources", sa.Text),
    )
    op.create_index("exchanges_by_question", "exchanges", ["tenant", "digest"])
    op.create_index("exchanges_by_verdict", "exchanges", ["tenant", "verdict"])
    op.create_table(
        "replies",
        sa.Column("tenant", sa.Text, primary_key=True),
        sa.Column("id", _HEX, primary_key=True),
        sa.Column("exchange", _HEX, nullable=False),
        sa.Column("gap", _HEX),
        sa.Column("reason", sa.Text),
        sa.Column("rating", sa.Text),
        sa.Column("comment", sa.Text),
        sqlite_with_rowid=False,
    )
    op.create_index("replies_by_exchange", "replies", ["exchange", "id"])
    for name, columns, needed in (
        ("replies_with_gaps", ["tenant", "gap", "reason", "id"], "gap"),
        ("replies_with_ratings", ["tenant", "id", "rating"], "rating"),
        ("replies_with_comments", ["tenant", "id", "exchange"], "comment"),
    ):
        where = sa.text(f"{needed} IS NOT NULL")
        op.create_index(name, "replies", columns, sqlite_where=where, postgresql_where=where)


def _indexes_of_questions() -> None:
    op.create_table(
        "quotations",
        sa.Column("exchange", _HEX, primary_key=True),
        sa.Column("quoted", _HEX, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("quotations_by_quoted", "quotations", ["tenant", "quoted"])
    op.create_table(
        "signatures",
        sa.Column("exchange", _HEX, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        *(sa.Column(f"bits_{number}", sa.BigInteger, nullable=False) for number in range(16)),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "gap_vectors",
        sa.Column("tenant", sa.Text, primary_key=True),
        sa.Column("digest", _HEX, primary_key=True),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("vector", sa.LargeBinary, nullable=False),
    )


def _erasures() -> None:
    op.create_table(
        "pending_erasures",
        sa.Column("position", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("server", sa.Text, nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("place", sa.Text, nullable=False),
        sa.Column("detail", sa.LargeBinary, nullable=False),
        sa.UniqueConstraint("server", "id", name="pending_erasures_server_id"),
    )
    op.create_table(
        "removals",
        sa.Column("tenant", sa.Text, primary_key=True),
        sa.Column("removed_at", sa.Double, primary_key=True),
        sa.Column("erase_at", sa.Double, nullable=False),
        sa.Column("people", sa.Text, nullable=False),
    )
    op.create_table(
        "purges",
        sa.Column("before", _HEX, primary_key=True),
        sa.Column("tenant", sa.Text, primary_key=True),
        sa.Column("digest_start", _HEX, primary_key=True),
        sa.Column("is_removal", sa.Boolean, primary_key=True),
    )
