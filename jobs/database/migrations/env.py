"""Alembic runs this file, inside the transaction of `Database.upgrade`."""

from alembic import context

from jobs.database.tables import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
