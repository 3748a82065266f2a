"""The processes that take held jobs, and getting back what a dead one had taken."""

from __future__ import annotations

import sqlalchemy as sa

from jobs.core.lines import LEASE
from jobs.database.engine import Database
from jobs.database.sql import NOW
from jobs.database.tables import takers
from jobs.database.taking import Round


def join(database: Database, taker: str) -> None:
    with database.transaction() as connection:
        connection.execute(takers.insert().values(id=taker, seen_at=NOW))


def renew(database: Database, taker: str) -> bool:
    """False if its lease has ended."""
    with database.transaction() as connection:
        return Round(connection, database.namespace, taker).renew()


def leave(database: Database, taker: str) -> None:
    """Give back whatever a process still has. It may have died, or be about to end."""
    with database.transaction(by_index=True) as connection:
        connection.execute(takers.delete().where(takers.c.id == taker))
        Round(connection, database.namespace, taker).recover()


def reap(database: Database, reaper: str) -> int:
    """Give back the jobs of the processes that were last seen a lease before this one, and say how many."""
    own = takers.alias()
    seen = sa.select(own.c.seen_at).where(own.c.id == reaper).scalar_subquery()
    silent = sa.select(takers.c.id).where(takers.c.seen_at < seen - LEASE).limit(1)
    total = 0
    while True:
        with database.transaction(by_index=True) as connection:
            if (taker := connection.scalar(silent.with_for_update(skip_locked=True))) is None:
                return total
            connection.execute(takers.delete().where(takers.c.id == taker))
            total += Round(connection, database.namespace, taker).recover()
