"""The outbox's SQL, and the locks that let several relays share one table.

A row exists until RabbitMQ has confirmed it. Relays keep no position, so a transaction that commits late
is never passed over.
"""

from __future__ import annotations

import fcntl
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from jobs.outbox.database import MYSQL, Connection, Database

TABLE = "jobs_outbox"
BATCH_ROWS = 1000
BATCH_BYTES = 16 * 2**20

# A key whose first row is resting has nothing to offer, however many rows wait behind it.
_READY = f"""
    SELECT id, order_hash, length(body) FROM {TABLE}
    WHERE (retry_at IS NULL OR retry_at <= :now) AND (order_hash IS NULL OR order_hash NOT IN (
        SELECT order_hash FROM {TABLE} WHERE retry_at > :now AND order_hash IS NOT NULL)) {{}}
    ORDER BY id LIMIT {BATCH_ROWS}
"""


class Entry(NamedTuple):
    """What a send leaves in the table."""

    message_id: str
    order_hash: int | None
    route: str
    headers: str | None
    body: bytes
    created_at: float
    due_at: float


class Row(NamedTuple):
    id: int
    refusals: int
    entry: Entry


class Backlog(NamedTuple):
    rows: int
    unsendable: int
    oldest_age: float


@dataclass(frozen=True)
class Batch:
    rows: list[Row]
    contended: bool = False  # Some rows had to be left, because another relay is ahead of them.


_COLUMNS = ", ".join(Entry._fields)
_INSERT = f"INSERT INTO {TABLE} ({_COLUMNS}) VALUES ({', '.join(f':{name}' for name in Entry._fields)})"


def insert(connection: Connection, entry: Entry) -> None:
    # PostgreSQL delivers the notification at the commit, and once however many rows there are.
    notify = f" RETURNING pg_notify('{TABLE}', '')" if connection.vendor == "postgresql" else ""
    connection.execute(_INSERT + notify, **entry._asdict())


@contextmanager
def claim(database: Database, patience: float | None, without: Sequence[str]) -> Iterator[Batch]:
    """The oldest rows that may go now. No other relay gets them until the block ends or this one dies.

    It leaves out the routes that begin with any of `without`.
    """
    starts = {f"start{number}": start for number, start in enumerate(without)}
    query = _READY.format(
        " ".join(f"AND substr(route, 1, {len(start)}) <> :{name}" for name, start in starts.items())
    )
    if database.vendor == "sqlite":
        # A write lock would stop the application for as long as RabbitMQ takes to answer.
        with _turn(database) as ours:
            yield _read(database, query, starts) if ours else Batch([], contended=True)
        return
    with database.transaction(), _expiring(database, patience):
        yield _read(database, query + "FOR UPDATE SKIP LOCKED", starts)


def remove(database: Database, ids: list[int]) -> None:
    if ids:
        database.execute(f"{delete_by_id(database, TABLE)} WHERE id IN ({listed(ids)})")


def delete_by_id(database: Connection, name: str) -> str:
    """Left to itself, MySQL may scan a small table, and so wait for every row that others have locked."""
    return (
        f"DELETE {name} FROM {name} FORCE INDEX (PRIMARY)"
        if database.vendor in MYSQL
        else f"DELETE FROM {name}"
    )


def rest(database: Database, ids: list[int], seconds: float, refusals: int, error: str) -> None:
    database.execute(
        f"UPDATE {TABLE} SET retry_at = :at, refusals = :refusals, error = :error "
        f"WHERE id IN ({listed(ids)})",
        at=time.time() + seconds,
        refusals=refusals,
        error=error,
    )


def backlog(database: Database) -> Backlog:
    [(rows, unsendable, oldest)] = database.execute(
        f"SELECT count(*), count(nullif(refusals, 0)), min(created_at) FROM {TABLE}"
    )
    return Backlog(rows, unsendable, max(time.time() - oldest, 0) if rows else 0)


def _read(database: Database, query: str, values: dict[str, str]) -> Batch:
    found = database.execute(query, now=time.time(), **values)
    ahead = _first_rows_elsewhere(database, [id for id, key, _ in found if key is not None])
    ids, total, contended = [], 0, False
    for id, key, size in found:
        if ahead.get(key, id) < id:
            contended = True
        elif total < BATCH_BYTES:
            ids.append(id)
            total += size
    if not ids:
        return Batch([], contended)
    rows = database.execute(
        f"SELECT id, refusals, {_COLUMNS} FROM {TABLE} WHERE id IN ({listed(ids)}) ORDER BY id"
    )
    return Batch([Row(row[0], row[1], Entry(*row[2:])) for row in rows], contended)


def _first_rows_elsewhere(database: Database, ours: list[int]) -> dict[int, int]:
    """For each key, its first row that we do not hold. Ours must wait if they come after it."""
    if not ours:
        return {}
    rows = database.execute(
        f"SELECT order_hash, min(id) FROM {TABLE} WHERE id < {ours[-1]:d} AND order_hash IS NOT NULL "
        f"AND id NOT IN ({listed(ours)}) GROUP BY order_hash"
    )
    return {row[0]: row[1] for row in rows}


@contextmanager
def _expiring(database: Database, seconds: float | None) -> Iterator[None]:
    """A relay that freezes or is cut off would keep its rows for ever."""
    if seconds is None:
        yield
    elif database.vendor in MYSQL:
        database.execute(f"SET SESSION wait_timeout = {min(math.ceil(seconds), 2**21)}")
        yield
        database.execute("SET SESSION wait_timeout = DEFAULT")
    else:
        limit = min(math.ceil(seconds * 1000), 2**31 - 1)
        database.execute(f"SET LOCAL idle_in_transaction_session_timeout = {limit}")
        yield


@contextmanager
def _turn(database: Database) -> Iterator[bool]:
    """SQLite's relays share a host, so they take turns by a lock on a file beside the database."""
    path = database.execute("PRAGMA database_list")[0][2]
    if not path:  # It is in memory, where no other process can see it.
        yield True
        return
    with open(f"{path}-relay", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = True
        except BlockingIOError:
            ours = False
        yield ours


def listed(ids: Iterable[int]) -> str:
    return ",".join(f"{id:d}" for id in ids)
