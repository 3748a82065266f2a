"""The state of one fan-out, in the database. It follows the rules of the one in Redis."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa
from sqlalchemy import Integer, Text

from jobs.core import encryption
from jobs.core.arguments import decode_result
from jobs.core.fan_in import DeadMember, Progress, Verdict
from jobs.core.grouping import Grouped
from jobs.database.engine import Database
from jobs.database.sql import NOW, Batch, insert_from, upsert
from jobs.database.tables import fan_in_members as members
from jobs.database.tables import fan_ins

_PAGE = 5000
_PLACE = ("namespace", "id", "member", "step")


class _End(NamedTuple):
    id: str
    member: int
    kind: str
    value: str
    step: str


def _writing(row: Any, insert: Any) -> Any:
    new = insert_from(insert, members, **{name: getattr(row, name) for name in (*_PLACE, "kind", "value")})
    changes = {"kind": new.excluded.kind, "value": new.excluded.value}
    return new.on_conflict_do_update(index_elements=members.primary_key, set_=changes)


_WRITE = Batch(_writing, namespace=Text, id=Text, member=Integer, step=Text, kind=Text, value=Text)


class FanInRows:
    def __init__(self, database: Database, id: str) -> None:
        self.id = id
        self._database = database
        self._row, self._members = _of(fan_ins, database, id), _of(members, database, id)

    def open(self, total: int, then: bytes, seconds: float) -> tuple[int, bool]:
        """Make it, unless it exists. Returns its number of members, and whether it is closed."""
        values = {"total": total, "callback": then.decode(), "patience": seconds, "expires_at": NOW + seconds}
        with self._database.transaction() as connection:
            new = upsert(connection, fan_ins).values(namespace=self._database.namespace, id=self.id, **values)
            connection.execute(new.on_conflict_do_nothing())
            known, closed = connection.execute(
                sa.select(*fan_ins.c["total", "closed"]).where(self._row)
            ).one()
        return known, closed

    def succeeded(self, index: int, result: str, step: str = "") -> Verdict:
        return _recorder(self._database)(_End(self.id, index, "succeeded", result, step))

    def died(self, member: DeadMember) -> Verdict:
        told = encryption.encrypt(msgspec.json.encode(member).decode())
        return _recorder(self._database)(_End(self.id, member.index, "dead", told, member.id))

    def passed(self, index: int, step: str) -> Verdict:
        return _recorder(self._database)(_End(self.id, index, "passed", "", step))

    def close(self, seconds: float) -> None:
        with self._database.transaction() as connection:
            connection.execute(
                fan_ins.update().where(self._row).values(closed=True, expires_at=NOW + seconds)
            )

    def callback(self) -> str | None:
        with self._database.transaction(write=False) as connection:
            stored: str | None = connection.scalar(sa.select(fan_ins.c.callback).where(self._row))
        return stored

    def progress(self) -> Progress | None:
        query = sa.select(*fan_ins.c["total", "succeeded", "failed"]).where(self._row)
        with self._database.transaction(write=False) as connection:
            row = connection.execute(query).first()
        return None if row is None else Progress(*row)

    def dead(self, limit: int | None = None) -> list[DeadMember]:
        found = self._values("dead", limit).values()
        return [msgspec.json.decode(encryption.decrypt(text), type=DeadMember) for text in found]

    def results(self) -> dict[int, Any]:
        return {index: decode_result(text) for index, text in self._values("succeeded", None).items()}

    def _values(self, kind: str, limit: int | None) -> dict[int, str]:
        query = sa.select(*members.c["member", "value"]).where(self._members, members.c.kind == kind)
        with self._database.transaction(write=False, by_index=True) as connection:
            rows = connection.execute(query.order_by(members.c.member).limit(limit))
            return {row.member: row.value for row in rows}


def prune(database: Database) -> bool:
    """Delete part of a fan-out that has expired. True if there may be more."""
    old = sa.select(fan_ins.c.id).where(
        fan_ins.c.namespace == database.namespace, fan_ins.c.expires_at <= NOW
    )
    with database.transaction(by_index=True) as connection:
        if (id := connection.scalar(old.limit(1).with_for_update(skip_locked=True))) is None:
            return False
        its = _of(members, database, id)
        first = sa.select(sa.func.min(members.c.member)).where(its).correlate(None).scalar_subquery()
        if not connection.execute(members.delete().where(its, members.c.member < first + _PAGE)).rowcount:
            connection.execute(fan_ins.delete().where(_of(fan_ins, database, id)))
    return True


@lru_cache(4)
def _recorder(database: Database) -> Grouped[_End, Verdict]:
    return Grouped(partial(_record, database))


def _record(database: Database, ends: Sequence[_End]) -> list[Verdict]:
    by_id = defaultdict(list)
    for each in ends:
        by_id[each.id].append(each)
    with database.transaction(by_index=True) as connection:
        verdicts = {id: _count(connection, database, id, by_id[id]) for id in sorted(by_id)}
    return [verdicts[each.id] for each in ends]


def _count(connection: sa.Connection, database: Database, id: str, ends: list[_End]) -> Verdict:
    """A success is final. A death stands only until a replay or another delivery succeeds."""
    its = _of(fan_ins, database, id)
    query = sa.select(*fan_ins.c["total", "succeeded", "failed", "closed"]).where(its).with_for_update()
    if (row := connection.execute(query).first()) is None:
        return "unknown"
    total, succeeded, failed, closed = row
    if closed:
        return "closed"
    touched = _of(members, database, id), members.c.member.in_([each.member for each in ends])
    earlier = connection.execute(sa.select(*members.c["member", "step", "kind"]).where(*touched))
    kinds, changes = {(member, step): kind for member, step, kind in earlier}, {}
    for _, member, kind, value, step in ends:
        if kind != "passed":
            if (step and (member, step) in kinds) or (before := kinds.get((member, ""))) == "succeeded":
                continue
            step, succeeded = "", succeeded + (kind == "succeeded")
            failed += (kind == "dead") - (before == "dead")
        kinds[member, step], changes[member, step] = kind, (kind, value)
    _WRITE.run(connection, [(database.namespace, id, *place, *change) for place, change in changes.items()])
    counts = {"succeeded": succeeded, "failed": failed, "expires_at": NOW + fan_ins.c.patience}
    connection.execute(fan_ins.update().where(its).values(counts))
    return "complete" if succeeded + failed >= total else "open"


def _of(table: sa.Table, database: Database, id: str) -> Any:
    return (table.c.namespace == database.namespace) & (table.c.id == id)
