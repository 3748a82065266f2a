"""The relay's loop: forward batches, outlast outages, and rest when there is nothing to do."""

from __future__ import annotations

import logging
import math
import random
import time
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from jobs.core.background import Periodic
from jobs.core.errors import ConfigError, Error
from jobs.core.logs import OutageLog
from jobs.outbox import table
from jobs.outbox.database import Database
from jobs.outbox.forwarding import Forwarded, Forwarder
from jobs.outbox.wakeups import Wakeups

if TYPE_CHECKING:
    from jobs.app.broker import Broker

log = logging.getLogger("jobs.outbox")

_POLL_IF_NOTIFIED, _POLL = 1.0, 0.1
_PING_EVERY = 1.0
_PAUSE_IN_OUTAGE = 1.0
_COUNT_EVERY = 2.0
_KEEPS_TRYING = "%s The rows stay in the outbox, and the relay keeps trying."


class Relay:
    """If it is `watched`, it keeps `backlog` and `unready()` up to date."""

    def __init__(
        self, broker: Broker, database: Database, *, poll: float | None = None, watched: bool = False
    ) -> None:
        self.relayed = self.dropped = 0
        self.backlog: table.Backlog | None = None
        self._broker = broker
        self._database = database
        self._forwarder = Forwarder(broker, database)
        self._wakeups = Wakeups(database)
        self._poll = poll
        self._watched = watched
        self._ping_failure: str | None = None
        self._next_count = 0.0 if watched else math.inf
        self._expected_back = math.inf
        self._database_outage = OutageLog(log, _KEEPS_TRYING, "The database is back.")
        self._broker_outage = OutageLog(log, _KEEPS_TRYING, "The broker is back.")
        self._ready = self._stopping = False

    def run(self) -> None:
        """Relay until `stop()`."""
        with closing(self._wakeups), closing(self._database), ExitStack() as stack:
            if self._watched:
                stack.callback(Periodic("ping", self._ping, _PING_EVERY).start().stop)
            while not self._stopping:
                self._expected_back = time.monotonic() + self._forwarder.patience
                try:
                    seconds, for_rows = self._turn()
                except self._database.errors as error:
                    self._lost_database(error)
                    seconds, for_rows = _PAUSE_IN_OUTAGE, False
                self._expected_back = math.inf
                self._wakeups.wait(seconds, for_rows=for_rows)

    def run_once(self) -> table.Backlog:
        """Relay until no row can go now or at its turn, and say what is left."""
        with closing(self._wakeups), closing(self._database):
            try:
                self._check_table()
                while not self._stopping:
                    done = self._forward()
                    if done.outage is not None:
                        raise done.outage
                    if not (done.busy or done.contended or any(hold.paced for hold in done.holds)):
                        break
                    self._wakeups.wait(_pause(done), for_rows=False)
                return table.backlog(self._database)
            except self._database.errors as error:
                raise Error(_describe(error)) from error

    def stop(self) -> None:
        """Finish the batch in hand, and take no other. A signal handler may call it."""
        self._stopping = True
        self._wakeups.interrupt()

    def unhealthy(self) -> str | None:
        return "The relay is stuck." if time.monotonic() > self._expected_back else None

    def unready(self) -> str | None:
        """It asks no server, so that a probe is answered at once."""
        if self._database_outage.problem or not self._ready:
            return "The database is unavailable."
        backend = self._broker.backend
        return self._ping_failure or (None if backend.connected else f"{backend.name} is unavailable.")

    def _ping(self) -> None:
        try:
            self._broker.backend.ping()
            self._ping_failure = None
        except Error as error:
            self._ping_failure = str(error)

    def _turn(self) -> tuple[float, bool]:
        """How long to wait before the next turn, and whether a new row ends the wait."""
        self._wakeups.listen()
        if not self._ready:
            self._check_table()
            self._ready = True
            log.info("Relay ready")
        if time.monotonic() >= self._next_count:
            started = time.monotonic()
            self.backlog = table.backlog(self._database)
            # Counting reads the whole table, and must not slow the relaying of a large one.
            self._next_count = time.monotonic() + max(_COUNT_EVERY, 20 * (time.monotonic() - started))
        done = self._forward()
        self._database_outage.note(None)
        if done.outage is not None:
            self._broker_outage.note(done.outage)
            return (0 if done.sent else _PAUSE_IN_OUTAGE), False
        if done.sent:
            self._broker_outage.note(None)
        if done.busy or done.contended:
            return _pause(done), False
        poll = self._poll or (_POLL_IF_NOTIFIED if self._wakeups.notified else _POLL)
        due = min([self._next_count, *(hold.until for hold in done.holds)])
        return min(poll, max(due - time.monotonic(), 0)), True

    def _forward(self) -> Forwarded:
        done = self._forwarder.forward()
        self.relayed += len(done.sent)
        self.dropped += len(done.dropped)
        return done

    def _check_table(self) -> None:
        if not self._database.has_table(table.TABLE):
            raise ConfigError(
                f"The database has no table {table.TABLE}. With Django, run: python manage.py migrate. "
                "With SQLAlchemy, call jobs.contrib.sqlalchemy.add_tables(metadata) and create the tables."
            )

    def _lost_database(self, error: Exception) -> None:
        self.backlog = None
        self._database_outage.note(_describe(error))
        self._wakeups.disconnected()
        self._database.close()


def relay_here(broker: Broker, database: Database) -> bool:
    """Relay what can go now, on the caller's thread, as the test kit has no relay. False if a queue is full."""
    while (done := Forwarder(broker, database, rehearsal=True).forward()).sent or done.dropped:
        pass
    return not done.holds


def _pause(done: Forwarded) -> float:
    """Relays that are in each other's way step back for different times."""
    return 0 if done.busy else random.uniform(0.02, 0.1)


def _describe(error: Exception) -> str:
    # SQLAlchemy's own text goes on to quote the statement.
    return f"The database failed: {str(getattr(error, 'orig', error)).strip().partition(chr(10))[0]}."
