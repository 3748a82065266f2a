"""Writing, reading and pruning the history."""

from __future__ import annotations

import struct
from collections.abc import Callable, Generator, Mapping, Sequence
from hashlib import blake2s
from types import SimpleNamespace
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec.structs import asdict, replace
from sqlalchemy.dialects import postgresql, sqlite

from jobs.core import encryption
from jobs.core.errors import DatabaseUnavailable, Error, InvalidJob
from jobs.core.history import UNREADABLE, Entry, as_text, pack_arguments
from jobs.core.limits import stored_key
from jobs.database.engine import TIMEOUT, Database
from jobs.database.sql import NOW, upsert
from jobs.database.tables import held, history, lines

STEP = 2000
_FIELDS = Entry.__struct_fields__
_KEY = history.c["id_hash", "queue", "at"]
_WAITING = history.c.state.in_(["queued", "delayed"])
_NOT_DONE = history.c.state != sa.literal_column("'done'")  # Spelt as in the partial index.
_QUERY_CANCELED = "57014"


def _has_later(row: Any) -> Any:
    later = history.alias()
    same_job = (later.c.id_hash == row.id_hash) & (later.c.queue == row.queue)
    return sa.exists().where(same_job, later.c.at > row.at).correlate_except(later)


def _writes(row: Any, insert: Any) -> tuple[Any, Any]:
    """Processes write in any order. Whatever a later entry has outdated is deleted, or else left out."""
    earlier = (history.c.id_hash == row.id_hash) & (history.c.queue == row.queue) & (history.c.at < row.at)
    values = {name: getattr(row, name) for name in _FIELDS}
    values |= {
        "namespace": sa.bindparam("in_namespace", type_=sa.Text),
        "attempts": sa.func.coalesce(row.attempts, 0),
        "arguments": sa.func.coalesce(row.arguments, "{}"),
    }
    current = sa.select(*values.values()).where(row.duration.is_not(None) | ~_has_later(row))
    return (
        history.delete().where(row.worker.is_not(None), earlier, history.c.duration.is_(None)),
        insert(history).from_select(list(values), current),
    )


def _write_on_postgresql() -> Any:
    """The entries travel as one JSON text, which costs Python far less than arrays do."""
    entries = sa.func.json_to_recordset(sa.cast(sa.bindparam("entries", type_=sa.Text), sa.JSON))
    columns = [sa.column(name, history.c[name].type) for name in _FIELDS]
    rows = sa.select(entries.table_valued(*columns).render_derived(with_types=True)).cte("entries")
    delete, insert = _writes(rows.c, postgresql.insert)
    return insert.add_cte(delete.cte("outdated"))


_ON_POSTGRESQL = _write_on_postgresql()
_ON_SQLITE = _writes(
    SimpleNamespace(**{name: sa.bindparam(f"each_{name}", type_=history.c[name].type) for name in _FIELDS}),
    sqlite.insert,
)
_IS_HELD = sa.exists().where(
    held.c.job_id == history.c.job_id,
    held.c.taker.is_(None),
    lines.c.id == held.c.line,
    lines.c.namespace == history.c.namespace,
    lines.c.queue == history.c.queue,
)
# Nobody writes when a delay ends, and the held jobs have their own table.
_STATE: Any = sa.case(
    (~_WAITING, history.c.state), (_IS_HELD, "held"), (history.c.due_at > NOW, "delayed"), else_="queued"
)


def write(database: Database, entries: Sequence[Entry]) -> None:
    """Writing an entry again changes nothing."""
    hashed, actors = _hasher(database), {name: stored_key(name) for name in {each.actor for each in entries}}
    for each in entries:
        each.job_id, each.actor = stored_key(each.job_id), actors[each.actor]
        each.id_hash = hashed(each.job_id)
    if passing := [each for each in entries if each.duration is None]:
        attempts = [each for each in entries if each.duration is not None]
        ended = {(each.id_hash, each.queue): each.at for each in attempts}
        entries = attempts + [each for each in passing if each.at > ended.get((each.id_hash, each.queue), -1)]
    if encryption.keys():
        entries = [*map(_encrypted, entries)]
    try:
        _write(database, entries, repeated=False)
    except sa.exc.IntegrityError:  # Looking out for repeats makes a write half as dear again.
        _write(database, entries, repeated=True)


