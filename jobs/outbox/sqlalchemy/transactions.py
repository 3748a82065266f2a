"""Finding the caller's transaction, of which a call to `.send()` says nothing.

SQLAlchemy's events tell which sessions and connections this thread or task has used. The last one that is
still in a transaction on the outbox's database is the caller's.
"""

from __future__ import annotations

import asyncio
import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Engine, event, inspect
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, SessionTransaction, SessionTransactionOrigin

from jobs.outbox.sqlalchemy import writes
from jobs.outbox.sqlalchemy.database import OURS

log = logging.getLogger("jobs.outbox")
Owner = Session | Connection


@dataclass(eq=False)
class Transaction:
    """What is known of one transaction. It holds no strong reference to its owner."""

    implicit: bool  # SQLAlchemy began it by itself.
    wrote: bool = False  # To any table but the outbox. A savepoint or a failed statement counts too.
    rows_before: int = 0  # SQLite's count of changes, less those of the application in this transaction.
    ask_at_end: bool = False  # A session's sends depend on whether this connection has written.
    stored: bool = False
    binds: list[Engine] = field(default_factory=list)
    parts: list[Transaction] = field(default_factory=list)  # Those of a session's connections.
    sent: list[tuple[str, Callable[[], None]]] = field(default_factory=list)  # Ids, and how to store anew.
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def changed_something(self) -> bool:
        return self.wrote or any(part.wrote for part in self.parts)

    @property
    def incidental(self) -> bool:
        """Nobody asked for it, and it has only read. Its owner may have no thought of committing it."""
        return self.implicit and not self.changed_something

    def __del__(self) -> None:
        if self.sent:
            ids = ", ".join(id for id, _ in self.sent[:20])
            log.warning("A transaction ended without a commit, so these were not sent: %s", ids)


_transactions: weakref.WeakKeyDictionary[Owner, Transaction] = weakref.WeakKeyDictionary()
_about_to_autobegin: weakref.WeakSet[Connection] = weakref.WeakSet()
_used: ContextVar[tuple[weakref.ref[Owner], ...]] = ContextVar("jobs_transactions", default=())


def watch(engine: Engine) -> None:
    listeners: list[tuple[Any, str, Callable[..., None]]] = [
        (engine, "before_execute", _executing),
        (engine, "begin", _connection_began),
        (engine, "after_cursor_execute", _executed),
        (engine, "handle_error", _failed),
        (engine, "savepoint", _count_as_written),
        (engine, "commit", _committing),
        (engine, "rollback", _rolling_back),
        (Session, "after_transaction_create", _session_began),
        (Session, "after_begin", _session_connected),
        (Session, "after_attach", _attached),
        (Session, "persistent_to_detached", _detached),
        (Session, "do_orm_execute", _queried),
        (Session, "after_commit", _decided),
        (Session, "after_rollback", _decided),
        (Session, "after_transaction_end", _session_ended),
    ]
    for target, name, listener in listeners:
        if not event.contains(target, name, listener):
            event.listen(target, name, listener)


def open_on(engine: Engine) -> Iterator[tuple[Owner, Transaction]]:
    """This thread's or task's transactions on that database, the last used first."""
    for reference in reversed(_used.get()):
        owner = reference()
        if owner is not None and _is_open(owner):
            bind = _bind_of(owner, engine) if isinstance(owner, Session) else owner
            if bind is not None and bind.engine.pool is engine.pool:
                yield owner, _transactions[owner]


def current(engine: Engine) -> tuple[Owner, Transaction] | None:
    """The one that a send joins. Finding it may take a query."""
    for owner, transaction in open_on(engine):
        if isinstance(owner, Connection) and transaction.incidental:
            transaction.wrote = writes.has_written(owner, transaction.rows_before)
        # A bare connection does not tell close() from rollback(), so an incidental one could lose the job.
        if isinstance(owner, Session) or not transaction.incidental:
            return owner, transaction
    return None


def note_send(owner: Owner, connection: Connection, id: str, store_anew: Callable[[], None]) -> None:
    """Follow a row that has just been written, so that it is never dropped unasked and unseen."""
    transaction = _transactions[owner]
    transaction.stored = True
    if (isinstance(owner, Session) or transaction.implicit) and not writes.committed_by_itself(connection):
        transaction.sent.append((id, store_anew))
        if transaction.incidental and connection in _transactions:
            _transactions[connection].ask_at_end = True


