"""The dead letters that have left the broker for the database."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import sqlalchemy as sa

from jobs.database.engine import Database
from jobs.database.sql import NOW
from jobs.database.tables import dead_letters as table

_PAGE = 100


@dataclass
class StoredLetter:
    """To a reader it is a delivery."""

    database: Database
    id: int
    body: bytes
    headers: Mapping[str, Any]
    key, redelivered, live, delayed = "", False, True, False

    def complete(self) -> None:
        with self.database.transaction() as connection:
            connection.execute(table.delete().where(table.c.id == self.id))

    def release(self) -> None: ...

    def dead_letter(self) -> None: ...

    def why_moved(self) -> str:
        return "The broker moved this message to the dead letters unchanged."


def add(database: Database, queue: str, body: bytes, headers: Mapping[str, Any], expires_at: float) -> None:
    row = {"queue": queue, "body": body, "headers": msgspec.json.encode(headers), "expires_at": expires_at}
    with database.transaction() as connection:
        connection.execute(table.insert().values(namespace=database.namespace, **row))


def counts(database: Database) -> dict[str, int]:
    query = sa.select(table.c.queue, sa.func.count()).where(*_kept(database)).group_by(table.c.queue)
    with database.transaction(write=False) as connection:
        return {row[0]: row[1] for row in connection.execute(query)}


def read(database: Database, queue: str) -> Iterator[StoredLetter]:
    query = sa.select(*table.c["id", "body", "headers"]).where(*_kept(database), table.c.queue == queue)
    last = 0
    while True:
        with database.transaction(write=False) as connection:
            rows = connection.execute(query.where(table.c.id > last).order_by(table.c.id).limit(_PAGE)).all()
        if not rows:
            return
        yield from (
            StoredLetter(database, row.id, row.body, msgspec.json.decode(row.headers)) for row in rows
        )
        last = rows[-1].id


def prune(database: Database) -> None:
    with database.transaction() as connection:
        connection.execute(
            table.delete().where(table.c.namespace == database.namespace, table.c.expires_at <= NOW)
        )


def _kept(database: Database) -> tuple[Any, ...]:
    return table.c.namespace == database.namespace, table.c.expires_at > NOW