def _write(database: Database, entries: Sequence[Entry], repeated: bool) -> None:
    shared = {"in_namespace": database.namespace}
    with database.transaction(by_index=True) as connection:
        given: Any
        if connection.dialect.name == "sqlite":
            given = [
                {f"each_{name}": value for name, value in asdict(each).items()} | shared for each in entries
            ]
            delete, insert = _ON_SQLITE
            connection.execute(delete, given)
        else:
            spelt = [replace(each, body=f"\\x{each.body.hex()}") if each.body else each for each in entries]
            insert, given = _ON_POSTGRESQL, {"entries": msgspec.json.encode(spelt).decode()} | shared
        connection.execute(insert.on_conflict_do_nothing() if repeated else insert, given)


def search(
    database: Database,
    equal: Mapping[str, str],
    state: str | None,
    arguments: Mapping[str, Any],
    span: tuple[float, float],
) -> Generator[Entry]:
    """Each job's latest entry, newest first. The caller checks the arguments, which are only sifted here."""
    query = _entries().where(history.c.namespace == database.namespace, history.c.at.between(*span))
    query = query.where(*(history.c[name] == stored_key(value) for name, value in equal.items()))
    if arguments:
        sifted = sa.and_(*(_may_have(name, value) for name, value in arguments.items()))
        query = query.where(history.c.arguments.like(f"{encryption.PREFIX}%") | sifted)
    if state is not None:
        query = query.where(state == _STATE, sa.true() if state == "done" else _NOT_DONE)
    query = query.where(~_has_later(history.c)).order_by(history.c.at.desc())
    try:
        with (
            database.transaction(write=False, by_index=True) as connection,
            connection.execute(query, execution_options={"yield_per": 101}) as rows,
        ):
            yield from (_decrypted(Entry(*row)) for row in rows)
    except DatabaseUnavailable as error:
        if getattr(getattr(error.__cause__, "orig", None), "sqlstate", "") == _QUERY_CANCELED:
            raise Error(f"The search took more than {TIMEOUT} s. Narrow it with since or until.") from None
        raise


def read(database: Database, job_ids: Sequence[str], *, bodies: bool = False) -> list[Entry]:
    """All entries of these jobs, oldest first."""
    hashes = list(map(_hasher(database), map(stored_key, job_ids)))
    query = _entries(bodies).where(history.c.id_hash.in_(hashes))
    with database.transaction(write=False, by_index=True) as connection:
        return sorted(
            (_decrypted(Entry(*row)) for row in connection.execute(query)), key=lambda each: each.at
        )


def is_empty(database: Database) -> bool:
    query = sa.select(history.c.at).where(history.c.namespace == database.namespace).limit(1)
    with database.transaction(write=False, by_index=True) as connection:
        return connection.scalar(query) is None


def set_body(database: Database, entry: Entry, body: bytes | None) -> bool:
    """Take an entry's body away, or put it back. False if another caller was first."""
    row = history.update().filter_by(id_hash=entry.id_hash, queue=entry.queue, at=entry.at)
    changes = history.c.body.is_(None) if body else history.c.body.is_not(None)
    with database.transaction(by_index=True) as connection:
        return connection.execute(row.where(changes).values(body=body)).rowcount > 0


def cancel(database: Database, job_id: str) -> None:
    """Note that a waiting job will not run. A worker hears of it only when the job's turn comes."""
    its = history.c.id_hash == _hasher(database)(stored_key(job_id))
    with database.transaction(by_index=True) as connection:
        _cancel(connection, its, "cancelled")


