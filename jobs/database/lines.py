"""What operators ask of the held jobs: to count, list, cancel, hurry, wake and delete them."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from jobs.core import references
from jobs.core.errors import Error
from jobs.core.limits import PAUSED, Limit, blocker, stored_key
from jobs.core.lines import FIRST_POSITION, HURRIED, LEASE, ORDERED_GATE, Backlog, Gate, unpack_gate
from jobs.database.engine import Database
from jobs.database.sql import NOW
from jobs.database.tables import held, lines, takers

# Spelt as in the partial indexes, which a bound value would hide from SQLite.
WAITING = lines.c.size > sa.literal_column("0")
EMPTY = lines.c.size == sa.literal_column("0")
PARKED = lines.c.wake_at.is_not(None)
STEP = 1000
_MOST_GATES = 50
_NOT_CANCELLED = held.c.expires_at.is_distinct_from(0)
_IN_LINE = held.c.taker.is_(None) & _NOT_CANCELLED
_IN_HAND = lines.c.id.in_(sa.select(held.c.line).where(held.c.taker.is_not(None)))


class Key(NamedTuple):
    queue: str
    key: str
    held: int
    blocked_by: str | None


class HeldJob(NamedTuple):
    id: str
    actor: str
    queue: str
    key: str
    held_at: float
    body: bytes
    headers: bytes


def backlogs(database: Database, queue: str | None = None) -> dict[str, Backlog]:
    """A limit that is not holding a line back shows only once a worker has tried it.

    What a silent process has taken counts as ready, since only another worker gets it back.
    """
    due = sa.func.coalesce(lines.c.wake_at, 0) <= NOW
    single = lines.c.blocked_by.is_not(None) | lines.c.gate.startswith(ORDERED_GATE)
    ready = sa.case((~due | lines.c.taker.is_not(None), 0), (single, 1), else_=lines.c.size)
    query = sa.select(lines.c.queue, lines.c.blocked_by, sa.func.sum(lines.c.size), sa.func.sum(ready))
    query = query.where(_ours(database, queue), WAITING).group_by(lines.c.queue, lines.c.blocked_by)
    living = sa.select(takers.c.id).where(takers.c.seen_at >= NOW - LEASE)
    orphans = _taken(database, queue, lines.c.queue, sa.null(), sa.func.count(), sa.func.count())
    orphans = orphans.where(held.c.taker.not_in(living)).group_by(lines.c.queue)
    found: dict[str, Backlog] = {}
    with database.transaction(write=False) as connection:
        for name, blocked_by, size, runnable in [*connection.execute(query), *connection.execute(orphans)]:
            total, all_ready, blocked = found.get(name) or (0, 0, Counter[str]())
            if size > runnable:
                blocked[_reason(blocked_by) or "line"] += size - runnable
            found[name] = Backlog(total + size, all_ready + runnable, blocked)
    return found


def busiest(
    database: Database,
    count: int,
    queue: str | None = None,
    *,
    containing: str = "",
    among: Sequence[str] | None = None,
) -> list[Key]:
    size = sa.func.sum(lines.c.size)
    query = sa.select(lines.c.queue, lines.c.key, size, sa.func.max(lines.c.blocked_by))
    query = query.where(_ours(database, queue), WAITING).group_by(lines.c.queue, lines.c.key)
    query = query.where(lines.c.key.icontains(containing, autoescape=True)) if containing else query
    query = query if among is None else query.where(lines.c.key.in_(among))
    with database.transaction(write=False) as connection:
        rows = connection.execute(query.order_by(size.desc(), lines.c.key).limit(count))
        return [Key(name, key, total, _reason(why)) for name, key, total, why in rows]


def gates(database: Database, queue: str, keys: Sequence[str]) -> dict[str, list[Gate]]:
    """What these keys' jobs wait behind: the gates of each key's longest lines."""
    rank = sa.func.row_number().over(partition_by=lines.c.key, order_by=lines.c.size.desc()).label("rank")
    theirs = sa.select(lines.c.key, lines.c.gate, rank).where(_ours(database, queue), lines.c.key.in_(keys))
    ranked = theirs.where(WAITING | _IN_HAND).subquery()
    found: dict[str, list[Gate]] = {}
    with database.transaction(write=False) as connection:
        for key, gate, _ in connection.execute(sa.select(ranked).where(ranked.c.rank <= _MOST_GATES)):
            found.setdefault(key, []).append(unpack_gate(gate))
    return found


def newest(database: Database) -> int:
    """A number that every job held from now on exceeds."""
    with database.transaction(write=False) as connection:
        return connection.scalar(sa.select(sa.func.max(held.c.id))) or 0


def read(
    database: Database, *, queue: str | None = None, job_id: str | None = None, waiting: bool = False
) -> Iterator[HeldJob]:
    """The held jobs, oldest first, in steps that each take one short transaction.

    With `waiting`, only those that no process has taken and nobody has cancelled.
    """
    query = sa.select(
        *held.c["id", "job_id", "actor"], *lines.c["queue", "key"], *held.c["held_at", "body", "headers"]
    )
    query = query.join_from(held, lines, lines.c.id == held.c.line).where(_ours(database, queue))
    query = query if job_id is None else query.where(held.c.job_id == stored_key(job_id))
    query = query.where(_IN_LINE) if waiting else query
    after = 0
    while True:
        with database.transaction(write=False) as connection:
            rows = connection.execute(query.where(held.c.id > after).order_by(held.c.id).limit(100)).all()
        yield from (HeldJob(*row[1:]) for row in rows)
        if len(rows) < 100:
            return
        after = rows[-1].id


def cancel(database: Database, job_id: str) -> bool:
    """Have a worker drop the job within a second, wherever in its line it is. False if it is not held."""
    with database.transaction() as connection:
        return (
            connection.execute(held.update().where(_job(database, job_id)).values(expires_at=0)).rowcount > 0
        )


def hurry(database: Database, job_id: str) -> bool:
    """Make a job the next of its line, and that line the next to be tried.

    An ordered job keeps its place, and only its backoff ends.
    """
    with database.transaction() as connection:
        its_lines = sa.select(held.c.line).where(_job(database, job_id), held.c.taker.is_(None))
        found = connection.scalars(_lock(lines.c.id.in_(its_lines))).all()
        connection.execute(lines.update().where(lines.c.id.in_(found)).values(wake_at=None, turn=0))
        unordered = sa.select(lines.c.id).where(lines.c.id.in_(found), ~lines.c.gate.startswith(ORDERED_GATE))
        first = held.update().where(held.c.job_id == stored_key(job_id), held.c.line.in_(unordered))
        connection.execute(first.values(position=FIRST_POSITION))
        its = sa.select(*held.c["id", "headers"]).where(_job(database, job_id), held.c.taker.is_(None))
        for number, headers in connection.execute(its.where(held.c.line.in_(found))).all():
            marked = msgspec.json.encode(msgspec.json.decode(headers) | {HURRIED: True})
            connection.execute(held.update().filter_by(id=number).values(headers=marked))
    return bool(found)


@contextmanager
def removing(database: Database, job_id: str) -> Iterator[list[HeldJob]]:
    """Take a waiting job out of its line, for good unless the block raises."""
    with database.transaction() as connection:
        its_lines = sa.select(held.c.line).where(_job(database, job_id), _IN_LINE)
        locked = _lock(lines.c.id.in_(its_lines)).add_columns(*lines.c["queue", "key", "gate", "size"])
        found = []
        for line, queue, key, gate, size in connection.execute(locked).all():
            if gate.startswith(ORDERED_GATE):
                raise Error(f"The job {job_id} is ordered, so it cannot have a delay.")
            its = (held.c.job_id == stored_key(job_id)) & (held.c.line == line) & _IN_LINE
            query = sa.select(*held.c["id", "actor", "held_at", "body", "headers"]).where(its)
            rows = connection.execute(query.with_for_update()).all()
            connection.execute(held.delete().where(held.c.id.in_([row.id for row in rows])))
            emptied = {"wake_at": None, "blocked_by": None} if size == len(rows) else {}
            connection.execute(lines.update().filter_by(id=line).values(size=size - len(rows), **emptied))
            found += [HeldJob(job_id, row.actor, queue, key, *row[2:]) for row in rows]
        yield found


def cancel_key(database: Database, queue: str, key: str, up_to: int | None = None) -> int:
    """Cancel the jobs that are held now for one key. Returns how many, with those that run and will finish."""
    theirs = held.c.line.in_(sa.select(lines.c.id).where(_ours(database, queue), lines.c.key == key))
    seen = sa.true() if up_to is None else held.c.id + 0 <= up_to
    with database.transaction(write=False) as connection:
        found = connection.scalars(sa.select(held.c.id).where(theirs, seen, _NOT_CANCELLED)).all()
    _cancel_all(database, found)
    return len(found)


def purge(database: Database, queue: str, deleted: Callable[[bytes], object]) -> int:
    """Delete the jobs that are held now in a queue, in bounded steps. Returns how many.

    The few that processes have at hand are cancelled, and not counted. `deleted` gets the start of each body.
    """
    with database.transaction(write=False) as connection:
        query = sa.select(lines.c.id).where(_ours(database, queue), WAITING)
        found = list(connection.scalars(query.order_by(lines.c.id.desc())))
        newest = connection.scalar(sa.select(sa.func.max(held.c.id))) or 0
    total = 0
    while found:
        with database.transaction(by_index=True) as connection:
            left, heads = 10 * STEP, list[bytes]()
            for line in found[:-101:-1]:
                connection.execute(_lock(lines.c.id == line))
                waiting = sa.select(held.c.id).where(held.c.line == line, held.c.taker.is_(None))
                doomed = waiting.where(held.c.id + 0 <= newest).limit(left).correlate(None)
                head = sa.func.substr(held.c.body, 1, references.HEAD_BYTES, type_=sa.LargeBinary)
                gone = connection.scalars(held.delete().where(held.c.id.in_(doomed)).returning(head)).all()
                heads += gone
                count = len(gone)
                opened = {"wake_at": None, "blocked_by": None}  # The job that it waited for has gone.
                connection.execute(
                    lines.update().filter_by(id=line).values(size=lines.c.size - count, **opened)
                )
                total, left = total + count, left - count
                if not left:
                    break
                found.pop()
        for each in heads:
            deleted(each)
    with database.transaction(write=False) as connection:
        taken = connection.scalars(_taken(database, queue, held.c.id).where(held.c.id + 0 <= newest)).all()
    _cancel_all(database, taken)
    return total


def wake(database: Database, changes: Sequence[Limit]) -> None:
    """Open the lines that wait for limits or pauses that have changed."""
    exact = [blocker(*change[:3]) for change in changes]
    every_key = {blocker(*change[:3]) for change in changes if not change.key and change.kind != PAUSED}
    conditions: list[Any] = [
        lines.c.blocked_by.in_(exact[start : start + STEP]) for start in range(0, len(exact), STEP)
    ]
    conditions += [lines.c.blocked_by.startswith(prefix, autoescape=True) for prefix in every_key]
    for condition in conditions:
        with database.transaction() as connection:
            waiting = _lock(_ours(database) & PARKED & condition).correlate(None)
            connection.execute(lines.update().where(lines.c.id.in_(waiting)).values(wake_at=None))


def prune(database: Database) -> None:
    """Delete the lines that have no job left."""
    unused = EMPTY & ~_IN_HAND
    for _ in range(20):
        with database.transaction(by_index=True) as connection:
            query = sa.select(lines.c.id).where(unused).limit(STEP).with_for_update(skip_locked=True)
            if found := connection.scalars(query).all():  # Asked again, now that none of them can change.
                connection.execute(lines.delete().where(lines.c.id.in_(found), unused))
        if len(found) < STEP:
            return


def _cancel_all(database: Database, ids: Sequence[int]) -> None:
    """To wait for the rows that a worker has locked could deadlock, so those are tried again."""
    for start in range(0, len(ids), STEP):
        left = sa.select(held.c.id).where(held.c.id.in_(ids[start : start + STEP]), _NOT_CANCELLED)
        free = left.with_for_update(skip_locked=True).correlate(None)
        while True:
            with database.transaction(by_index=True) as connection:
                connection.execute(held.update().where(held.c.id.in_(free)).values(expires_at=0))
                if connection.scalar(left.limit(1)) is None:
                    break
            time.sleep(0.01)


def _taken(database: Database, queue: str | None, *columns: Any) -> Any:
    query = sa.select(*columns).join_from(held, lines, lines.c.id == held.c.line + 0)
    return query.where(held.c.taker > "", _ours(database, queue))  # Spelt so that the index is used.


def _ours(database: Database, queue: str | None = None) -> Any:
    return (lines.c.namespace == database.namespace) & (
        sa.true() if queue is None else lines.c.queue == queue
    )


def _job(database: Database, job_id: str) -> Any:
    ours = sa.exists().where(lines.c.id == held.c.line, _ours(database)).correlate(held)
    return (held.c.job_id == stored_key(job_id)) & ours


def _lock(condition: Any) -> Any:
    """In the order in which every writer locks lines."""
    return sa.select(lines.c.id).where(condition).order_by(lines.c.id).with_for_update()


def _reason(blocked_by: str | None) -> str | None:
    return blocked_by and blocked_by.partition("\t")[0]
