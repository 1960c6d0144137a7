"""Removed tenants, the log's search index, and the vectors of gaps."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_HEX = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_PARTS = 16


def upgrade() -> None:
    op.create_table(
        "removals",
        sa.Column("tenant", sa.Text, primary_key=True),
        sa.Column("removed_at", sa.Double, primary_key=True),
        sa.Column("erase_at", sa.Double, nullable=False),
        sa.Column("people", sa.Text, nullable=False),
        sa.Column("record_days", sa.Double, nullable=False),
    )
    op.create_table(
        "signatures",
        sa.Column("exchange", _HEX, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        *(sa.Column(f"bits_{number}", sa.BigInteger, nullable=False) for number in range(_PARTS)),
        sqlite_with_rowid=False,
    )
    # With every bit set, each search reads the text itself.
    op.execute(f"INSERT INTO signatures SELECT id, tenant{', -1' * _PARTS} FROM exchanges")
    where = sa.text("comment IS NOT NULL")
    columns = ["tenant", "id", "exchange"]
    op.create_index(
        "replies_with_comments", "replies", columns, sqlite_where=where, postgresql_where=where
    )
    op.create_table(
        "gap_vectors",
        sa.Column("tenant", sa.Text, primary_key=True),
        sa.Column("digest", _HEX, primary_key=True),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("vector", sa.LargeBinary, nullable=False),
    )