def purge(database: Database, queue: str) -> None:
    """Note that the jobs that were ready in a queue have been deleted."""
    ready = (history.c.namespace == database.namespace) & (history.c.queue == queue) & (_STATE == "queued")
    with database.transaction(write=False) as connection:
        ready &= _NOT_DONE & (history.c.at <= connection.scalar(sa.select(NOW)))
    newest = None
    while True:
        with database.transaction(by_index=True) as connection:
            left = ready if newest is None else ready & (history.c.at < newest)
            times = sa.select(history.c.at).where(left).order_by(history.c.at.desc())
            newest = connection.scalar(times.offset(STEP).limit(1))
            _cancel(connection, left & (history.c.at >= (newest or 0)), "purged")
        if newest is None:
            return


def prune(database: Database, seconds: float) -> bool:
    """Delete some entries older than this, a delay counting from its end. True if there may be more."""
    with database.transaction(by_index=True) as connection:
        cutoff = connection.execute(sa.select(NOW)).scalar_one() - seconds
        old = sa.select(*_KEY).where(history.c.namespace == database.namespace, history.c.at < cutoff)
        # A delay that a later entry has cut short goes first, or the job would seem to wait again.
        old = old.where((sa.func.coalesce(history.c.due_at, 0) < cutoff) | _has_later(history.c))
        old = old.order_by(history.c.at).limit(STEP).with_for_update(skip_locked=True).correlate(None)
        return connection.execute(history.delete().where(sa.tuple_(*_KEY).in_(old))).rowcount == STEP


def _hasher(database: Database) -> Callable[[str], int]:
    """A job's `id_hash` is the first 8 bytes of the BLAKE2s of its namespace, a colon and its stored id."""
    prefix, unpack = f"{database.namespace}:", struct.Struct(">q").unpack_from
    return lambda job_id: unpack(blake2s((prefix + job_id).encode()).digest())[0]


def _encrypted(entry: Entry) -> Entry:
    error = entry.error and encryption.encrypt(entry.error)
    return replace(entry, arguments=encryption.encrypt(entry.arguments), error=error)


def _decrypted(entry: Entry) -> Entry:
    """Without its key, a job is listed with no arguments."""
    entry.error = entry.error and encryption.readable(entry.error)
    try:
        entry.arguments = encryption.decrypt(entry.arguments)
    except InvalidJob as error:
        entry.arguments = pack_arguments({UNREADABLE: str(error)})
    return entry


def _entries(bodies: bool = False) -> Any:
    special = {"state": _STATE} | ({} if bodies else {"body": sa.null(), "retry_state": sa.null()})
    return sa.select(*(special.get(name, history.c[name]) for name in _FIELDS))


def _cancel(connection: sa.Connection, chosen: Any, reason: str) -> None:
    """Its entry comes just after the one that it ends, and so hides nothing that a worker has yet to write."""
    kept = ("id_hash", "queue", "namespace", "arguments", "job_id", "actor", "sent_at", "attempts")
    values: dict[str, Any] = {name: history.c[name] for name in kept}
    values |= {"at": history.c.at + 1e-5, "state": sa.literal("cancelled"), "reason": sa.literal(reason)}
    waiting = sa.select(*values.values()).where(chosen, _WAITING, ~_has_later(history.c))
    connection.execute(
        upsert(connection, history).from_select(list(values), waiting).on_conflict_do_nothing()
    )


def _may_have(path: str, value: Any) -> Any:
    """The first test is the one that most rows fail."""

    def has(text: str) -> Any:
        return history.c.arguments.contains(text, autoescape=True)

    name, text = msgspec.json.encode(path.rpartition(".")[2]).decode()[1:] + ":", as_text(value)
    if text.startswith(("{", "[")):
        return has(name)
    quoted = msgspec.json.encode(text).decode()
    bare = quoted[1:-1]
    return has(bare) & (has(name + quoted) | has(f"{name}{bare},") | has(f"{name}{bare}}}"))