def connection_of(owner: Owner, engine: Engine) -> Connection:
    if isinstance(owner, Connection):
        return owner
    if _transactions[owner].incidental and (owner.deleted or owner.dirty):
        _transactions[owner].wrote = True
    return owner.connection(bind_arguments={"bind": _bind_of(owner, engine)})


def _bind_of(session: Session, engine: Engine) -> Engine | Connection | None:
    configured = getattr(session, "binds", None) or getattr(session, "_Session__binds", {})  # 2.0 hides them.
    binds = [*_transactions[session].binds, *configured.values()]
    with suppress(UnboundExecutionError):
        binds.insert(0, session.get_bind())
    return next((bind for bind in binds if bind.engine.pool is engine.pool), None)


def _is_open(owner: Owner | None) -> bool:
    if owner is None or owner not in _transactions or not owner.in_transaction():
        return False
    return isinstance(owner, Connection) or owner.is_active


def _touch(owner: Owner) -> None:
    used = _used.get()
    if not used or used[-1]() is not owner:
        others = [
            each for each in used if (other := each()) and other is not owner and other.in_transaction()
        ]
        _used.set((*others, weakref.ref(owner)))


def _executing(connection: Connection, *_: object) -> None:
    if not connection.in_transaction():
        _about_to_autobegin.add(connection)


def _connection_began(connection: Connection) -> None:
    implicit = connection in _about_to_autobegin
    _transactions[connection] = Transaction(implicit, rows_before=writes.rows_changed(connection))
    _about_to_autobegin.discard(connection)
    _touch(connection)


def _executed(connection: Connection, cursor: Any, sql: str, values: object, context: Any, _: bool) -> None:
    transaction = _transactions.get(connection)
    if transaction is None or transaction.wrote or context is None:
        return
    if OURS in context.execution_options:
        transaction.rows_before += 1
    else:
        transaction.wrote = writes.plainly_wrote(cursor, context)


def _failed(context: Any) -> None:
    if context.connection is not None:
        _count_as_written(context.connection)


def _count_as_written(connection: Connection, *_: object) -> None:
    if connection in _transactions:
        _transactions[connection].wrote = True


def _committing(connection: Connection) -> None:
    if connection in _transactions:
        _transactions[connection].sent.clear()


def _rolling_back(connection: Connection) -> None:
    transaction = _transactions.pop(connection, None)
    if transaction and transaction.ask_at_end and not transaction.wrote:
        transaction.wrote = connection.invalidated or writes.has_written(connection, transaction.rows_before)


def _session_began(session: Session, begun: SessionTransaction) -> None:
    if begun.parent is None:
        _transactions[session] = Transaction(implicit=begun.origin is SessionTransactionOrigin.AUTOBEGIN)
    _touch(session)


def _session_connected(session: Session, begun: SessionTransaction, connection: Connection) -> None:
    if session in _transactions and connection in _transactions:
        _transactions[session].binds.append(connection.engine)
        _transactions[session].parts.append(_transactions[connection])
    _touch(session)


def _attached(session: Session, instance: Any) -> None:
    if session in _transactions and inspect(instance, raiseerr=True).pending:
        _transactions[session].wrote = True
    _touch(session)


def _detached(session: Session, instance: Any) -> None:
    """A session that closes lets go of its objects first, with the changes that it never flushed."""
    if instance is not None and session in _transactions and inspect(instance, raiseerr=True).modified:
        _transactions[session].wrote = True


def _queried(state: Any) -> None:
    _touch(state.session)


def _decided(session: Session) -> None:
    if session in _transactions and not session.in_nested_transaction():
        _transactions[session].sent.clear()


def _session_ended(session: Session, ended: SessionTransaction) -> None:
    """Keep the sends of a session that only read and was then closed.

    Even `session.commit(); job.send(order.id)` begins such a transaction, to reload the order.
    """
    transaction = _transactions.pop(session, None) if ended.parent is None else None
    while transaction and transaction.incidental and transaction.sent:
        transaction.sent[0][1]()
        del transaction.sent[0]
