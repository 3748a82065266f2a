"""Finding the caller's transaction, of which a call to `.send()` says nothing.

SQLAlchemy's events tell which sessions and connections this thread or task has used. The last one that is
still in a transaction on the outbox's database is the caller's.
"""

from __future__ import annotations

import asyncio
import logging
import re
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Engine, event, inspect
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, SessionTransaction, SessionTransactionOrigin

log = logging.getLogger("jobs.outbox")
Owner = Session | Connection

_WRITES = re.compile(r"\b(INSERT|UPDATE|DELETE|MERGE|TRUNCATE|CREATE|ALTER|DROP|CALL|SAVEPOINT)\b", re.I)


@dataclass(eq=False)
class Transaction:
    """What is known of one transaction. It holds no strong reference to its owner."""

    implicit: bool  # SQLAlchemy began it by itself.
    wrote: bool = False  # To any table but the outbox.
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
            log.warning("A session ended with neither commit nor rollback, so these were not sent: %s", ids)


_transactions: weakref.WeakKeyDictionary[Owner, Transaction] = weakref.WeakKeyDictionary()
_about_to_autobegin: weakref.WeakSet[Connection] = weakref.WeakSet()
_used: ContextVar[tuple[weakref.ref[Owner], ...]] = ContextVar("jobs_transactions", default=())


def watch(engine: Engine) -> None:
    listeners: list[tuple[Any, str, Callable[..., None]]] = [
        (engine, "before_execute", _executing),
        (engine, "begin", _connection_began),
        (engine, "before_cursor_execute", _statement),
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


def current(engine: Engine) -> tuple[Owner, Transaction] | None:
    for reference in reversed(_used.get()):
        owner = reference()
        if owner is None or not _is_open(owner):
            continue
        transaction = _transactions[owner]
        if isinstance(owner, Session):
            if _bind_of(owner, engine) is not None:
                return owner, transaction
        # A bare connection does not tell close() from rollback(), so an incidental one could lose the job.
        elif owner.engine.pool is engine.pool and not transaction.incidental:
            return owner, transaction
    return None


def connection_of(owner: Owner, engine: Engine) -> Connection:
    if isinstance(owner, Connection):
        return owner
    if _transactions[owner].incidental and (owner.deleted or owner.dirty):
        _transactions[owner].wrote = True
    return owner.connection(bind_arguments={"bind": _bind_of(owner, engine)})


def _bind_of(session: Session, engine: Engine) -> Engine | Connection | None:
    binds = [*_transactions[session].binds, *session.binds.values()]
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
    _transactions[connection] = Transaction(implicit=connection in _about_to_autobegin)
    _about_to_autobegin.discard(connection)
    _touch(connection)


def _statement(connection: Connection, cursor: object, sql: str, *_: object) -> None:
    transaction = _transactions.get(connection)
    if transaction and not transaction.wrote and not sql.startswith("INSERT INTO jobs_outbox "):
        transaction.wrote = _WRITES.search(sql) is not None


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
