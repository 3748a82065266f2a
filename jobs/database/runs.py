"""The rows of workflow runs. Whatever changes a run or its record first locks the run's row."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from msgspec.structs import astuple
from sqlalchemy import BigInteger, Double, Text

from jobs.core.runs import ENDED, STATES, Run
from jobs.database.engine import Database
from jobs.database.sql import NOW, Batch, among, insert_from, upsert
from jobs.database.tables import counters, runs, signals, steps

PENDING_FOR = 7 * 86400  # Seconds for which signals wait for their run to start.
_PRUNE_STEP = 100
_PAGE = 500
_STOPPED_FOR = 3600  # Seconds for which a stopped run may be due before a worker is started to try it.
_ENDED = "runs "  # Begins the names of the counters of ended runs.

_NAMES = Run.__struct_fields__
_FIELDS = runs.c[_NAMES]
_NOT_DONE = sa.text("state <> 'done'")
_DUE = runs.c.namespace == sa.bindparam("namespace"), among(runs.c.workflow, "workflows")
_LOCK = sa.select(*_FIELDS).where(among(runs.c.number, "numbers")).order_by(runs.c.number).with_for_update()
_TAKE = sa.select(*_FIELDS).where(*_DUE, runs.c.wake_at <= NOW).order_by(runs.c.wake_at)
_TAKE = _TAKE.limit(sa.bindparam("count")).with_for_update(skip_locked=True)
_NEXT = sa.select(runs.c.wake_at - NOW).where(*_DUE, runs.c.wake_at <= NOW + sa.bindparam("within"))
_NEXT = _NEXT.order_by(runs.c.wake_at).limit(1)
_NOW = sa.select(NOW)
_SAVE = Batch(
    lambda row, _: (
        runs.update()
        .where(runs.c.number == row.number)
        .values({name: getattr(row, name) for name in _NAMES[1:]})
    ),
    **{each.name: each.type for each in _FIELDS},
)
_SETTLE = Batch(
    lambda row, _: (
        runs.update()
        .where(runs.c.number == row.number, runs.c.wake_at == row.lease)
        .where((runs.c.open_steps > 0) | runs.c.expires_at.is_not(None))  # Otherwise it is a timer.
        .values(wake_at=None)
    ),
    number=BigInteger,
    lease=Double,
)


class Start(NamedTuple):
    id: str
    workflow: str
    queue: str
    body: bytes
    parent: str | None


def _creating(row: Any, insert: Any) -> Any:
    values = {name: getattr(row, name) for name in ("workflow", "queue", "parent")}
    values |= {"state": sa.literal("running"), "started_at": NOW, "updated_at": NOW, "wake_at": NOW}
    new = insert_from(insert, runs, namespace=row.namespace, id=row.id, number=row.number, **values)
    return new.on_conflict_do_update(
        index_elements=["namespace", "id"],
        set_={"expires_at": None} | {name: new.excluded[name] for name in values},
        where=runs.c.state == "pending",
    ).returning(runs.c.id, runs.c.number)


_CREATE = Batch(_creating, namespace=Text, id=Text, number=BigInteger, workflow=Text, queue=Text, parent=Text)
_BEGIN_RECORD = Batch(
    lambda row, insert: insert_from(
        insert,
        steps,
        run=row.run,
        position=sa.literal(0),
        kind=sa.literal("start"),
        name=row.name,
        state=sa.literal("done"),
        created_at=NOW,
        body=row.body,
    ),
    run=BigInteger,
    name=Text,
    body=sa.LargeBinary,
)


def _counting(row: Any, insert: Any) -> Any:
    new = insert_from(insert, counters, namespace=row.namespace, name=row.name, value=row.value)
    total = {"value": counters.c.value + new.excluded.value}
    return new.on_conflict_do_update(index_elements=counters.primary_key, set_=total)


_COUNT = Batch(_counting, namespace=Text, name=Text, value=Double)


def create(database: Database, starts: Sequence[Start]) -> list[bool]:
    """Whether each made a run. One whose id is taken changes nothing."""
    firsts = {start.id: start for start in reversed(starts)}
    rows = [
        (database.namespace, id, _new_number(), each.workflow, each.queue, each.parent)
        for id, each in sorted(firsts.items())
    ]
    with database.transaction(by_index=True) as connection:
        made = dict(_CREATE.rows(connection, rows))
        _BEGIN_RECORD.run(connection, [(made[id], firsts[id].workflow, firsts[id].body) for id in made])
    return [start.id in made and firsts[start.id] is start for start in starts]


def reserve(connection: sa.Connection, database: Database, id: str) -> None:
    """Make a pending run, unless the id has a run."""
    values = {"number": _new_number(), "workflow": "", "queue": "", "state": "pending"}
    times = {"started_at": NOW, "updated_at": NOW, "expires_at": NOW + PENDING_FOR}
    new = upsert(connection, runs).values(namespace=database.namespace, id=id, **values, **times)
    connection.execute(new.on_conflict_do_nothing())


def now(connection: sa.Connection) -> float:
    return connection.execute(_NOW).scalar_one()


def lock(connection: sa.Connection, numbers: Collection[int]) -> dict[int, Run]:
    rows = connection.execute(_LOCK, {"numbers": list(numbers)}) if numbers else ()
    return {row[0]: Run(*row) for row in rows}


def lock_named(connection: sa.Connection, database: Database, id: str) -> Run | None:
    return _first(connection.execute(_named(database, id).with_for_update()))


def lock_due(connection: sa.Connection, database: Database, workflows: list[str], count: int) -> list[Run]:
    """Those that no other process has locked, longest due first."""
    given = {"namespace": database.namespace, "workflows": workflows, "count": count}
    return [Run(*row) for row in connection.execute(_TAKE, given)]


def save(connection: sa.Connection, changed: Collection[Run]) -> None:
    _SAVE.run(connection, [astuple(run) for run in changed])


def settle(database: Database, leases: Mapping[int, float]) -> None:
    """All that these leases covered has been sent."""
    with database.transaction(by_index=True) as connection:
        _SETTLE.run(connection, sorted(leases.items()))


def put_off(database: Database, number: int, seconds: float) -> None:
    with database.transaction() as connection:
        connection.execute(runs.update().where(runs.c.number == number).values(wake_at=NOW + seconds))


def count_crash(database: Database, number: int) -> None:
    with database.transaction() as connection:
        connection.execute(runs.update().where(runs.c.number == number).values(crashes=runs.c.crashes + 1))


def count_ended(connection: sa.Connection, database: Database, ended: Sequence[Run]) -> None:
    """Call it last, since all processes share these rows."""
    totals = Counter(f"{_ENDED}{run.state} {run.workflow}" for run in ended)
    _COUNT.run(connection, [(database.namespace, name, float(totals[name])) for name in sorted(totals)])


def seconds_until_due(database: Database, workflows: list[str], longest: float) -> float:
    """One read of an index, however many runs wait. It takes no lock."""
    with database.transaction(write=False, by_index=True) as connection:
        given = {"namespace": database.namespace, "workflows": workflows, "within": longest}
        wait = connection.scalar(_NEXT, given)
    return longest if wait is None else max(float(wait), 0)


def next_wake(database: Database, workflows: list[str]) -> float | None:
    """Of the runs that time alone can move on."""
    query = sa.select(sa.func.min(runs.c.wake_at)).where(*_DUE, runs.c.state != "stopped")
    with database.transaction(write=False) as connection:
        moment: float | None = connection.scalar(
            query, {"namespace": database.namespace, "workflows": workflows}
        )
    return moment


def wake_stopped(database: Database, workflows: list[str]) -> None:
    chosen = sa.select(runs.c.number).where(*_in_state(database, "stopped"), runs.c.workflow.in_(workflows))
    free = chosen.with_for_update(skip_locked=True).correlate(None)
    with database.transaction() as connection:
        connection.execute(runs.update().where(runs.c.number.in_(free)).values(wake_at=NOW, updated_at=NOW))


def queues_due(database: Database, within: float) -> set[str]:
    """The queues of the runs that need a worker within so many seconds."""
    query = sa.select(runs.c.queue).where(_ours(database), runs.c.wake_at <= NOW + within)
    query = query.where((runs.c.state != "stopped") | (runs.c.wake_at <= NOW - _STOPPED_FOR))
    with database.transaction(write=False) as connection:
        return set(connection.scalars(query.distinct()))


def find(database: Database, id: str) -> Run | None:
    with database.transaction(write=False) as connection:
        return _first(connection.execute(_named(database, id)))


def search(database: Database, workflow: str | None, state: str | None, text: str, count: int) -> list[Run]:
    """The latest to start. `text` is part of an id."""
    chosen = [_ours(database)] if state is None else _in_state(database, state)
    chosen += [runs.c.workflow == workflow] if workflow else []
    chosen += [runs.c.id.icontains(text, autoescape=True)] if text else []
    query = sa.select(*_FIELDS).where(*chosen).order_by(runs.c.started_at.desc()).limit(count)
    with database.transaction(write=False) as connection:
        return [Run(*row) for row in connection.execute(query)]


def page_after(connection: sa.Connection, database: Database, id: str, states: Sequence[str]) -> list[Run]:
    query = sa.select(*_FIELDS).where(*_in_state(database, *states), runs.c.id > id)
    return [Run(*row) for row in connection.execute(query.order_by(runs.c.id).limit(_PAGE))]


def counts(database: Database, states: Sequence[str]) -> dict[tuple[str, str], int]:
    """By workflow and state."""
    groups = runs.c["workflow", "state"]
    query: Any = sa.select(*groups, sa.func.count()).where(*_in_state(database, *states)).group_by(*groups)
    with database.transaction(write=False) as connection:
        return {(workflow, state): number for workflow, state, number in connection.execute(query)}


class Totals(NamedTuple):
    """By workflow and state, but for `lag`."""

    open: dict[tuple[str, str], int]
    ended: dict[tuple[str, str], int]
    lag: float


def totals(database: Database) -> Totals:
    unended = counts(database, [state for state in STATES if state not in ENDED])
    named = counters.c.namespace == database.namespace, counters.c.name.startswith(_ENDED)
    overdue = _ours(database), runs.c.wake_at <= NOW, runs.c.state != "stopped"
    longest = sa.select(NOW - sa.func.min(runs.c.wake_at)).where(*overdue)
    with database.transaction(write=False) as connection:
        ended = connection.execute(sa.select(*counters.c["name", "value"]).where(*named)).all()
        return Totals(
            unended,
            {(words[2], words[1]): int(value) for name, value in ended if (words := name.split(" ", 2))},
            float(connection.scalar(longest) or 0),
        )


def prune(database: Database) -> bool:
    """Delete some runs whose retention is over. True if there may be more."""
    old = sa.select(runs.c.number).where(_ours(database), runs.c.expires_at <= NOW, runs.c.wake_at.is_(None))
    with database.transaction(by_index=True) as connection:
        numbers = connection.scalars(old.limit(_PRUNE_STEP).with_for_update(skip_locked=True)).all()
        for table, column in ((steps, "run"), (signals, "run"), (runs, "number")) if numbers else ():
            connection.execute(table.delete().where(table.c[column].in_(numbers)))
    return len(numbers) == _PRUNE_STEP


def _new_number() -> int:
    """Random, so that a job from another database or from a pruned run finds no row."""
    return secrets.randbits(63)


def _first(rows: Any) -> Run | None:
    return None if (row := rows.first()) is None else Run(*row)


def _ours(database: Database) -> Any:
    return runs.c.namespace == database.namespace


def _in_state(database: Database, *states: str) -> list[Any]:
    return [_ours(database), runs.c.state.in_(states), *([] if "done" in states else [_NOT_DONE])]


def _named(database: Database, id: str) -> sa.Select[Any]:
    return sa.select(*_FIELDS).where(_ours(database), runs.c.id == id)
