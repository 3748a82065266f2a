"""How an idle relay waits: for a notification from PostgreSQL, for a signal, or for its next poll."""

from __future__ import annotations

import logging
import select
import socket
from contextlib import suppress
from typing import Any

from jobs.outbox.database import Database
from jobs.outbox.table import TABLE

log = logging.getLogger("jobs.outbox")


class Wakeups:
    def __init__(self, database: Database) -> None:
        self.notified = database.vendor == "postgresql"
        self._database = database
        self._listener: Any = None
        self._bell, self._rope = socket.socketpair()
        self._rope.setblocking(False)

    def listen(self) -> None:
        """Forget earlier notifications. Call it before reading the table, so that none falls in between."""
        if not self.notified:
            return
        if self._listener is None:
            listener = self._database.listening_connection()
            with listener.cursor() as cursor:
                # A pooler makes up the process id that it gives at the login. It would leave our LISTEN on
                # a connection that it lends to others.
                cursor.execute("SELECT pg_backend_pid()")
                self.notified = cursor.fetchone()[0] == listener.info.backend_pid
                if self.notified:
                    cursor.execute(f"LISTEN {TABLE}")
                    self._listener = listener
                    return
            self._database.close()
            log.info("The database is behind a pooler, so the relay polls instead of listening.")
        elif hasattr(self._listener, "pgconn"):  # psycopg 3
            self._listener.pgconn.consume_input()
            while self._listener.pgconn.notifies():
                pass
        else:
            self._listener.poll()
            self._listener.notifies.clear()

    def wait(self, seconds: float, *, for_rows: bool) -> None:
        listeners = [self._listener] if for_rows and self._listener is not None else []
        select.select([self._bell, *listeners], [], [], seconds)

    def interrupt(self) -> None:
        """End this wait and every later one. A signal handler may call it."""
        with suppress(OSError):
            self._rope.send(b"!")

    def disconnected(self) -> None:
        self._listener = None

    def close(self) -> None:
        self._bell.close()
        self._rope.close()
