"""Writing jobs to the back of their lines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import BigInteger, Double, Integer, LargeBinary, Text

from jobs.core.limits import Limits
from jobs.database.engine import Database
from jobs.database.sql import NOW, Batch, greatest, insert_from
from jobs.database.tables import counters, held, lines

NAMESPACE = sa.bindparam("in_namespace", type_=Text)
_LONG_AGO = -1e9


class Arrival(NamedTuple):
    line: int
    position: int
    job_id: str
    actor: str
    body: bytes
    headers: bytes
    expires_at: float | None
    queue: str
    key: str
    gate: str


def served_turn(queue: Any) -> Any:
    query = sa.select(counters.c.value).where(
        counters.c.namespace == NAMESPACE, counters.c.name == "turn:" + queue
    )
    return sa.func.coalesce(query.correlate_except(counters).scalar_subquery(), 0)


def last_turn(queue: Any, key: Any) -> Any:
    others = lines.alias()
    query = sa.select(sa.func.max(others.c.turn)).where(
        others.c.namespace == NAMESPACE, others.c.queue == queue, others.c.key == key
    )
    return sa.func.coalesce(query.correlate_except(others).scalar_subquery(), _LONG_AGO)


def _grow(row: Any, insert: Any) -> Any:
    """A line that was empty goes behind the other lines of its key.

    A key that was away has its first turn anywhere within one stride. If thousands arrived in step, the heavy
    ones would have long stretches to themselves.
    """
    turn = greatest(served_turn(row.queue) - row.lead, last_turn(row.queue, row.key)) + row.stride
    same = {name: getattr(row, name) for name in ("id", "queue", "key", "gate", "size")}
    new = insert_from(insert, lines, namespace=NAMESPACE, turn=turn, **same)
    turn = sa.case((lines.c.size == 0, new.excluded.turn), else_=lines.c.turn)
    return new.on_conflict_do_update(
        index_elements=["id"], set_={"size": lines.c.size + new.excluded.size, "turn": turn}
    )


_GROW = Batch(_grow, id=BigInteger, queue=Text, key=Text, gate=Text, size=Integer, stride=Double, lead=Double)
_COLUMNS = {
    "line": BigInteger,
    "position": BigInteger,
    "job_id": Text,
    "actor": Text,
    "body": LargeBinary,
    "headers": LargeBinary,
    "expires_at": Double,
}
_INSERT = Batch(
    lambda row, insert: insert_from(
        insert, held, held_at=NOW, redelivered=sa.false(), **{name: getattr(row, name) for name in _COLUMNS}
    ),
    **_COLUMNS,
)


def hold(database: Database, arrivals: Sequence[Arrival], limits: Limits) -> None:
    sizes = Counter(each.line for each in arrivals)
    rows, earlier = [], Counter[tuple[str, str]]()
    with database.transaction(by_index=True) as connection:
        # In SQLite each row sees the turns of those before it. In PostgreSQL none does.
        step = connection.dialect.name != "sqlite"
        for line, each in {each.line: each for each in arrivals}.items():
            weight = limits.weight(each.queue, each.key)
            stride, lead = (1 + earlier[each.queue, each.key]) / weight, line % 1024 / 1024 / weight
            rows.append((line, each.queue, each.key, each.gate, sizes[line], stride, lead))
            earlier[each.queue, each.key] += step
        _GROW.run(connection, sorted(rows), in_namespace=database.namespace)  # Sorted, against deadlocks.
        _INSERT.run(connection, [each[: len(_COLUMNS)] for each in arrivals])
