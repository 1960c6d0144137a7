"""Alembic runs this file to migrate, within the transaction of `Transactions`."""

from alembic import context

from cagserver.records.tables import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
