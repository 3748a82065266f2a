"""Connections to the database, and transactions on it."""

from __future__ import annotations

import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from jobs.core.errors import ConfigError, DatabaseUnavailable
from jobs.database import tables

log = logging.getLogger("jobs")

TIMEOUT = 10
_MIGRATION_LOCK = 0x6A6F6273  # "jobs"
_CONNECTING = {
    "connect_timeout": 3,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": TIMEOUT * 1000,
    "application_name": "jobs",
}
# They last for one transaction, as PgBouncer requires. A frozen process keeps no lock for long.
_LIMITS = {"statement_timeout": TIMEOUT * 1000, "idle_in_transaction_session_timeout": TIMEOUT * 1000}
# A queue's tables swell and empty faster than their statistics follow, so the planner gets no choice.
_BY_INDEX = dict.fromkeys(
    ("enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin"), "off"
)


def _set(**settings: object) -> str:
    return "SELECT " + ", ".join(f"set_config('{name}', '{value}', true)" for name, value in settings.items())


_BEGIN = {False: _set(**_LIMITS, jit="off"), True: _set(**_LIMITS, **_BY_INDEX, enable_sort="off", jit="off")}


class Database:
    """One namespace of the tables. Making it opens no connection, and every outage is a DatabaseUnavailable."""

    def __init__(
        self, url: str, namespace: str, clock: Callable[[], float] = time.time, *, throwaway: bool = False
    ) -> None:
        """A `throwaway` one is a test's. It is made without migrations, and waits for no disk."""
        self.namespace = namespace
        self._throwaway = throwaway
        self._clock = clock
        self._upgraded = False
        self._pid = os.getpid()
        parts = sa.make_url(url)
        self._sqlite = parts.drivername == "sqlite"
        host, port = parts.host or parts.query.get("host", ""), parts.port or parts.query.get("port", 5432)
        self.address = str(parts.database) if self._sqlite else f"{host}:{port}"
        if self._sqlite:
            self._engine = sa.create_engine(parts, creator=self._open_sqlite, hide_parameters=True)
        else:
            options = {name: value for name, value in _CONNECTING.items() if name not in parts.query}
            self._engine = sa.create_engine(
                parts,
                connect_args={**options, "prepare_threshold": None},
                isolation_level="READ COMMITTED",
                hide_parameters=True,
                pool_pre_ping=True,
                pool_timeout=TIMEOUT,
            )

    @contextmanager
    def transaction(self, *, write: bool = True, by_index: bool = False) -> Iterator[sa.Connection]:
        """SQLite has one writer at a time. With `by_index`, PostgreSQL reads through indexes alone."""
        if not self._upgraded:
            self.upgrade()
        with self._begin(write) as connection:
            if not self._sqlite:
                connection.exec_driver_sql(_BEGIN[by_index])
            yield connection

    def upgrade(self) -> None:
        """Create or upgrade the tables, while other processes wait. Those of a later release are left alone."""
        with self._begin(write=self._throwaway) as connection:
            if self._throwaway:
                tables.metadata.create_all(connection)
            behind = not self._throwaway and _revision(connection) < tables.REVISION
        if behind:
            logging.getLogger("alembic").setLevel(logging.WARNING)
            from alembic import command, config  # Few processes ever need it.

            with self._begin(write=True) as connection:
                if not self._sqlite:
                    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
                if _revision(connection) < tables.REVISION:
                    scripts = config.Config(attributes={"connection": connection})
                    scripts.set_main_option("script_location", "jobs.database:migrations")
                    command.upgrade(scripts, "head")
                    log.info("The database's tables are now at revision %s.", tables.REVISION)
        self._upgraded = True

    def close(self) -> None:
        self._engine.dispose(close=self._pid == os.getpid())

    @contextmanager
    def _begin(self, write: bool) -> Iterator[sa.Connection]:
        if self._pid != os.getpid():  # The pool's connections are the parent's.
            self.close()
            self._pid = os.getpid()
        try:
            with self._engine.begin() as connection:
                if self._sqlite:
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            cause = getattr(error, "orig", error)
            text = str(cause).strip().partition("\n")[0]
            if getattr(cause, "sqlstate", "") == "42501":
                raise ConfigError(
                    f"The database user lacks a right: {text}. Run `jobsctl declare` as a user who may create "
                    "tables, and let this one select, insert, update and delete in them."
                ) from None
            if isinstance(error, sa.exc.IntegrityError | sa.exc.ProgrammingError | sa.exc.DataError):
                raise
            raise DatabaseUnavailable(f"The database at {self.address} is unavailable: {text}") from error

    def _open_sqlite(self) -> Any:
        if not Path(self.address).parent.is_dir():
            raise ConfigError(f"database_url names {self.address}, whose folder does not exist.")
        connection = sqlite3.connect(
            self.address, timeout=TIMEOUT, isolation_level=None, check_same_thread=False
        )
        connection.create_function("jobs_now", 0, self._clock, deterministic=True)
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            with suppress(sqlite3.OperationalError):  # This change alone does not wait for other processes.
                connection.execute("PRAGMA journal_mode = WAL")
                break
            time.sleep(0.01)
        connection.execute(f"PRAGMA synchronous = {'OFF' if self._throwaway else 'FULL'}")
        return connection


def _revision(connection: sa.Connection) -> str:
    # Asked of the catalog by a query, since PostgreSQL's cache may not yet know what another process made.
    if tables.VERSION_TABLE not in sa.inspect(connection).get_table_names():
        return ""
    return (
        connection.scalar(sa.select(sa.column("version_num")).select_from(sa.table(tables.VERSION_TABLE)))
        or ""
    )
