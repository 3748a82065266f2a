"""The limits, weights and pauses set at run time, and those that the code declares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from jobs.core.limits import EVERY_KEY, WEIGHT, DeclaredLimit, Limit, Limits
from jobs.core.queues import GROUP
from jobs.database import lines
from jobs.database.engine import Database
from jobs.database.sql import upsert
from jobs.database.tables import counters, declared_limits, limits

_FIELDS = limits.c["kind", "name", "key", "value"]


def write(database: Database, changes: Sequence[Limit]) -> None:
    """The counter's lock makes revisions appear in their order, so a reader misses none."""
    with database.transaction() as connection:
        count = upsert(connection, counters).values(namespace=database.namespace, name="limits", value=1)
        count = count.on_conflict_do_update(
            index_elements=counters.primary_key, set_={"value": counters.c.value + 1}
        )
        revision = connection.scalar(count.returning(counters.c.value))
        for change in changes:
            row = {"namespace": database.namespace, "revision": revision, **change._asdict()}
            new = upsert(connection, limits).values(row)
            connection.execute(new.on_conflict_do_update(index_elements=limits.primary_key, set_=row))
    lines.wake(database, [change for change in changes if change.kind != WEIGHT])


def refresh(connection: sa.Connection, namespace: str, known: Limits) -> list[Limit]:
    """Bring what a process knows up to date, and return what has changed."""
    query = sa.select(*_FIELDS, limits.c.revision).where(limits.c.namespace == namespace)
    rows = connection.execute(
        query.where(limits.c.revision > known.revision).order_by(limits.c.revision)
    ).all()
    known.update(changes := [Limit(*row[:-1]) for row in rows])
    known.revision = max((row.revision for row in rows), default=known.revision)
    return changes


def in_force(database: Database) -> list[Limit]:
    query = sa.select(*_FIELDS).where(limits.c.namespace == database.namespace, limits.c.value.is_not(None))
    with database.transaction(write=False) as connection:
        return [Limit(*row) for row in connection.execute(query.order_by(*limits.c["name", "key", "kind"]))]


def declare(database: Database, queues: Mapping[str, str], now: Sequence[DeclaredLimit]) -> None:
    """Replace what is known of the actors that `queues` maps. Another group may have a subscriber of their name.

    Lines that wait for a limit that has changed or gone are woken.
    """
    before = {
        each
        for each in declared(database)
        if each.actor in queues and (each.queue == queues[each.actor] or not each.queue.startswith(GROUP))
    }
    if before == set(now):
        return
    table = declared_limits
    with database.transaction() as connection:
        for actor, queue in sorted({(each.actor, each.queue) for each in before | set(now)}):
            connection.execute(
                table.delete().filter_by(namespace=database.namespace, actor=actor, queue=queue)
            )
        for each in sorted(now, key=lambda each: each[:2]):
            new = upsert(connection, table).values(namespace=database.namespace, **each._asdict())
            connection.execute(new.on_conflict_do_nothing())
    lines.wake(database, [Limit(each.kind, each.name, EVERY_KEY, None) for each in before.difference(now)])


def declared(database: Database) -> list[DeclaredLimit]:
    query = sa.select(*declared_limits.c[DeclaredLimit._fields]).filter_by(namespace=database.namespace)
    with database.transaction(write=False) as connection:
        return [DeclaredLimit(*row) for row in connection.execute(query)]
