"""The SQL that PostgreSQL and SQLite spell differently."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement


def _function(on_postgresql: str, on_sqlite: str) -> Callable[..., sa.ColumnElement[float]]:
    class Function(FunctionElement[float]):
        type = sa.Double()
        inherit_cache = True

    @compiles(Function)
    def spell(element: Function, compiler: Any, **options: Any) -> str:
        text = on_sqlite if compiler.dialect.name == "sqlite" else on_postgresql
        return text.format(compiler.process(element.clauses, **options))

    return Function


# Seconds since the epoch, by the one clock that all processes share.
NOW = _function("date_part('epoch', statement_timestamp())", "jobs_now()")()
greatest = _function("greatest({})", "max({})")
least = _function("least({})", "min({})")


def upsert(connection: sa.Connection, table: sa.Table) -> Any:
    """An INSERT that has `on_conflict_do_update` and `on_conflict_do_nothing`."""
    return (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)


def among(column: Any, name: str) -> Any:
    """True if the column is in the list that is bound as `name`."""
    return column.in_(sa.bindparam(name, expanding=True))


def unnest(**types: Any) -> Any:
    """PostgreSQL's table of parallel arrays, each bound as `each_<name>`."""
    arrays = [sa.bindparam(f"each_{name}", type_=postgresql.ARRAY(kind)) for name, kind in types.items()]
    columns = [sa.column(name, kind) for name, kind in types.items()]
    return sa.func.unnest(*arrays).table_valued(*columns).render_derived()


class Batch:
    """One statement for many rows, in their order. It costs PostgreSQL one round trip, and is not prepared.

    `build` gets the row, whose attributes are the names in `types`, and the dialect's `insert`.
    """

    def __init__(self, build: Callable[[Any, Any], sa.Executable], **types: Any) -> None:
        self._names = [f"each_{name}" for name in types]
        row = {name: sa.bindparam(f"each_{name}", type_=kind) for name, kind in types.items()}
        self._on_sqlite = build(SimpleNamespace(**row), sqlite.insert)
        self._on_postgresql = build(unnest(**types).c, postgresql.insert)

    def run(self, connection: sa.Connection, rows: Sequence[Sequence[Any]], **shared: Any) -> None:
        if rows and connection.dialect.name == "sqlite":
            each = [dict(zip(self._names, row, strict=True), **shared) for row in rows]
            connection.execute(self._on_sqlite, each)
        elif rows:
            connection.execute(self._on_postgresql, self._arrays(rows) | shared)

    def rows(self, connection: sa.Connection, rows: Sequence[Sequence[Any]]) -> Sequence[Any]:
        """Run a statement that returns rows."""
        if rows and connection.dialect.name != "sqlite":
            return connection.execute(self._on_postgresql, self._arrays(rows)).all()
        each = (dict(zip(self._names, row, strict=True)) for row in rows)
        return [found for row in each for found in connection.execute(self._on_sqlite, row)]

    def _arrays(self, rows: Sequence[Sequence[Any]]) -> dict[str, list[Any]]:
        return dict(zip(self._names, map(list, zip(*rows, strict=True)), strict=True))


def insert_from(insert: Any, table: sa.Table, **values: Any) -> Any:
    """An INSERT of a batch's rows. SQLite needs the WHERE to read an ON CONFLICT after it."""
    return insert(table).from_select(list(values), sa.select(*values.values()).where(sa.true()))
