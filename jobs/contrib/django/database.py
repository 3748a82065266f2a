"""The outbox's SQL, run through Django."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from django import db
from django.db import DEFAULT_DB_ALIAS, connections, transaction

from jobs.core.errors import ConfigError
from jobs.outbox.database import check_vendor

_PARAMETER = re.compile(r":(\w+)")


class DjangoDatabase:
    """The calling thread's connection to one of DATABASES."""

    def __init__(self, alias: str) -> None:
        connection: Any = connections[alias]
        self.vendor: str = connection.vendor
        check_vendor(self.vendor)
        self.errors: tuple[type[Exception], ...] = (db.Error, connection.Database.Error)
        self._alias = alias
        self._listener: Any = None

    def execute(self, sql: str, **values: Any) -> Sequence[Sequence[Any]]:
        with connections[self._alias].cursor() as cursor:
            cursor.execute(_PARAMETER.sub(r"%(\1)s", sql), values or None)
            return list(cursor.fetchall()) if cursor.description else []

    @contextmanager
    def transaction(self) -> Iterator[None]:
        outermost = not connections[self._alias].in_atomic_block
        with transaction.atomic(self._alias):
            if outermost:
                self.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            yield

    def has_table(self, name: str) -> bool:
        return name in connections[self._alias].introspection.table_names()

    def listening_connection(self) -> Any:
        connection: Any = connections[self._alias]
        self._listener = connection.Database.connect(**connection.get_connection_params())
        self._listener.autocommit = True
        return self._listener

    def close(self) -> None:
        for connection in filter(None, [self._listener, connections[self._alias]]):
            with suppress(*self.errors):
                connection.close()
        self._listener = None


def alias_of(value: object, label: str) -> str | None:
    """Read an option that is off, on for the default database, or the name of another."""
    if value is None or isinstance(value, bool):
        return DEFAULT_DB_ALIAS if value else None
    if not isinstance(value, str) or value not in connections:
        raise ConfigError(
            f"{label} is {value!r:.80}. It must be True, False or one of DATABASES: {', '.join(connections)}."
        )
    return value
