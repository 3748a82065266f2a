"""The outbox and the inbox for SQLAlchemy. `jobs.configure(outbox=engine)` turns the outbox on."""

from jobs.contrib.sqlalchemy.inbox import first_time, prune_inbox
from jobs.contrib.sqlalchemy.tables import add_tables

__all__ = ["add_tables", "first_time", "prune_inbox"]
