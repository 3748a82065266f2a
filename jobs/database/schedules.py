"""The schedules set at run time: storing them, and claiming those that are due."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import BigInteger, Double, Text

from jobs.core.cron import read_ticks
from jobs.database.engine import Database
from jobs.database.sql import NOW, Batch, upsert
from jobs.database.tables import schedules

LEASE = 2.0  # Seconds for which a claim holds, unless it is renewed.
UNKNOWN_ACTOR_WAIT = 30.0  # Seconds for which a tick is left to the processes that have its actor.
_STEP = 500


class Row(NamedTuple):
    name: str
    actor: str
    queue: str
    body: bytes
    ticks: str
    timezone: str
    missed: str
    next_tick: int = 0
    last_tick: int | None = None
    wake_at: float | None = None
    error: str | None = None


class Progress(NamedTuple):
    """What has become of a claim."""

    name: str
    claimed: int  # The `next_tick` that it had.
    next_tick: int
    last_tick: int | None
    wake_at: float
    error: str | None


_FIELDS = schedules.c[Row._fields]
_ACTIVE = (schedules.c.wake_at + 0).is_not(None)  # So that no update starts from its index.


def _claimed(row: Any) -> Any:
    """Nothing, if the schedule has since been paused, given other times, or moved on by another process.

    Each row brings the namespace. Were it a constant, PostgreSQL would read all of it, until it has statistics.
    """
    same = schedules.c.namespace == row.namespace, schedules.c.name == row.name
    return schedules.update().where(*same, schedules.c.next_tick == row.claimed, _ACTIVE)


_RENEW = Batch(
    lambda row, _: _claimed(row).values(wake_at=NOW + LEASE), namespace=Text, name=Text, claimed=BigInteger
)
_ADVANCE = Batch(
    lambda row, _: _claimed(row).values({name: getattr(row, name) for name in Progress._fields[2:]}),
    namespace=Text,
    name=Text,
    claimed=BigInteger,
    next_tick=BigInteger,
    last_tick=BigInteger,
    wake_at=Double,
    error=Text,
)


def write(database: Database, row: Row) -> None:
    """One that exists stays paused if it is, and keeps its next tick unless its times change."""
    with database.transaction() as connection:
        first = _first_tick(connection, row.ticks, row.timezone)
        values = row._replace(next_tick=first, wake_at=first)._asdict()
        new, old = upsert(connection, schedules).values(namespace=database.namespace, **values), schedules.c
        same = (old.ticks == row.ticks) & (old.timezone == row.timezone)
        changes = {name: values[name] for name in Row._fields[1:] if name != "last_tick"}
        changes["next_tick"] = sa.case((same, old.next_tick), else_=new.excluded.next_tick)
        undisturbed = ~_ACTIVE | (same & old.error.is_(None))  # One that was refused is tried again at once.
        changes["wake_at"] = sa.case((undisturbed, old.wake_at), else_=changes["next_tick"])
        connection.execute(new.on_conflict_do_update(index_elements=schedules.primary_key, set_=changes))


def remove(database: Database, name: str) -> bool:
    with database.transaction() as connection:
        return connection.execute(schedules.delete().where(_named(database, name))).rowcount > 0


def set_paused(database: Database, name: str, paused: bool) -> bool:
    """False if there is no such schedule. One that is resumed starts with its next tick."""
    named = _named(database, name)
    with database.transaction() as connection:
        row = connection.execute(sa.select(*_FIELDS).where(named).with_for_update()).first()
        if row is not None and paused != (row.wake_at is None):
            first = None if paused else _first_tick(connection, row.ticks, row.timezone)
            changes = {"wake_at": first, "next_tick": first or row.next_tick, "error": None}
            connection.execute(schedules.update().where(named).values(changes))
    return row is not None


def find(database: Database, name: str) -> Row | None:
    with database.transaction(write=False) as connection:
        row = connection.execute(sa.select(*_FIELDS).where(_named(database, name))).first()
    return None if row is None else Row(*row)


def read(database: Database) -> Iterator[Row]:
    """All of them, in steps that each take one short transaction."""
    query = sa.select(*_FIELDS).where(_ours(database)).order_by(schedules.c.name).limit(_STEP)
    after = ""
    while True:
        with database.transaction(write=False) as connection:
            rows = connection.execute(query.where(schedules.c.name > after)).all()
        yield from (Row(*row) for row in rows)
        if len(rows) < _STEP:
            return
        after = rows[-1].name


def search(database: Database, text: str, page: int, size: int) -> tuple[int, int, list[Row]]:
    """How many have this text in their name, actor or queue, and the nearest page that exists, with its number."""
    columns = schedules.c["name", "actor", "queue"]
    chosen = _ours(database) & sa.or_(*(each.icontains(text, autoescape=True) for each in columns))
    with database.transaction(write=False) as connection:
        count = connection.execute(sa.select(sa.func.count()).where(chosen)).scalar_one()
        page = max(min(page, -(-count // size)), 1)
        query = sa.select(*_FIELDS).where(chosen).order_by(schedules.c.name)
        return count, page, [*map(Row._make, connection.execute(query.offset((page - 1) * size).limit(size)))]


def queues_due(database: Database, within: float) -> set[str]:
    """The queues that have a tick to come within so many seconds, or one that is overdue."""
    query = sa.select(schedules.c.queue).where(_ours(database), schedules.c.wake_at <= NOW + within)
    with database.transaction(write=False) as connection:
        return set(connection.scalars(query.distinct()))


def seconds_until_due(database: Database, actors: Sequence[str], longest: float) -> float:
    """How long a process with these actors has nothing to claim. It takes no lock."""
    with database.transaction(write=False, by_index=True) as connection:
        wait = connection.scalar(_due(database, actors, longest, schedules.c.wake_at - NOW).limit(1))
    return longest if wait is None else max(float(wait), 0)


def claim(database: Database, actors: Sequence[str], count: int) -> tuple[float, list[Row]]:
    """The time, and due schedules that no other process will get while the lease lasts."""
    due = _due(database, actors, 0, *_FIELDS).limit(count).with_for_update(skip_locked=True)
    with database.transaction(by_index=True) as connection:
        rows = list(map(Row._make, connection.execute(due)))
        _RENEW.run(connection, _claims(database, rows))
        return connection.execute(sa.select(NOW)).scalar_one(), rows


def renew(database: Database, rows: Sequence[Row]) -> None:
    with database.transaction(by_index=True) as connection:
        _RENEW.run(connection, _claims(database, rows))


def advance(database: Database, progress: Sequence[Progress]) -> None:
    with database.transaction(by_index=True) as connection:
        _ADVANCE.run(connection, [(database.namespace, *each) for each in progress])


def _due(database: Database, actors: Sequence[str], within: float, *columns: Any) -> sa.Select[Any]:
    wake_at = schedules.c.wake_at
    ours_to_send = schedules.c.actor.in_(actors) | (schedules.c.next_tick <= NOW - UNKNOWN_ACTOR_WAIT)
    return sa.select(*columns).where(_ours(database), wake_at <= NOW + within, ours_to_send).order_by(wake_at)


def _claims(database: Database, rows: Sequence[Row]) -> list[tuple[str, str, int]]:
    return [(database.namespace, row.name, row.next_tick) for row in rows]


def _first_tick(connection: sa.Connection, ticks: str, timezone: str) -> int:
    return read_ticks(ticks, timezone).next_after(connection.execute(sa.select(NOW)).scalar_one())


def _ours(database: Database) -> Any:
    return schedules.c.namespace == database.namespace


def _named(database: Database, name: str) -> Any:
    return _ours(database) & (schedules.c.name == name)
