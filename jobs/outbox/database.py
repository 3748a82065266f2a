"""What the outbox asks of a database, whichever library reaches it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from jobs.client.hooks import Middleware
from jobs.core.errors import ConfigError

MYSQL = ("mysql", "mariadb")
VENDORS = ("postgresql", *MYSQL, "sqlite")


class Connection(Protocol):
    @property
    def vendor(self) -> str: ...

    def execute(self, sql: str, **values: object) -> Sequence[Sequence[Any]]:
        """Run SQL whose parameters are written as `:name`, and return its rows, if it has any."""


class Database(Connection, Protocol):
    """A relay's connection. Outside `transaction()`, each statement commits by itself."""

    errors: tuple[type[Exception], ...]

    def transaction(self) -> AbstractContextManager[object]: ...

    def has_table(self, name: str) -> bool: ...

    def listening_connection(self) -> Any:
        """A second connection, the driver's own, which stays open until `close()`."""

    def close(self) -> None:
        """Drop both connections. The next use connects again."""


def check_vendor(vendor: str) -> None:
    if vendor not in VENDORS:
        raise ConfigError(
            f"The outbox needs MySQL, MariaDB, PostgreSQL or SQLite, and this database is {vendor}."
        )


class OutboxWriter(Middleware):
    def outbox(self) -> Database | None:
        """Where a relay finds the rows, or None while the outbox is turned off."""
        raise NotImplementedError

    def release_held(self) -> None:
        """Publish what the application has committed. The test kit calls it, as it has no relay."""
        raise NotImplementedError
