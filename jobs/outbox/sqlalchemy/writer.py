"""Writing sends to the outbox, in the caller's transaction."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import TYPE_CHECKING, Any

from sqlalchemy import Engine
from sqlalchemy.exc import MissingGreenlet
from sqlalchemy.orm import scoped_session, sessionmaker
from sqlalchemy.util import greenlet_spawn

from jobs.client.sender import Send
from jobs.core.errors import ConfigError
from jobs.outbox import table
from jobs.outbox.database import OutboxWriter, check_vendor
from jobs.outbox.entries import entry_of
from jobs.outbox.relay import relay_here
from jobs.outbox.sqlalchemy import transactions
from jobs.outbox.sqlalchemy.database import Borrowed, EngineDatabase

if TYPE_CHECKING:
    from jobs.app.broker import Broker


def use_outbox(broker: Broker, database: object) -> None:
    """Act on `jobs.configure(outbox=...)`. False turns the outbox off."""
    new = None if database is False else Outbox(database)
    if (earlier := broker.find(Outbox)) is not None:
        broker.remove_middleware(earlier)
    if new is not None:
        broker.add_middleware(new)


class Outbox(OutboxWriter):
    """`database` is an engine, sync or async, or a session factory that is bound to one."""

    def __init__(self, database: object) -> None:
        self._engine = engine_of(database, "outbox")
        self._unreleased = False
        check_vendor(self._engine.dialect.name)
        transactions.watch(self._engine)

    def wants_send(self, send: Send) -> bool:
        return True

    def divert(self, send: Send) -> bool:
        try:
            self._store(send)
        except MissingGreenlet:
            raise ConfigError("The outbox has an async engine, so use `await actor.asend(...)`.") from None
        return True

    async def adivert(self, send: Send) -> bool:
        found = next(transactions.open_on(self._engine), None)
        run = greenlet_spawn if self._engine.dialect.is_async else asyncio.to_thread
        async with found[1].turn if found else asyncio.Lock():  # Tasks may share one transaction.
            await run(self._store, send)
        return True

    def outbox(self) -> EngineDatabase:
        return EngineDatabase(self._engine)

    def release_held(self) -> None:
        busy = any(each.stored or each.changed_something for _, each in transactions.open_on(self._engine))
        if self._unreleased and not busy:
            self._unreleased = False
            self._unreleased |= not relay_here(self.broker, self.outbox())

    def _store(self, send: Send) -> None:
        entry = entry_of(send, self.broker)
        self._unreleased = True
        if (found := transactions.current(self._engine)) is None:
            self._store_alone(entry)
            return
        connection = transactions.connection_of(found[0], self._engine)
        table.insert(Borrowed(connection), entry)
        transactions.note_send(found[0], connection, entry.message_id, partial(self._store_alone, entry))

    def _store_alone(self, entry: table.Entry) -> None:
        with self._engine.begin() as connection:
            table.insert(Borrowed(connection), entry)


def engine_of(given: Any, taker: str) -> Engine:
    found = given.session_factory if isinstance(given, scoped_session) else given
    if isinstance(found, sessionmaker) or type(found).__name__ == "async_sessionmaker":
        found = found.kw.get("bind")
    found = getattr(found, "sync_engine", found)
    if not isinstance(found, Engine):
        raise ConfigError(
            f"{taker} takes a SQLAlchemy engine, or a sessionmaker bound to one, and got a "
            f'{type(given).__name__}. With Django, set JOBS = {{"outbox": True}} instead.'
        )
    return found
