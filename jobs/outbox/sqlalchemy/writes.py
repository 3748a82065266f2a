"""Whether a connection's transaction has written, as the driver and the database know it.

The text of a statement cannot tell: any word may be a name, and a SELECT may call a function that writes.
"""

from __future__ import annotations

import logging
from contextlib import closing
from typing import Any

from sqlalchemy import Connection

from jobs.outbox.table import TABLE

log = logging.getLogger("jobs.outbox")

# Reading takes only these two locks, also with FOR UPDATE. A write holds a stronger one until the end.
_WRITE_LOCKS = f"""
    SELECT 1 FROM pg_locks LEFT JOIN pg_class ON pg_class.oid = relation
    WHERE pid = pg_backend_pid() AND locktype = 'relation' AND mode NOT IN ('AccessShareLock', 'RowShareLock')
    AND (relname IS NULL OR relname <> '{TABLE}' AND relkind NOT IN ('i', 'S', 't')) LIMIT 1
"""


def plainly_wrote(cursor: Any, context: Any) -> bool:
    """What is known of a statement that has just run, at no cost."""
    if context.isinsert or context.isupdate or context.isdelete or context.isddl:
        return True
    # SQLite locks the file even to change no row. MySQL also reports 0 rows for a SET.
    return cursor.description is None and bool(cursor.rowcount >= (context.dialect.name != "sqlite"))


def rows_changed(connection: Connection) -> int:
    """A count that only SQLite keeps, from the connection's start."""
    return getattr(connection.connection.driver_connection, "total_changes", 0)


def has_written(connection: Connection, rows_before: int) -> bool:
    """Ask the database about writes that returned rows. MySQL tells no ordinary user."""
    try:
        if connection.dialect.name != "postgresql":
            return rows_changed(connection) > rows_before
        with closing(connection.connection.cursor()) as cursor:
            cursor.execute(_WRITE_LOCKS)
            return cursor.fetchone() is not None
    except connection.dialect.loaded_dbapi.Error as error:
        log.warning("The transaction is taken to have written, as the database did not say: %s", error)
        return True


def committed_by_itself(connection: Connection) -> bool:
    """Whether the write that has just run is beyond a rollback, as under AUTOCOMMIT."""
    driver: Any = connection.connection.driver_connection
    if connection.dialect.name == "sqlite":
        return not driver.in_transaction
    if hasattr(driver, "get_autocommit"):
        return bool(driver.get_autocommit())
    return getattr(connection.connection.dbapi_connection, "autocommit", False) is True
