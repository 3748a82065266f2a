"""What becomes of a send under Django: it goes now, waits for the commit, or is written to the outbox."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from asgiref.sync import sync_to_async
from django.db import connections

from jobs.client.bulk import bulk
from jobs.client.sender import Send
from jobs.contrib.django import internals
from jobs.contrib.django.connections import under_test_kit
from jobs.contrib.django.database import DjangoDatabase
from jobs.contrib.django.event_loops import on_event_loop, without_foreign_loop
from jobs.core import sensitive
from jobs.core.errors import ConfigError, Error
from jobs.outbox import table
from jobs.outbox.database import OutboxWriter
from jobs.outbox.entries import entry_of
from jobs.outbox.relay import relay_here

log = logging.getLogger("jobs.django")


class Transactions(OutboxWriter):
    outbox_alias: str | None = None
    bad_settings: ConfigError | None = None
    _unreleased: str | None = None  # The database of rows that the test kit has yet to see.

    def wants_send(self, send: Send) -> bool:
        if self.bad_settings is not None:
            raise ConfigError(f"settings.JOBS cannot be used. {self.bad_settings}")
        return True

    @without_foreign_loop()
    def divert(self, send: Send) -> bool:
        waiting_for = self._open_connections()
        if waiting_for and all(each.alias != self.outbox_alias for each in waiting_for):
            send.state["held"] = True
            internals.hold(send, waiting_for, self._deliver)
            return True
        if self.outbox_alias is not None:
            self._store(send, self.outbox_alias)
        return self.outbox_alias is not None

    async def adivert(self, send: Send) -> bool:
        """If sync code called this async code, its transaction is on the thread of `sync_to_async`."""
        return await sync_to_async(self.divert)(send)

    def after_send(self, send: Send, error: Error | None) -> None:
        if error is not None and "held" in send.state:
            _log_lost(send, error)

    def outbox(self) -> DjangoDatabase | None:
        return None if self.outbox_alias is None else DjangoDatabase(self.outbox_alias)

    def release_held(self) -> None:
        used = connections.all(initialized_only=True)
        if any(map(internals.in_own_transaction, used)):
            return
        for connection in used:
            internals.rehearse_commit(connection)
        if (alias := self._unreleased) is not None and not on_event_loop():
            self._unreleased = None
            if not relay_here(self.broker, DjangoDatabase(alias)):
                self._unreleased = alias

    def _open_connections(self) -> list[Any]:
        found = [each for each in connections.all(initialized_only=True) if each.in_atomic_block]
        if all(map(internals.in_own_transaction, found)) or not under_test_kit(self.broker):
            return found
        # Under the test kit, TestCase's own transaction counts for nothing. What it holds goes first.
        if self.outbox_alias is None:
            self.release_held()
        return [each for each in found if internals.in_own_transaction(each)]

    def _store(self, send: Send, alias: str) -> None:
        entry = entry_of(send, self.broker)

        @without_foreign_loop()
        def insert_and_close() -> None:
            try:
                table.insert(DjangoDatabase(alias), entry)
            finally:
                connections[alias].close()

        if on_event_loop():  # A plain `send` in an async view, where Django refuses queries.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(insert_and_close).result()
        else:
            table.insert(DjangoDatabase(alias), entry)
        self._unreleased = alias

    def _deliver(self, sends: Sequence[Send]) -> Exception | None:
        """Try every send, and give the error to raise."""
        errors: list[Exception] = []
        try:
            with bulk():
                errors += filter(None, map(self._try, sends))
        except Error as error:
            errors.append(error)
        if not errors:
            return None
        errors[0].add_note("The transaction has committed. The log has each message that was not sent.")
        return errors[0]

    def _try(self, send: Send) -> Exception | None:
        try:
            if self.outbox_alias is None:
                self.broker.sender.dispatch(send)
            else:
                self._store(send, self.outbox_alias)
        except Exception as error:
            if not isinstance(error, Error):  # Ours have passed through `after_send`.
                _log_lost(send, error)
            return error
        return None


def _log_lost(send: Send, error: Exception) -> None:
    log.error(
        "The transaction committed, but sending %s failed: %s The message was: %s",
        send.message.message_id,
        error,
        sensitive.hide_in_body(send.outgoing.body, sensitive.places_in(send.message.options)).decode(
            errors="replace"
        ),
    )
