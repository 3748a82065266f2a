"""One batch on its way from the table to the broker."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from jobs.backends.outgoing import Outgoing
from jobs.core.errors import BrokerUnavailable, Error, SendTimeout
from jobs.outbox import table
from jobs.outbox.database import Database
from jobs.outbox.entries import message_of
from jobs.outbox.table import Row

if TYPE_CHECKING:
    from jobs.app.broker import Broker

log = logging.getLogger("jobs.outbox")

_SURELY_SMALL = 64 * 1024  # No broker is set to refuse this for its size.
_REST_IN_OUTAGE = 2.0
_LONGEST_REST = 60.0
_DATABASE_TIME = 20.0


@dataclass
class Forwarded:
    sent: list[Row] = field(default_factory=list)
    failed: list[tuple[Row, Error]] = field(default_factory=list)
    contended: bool = False

    @property
    def outage(self) -> Error | None:
        return next((error for _, error in self.failed if _passing(error)), None)


def waves(rows: Sequence[Row]) -> list[list[Row]]:
    """Split rows into lists, each of which can be published without waiting for a confirm.

    A row must not overtake one of its key that is refused. So it shares a wave with the row before only if
    whatever refuses that one would refuse it too.
    """
    made: list[list[Row]] = []
    last: dict[int, tuple[Row, int]] = {}
    for row in rows:
        key, index = row.entry.order_hash, 0
        if key is not None:
            if key in last:
                before, index = last[key]
                alike = before.entry.route == row.entry.route and len(before.entry.body) <= _SURELY_SMALL
                index += not alike or before.refusals > 0
            last[key] = row, index
        if index == len(made):
            made.append([])
        made[index].append(row)
    return made


class Forwarder:
    def __init__(self, broker: Broker, database: Database) -> None:
        self._broker = broker
        self._database = database

    @property
    def patience(self) -> float:
        """The longest that a batch can take, in seconds."""
        return 2 * self._broker.settings.send_timeout + _DATABASE_TIME

    def forward(self, *, may_expire: bool = True) -> Forwarded:
        with table.claim(self._database, self.patience if may_expire else None) as batch:
            done = Forwarded(contended=batch.contended)
            last_start = time.monotonic() + self._broker.settings.send_timeout
            for wave in waves(batch.rows):
                if done.outage is None and time.monotonic() < last_start:
                    self._publish(wave, done)
            # Confirm first: a crash before the commit repeats these rows instead of losing them.
            table.remove(self._database, [row.id for row in done.sent])
            self._rest(done.failed)
        return done

    def _publish(self, wave: list[Row], done: Forwarded) -> None:
        stopped = {row.entry.order_hash for row, _ in done.failed}
        messages: list[tuple[Row, Outgoing]] = []
        for row in wave:
            if row.entry.order_hash is None or row.entry.order_hash not in stopped:
                try:
                    messages.append((row, message_of(row.entry, self._broker)))
                except Error as error:
                    done.failed.append((row, error))
                    stopped.add(row.entry.order_hash)
        # They share one deadline, so no row outlives the one before it.
        errors = self._broker.backend.store(
            [each for _, each in messages], self._broker.settings.send_timeout
        )
        for (row, _), refusal in zip(messages, errors, strict=True):
            if refusal is None:
                done.sent.append(row)
            else:
                done.failed.append((row, refusal))

    def _rest(self, failed: list[tuple[Row, Error]]) -> None:
        alike: defaultdict[tuple[float, int, str], list[Row]] = defaultdict(list)
        for row, error in failed:
            refusals = row.refusals + (not _passing(error))
            seconds = _REST_IN_OUTAGE if _passing(error) else min(2.0 ** min(row.refusals, 10), _LONGEST_REST)
            alike[seconds, refusals, str(error).replace("\0", "")].append(row)
            if refusals == 1 and not row.refusals:
                log.error(
                    "Outbox row %d (message %s) cannot be sent: %s", row.id, row.entry.message_id, error
                )
        for (seconds, refusals, text), rows in alike.items():
            table.rest(self._database, [row.id for row in rows], seconds, refusals, text)


def _passing(error: Error) -> bool:
    """The broker's trouble, and no fault of the row."""
    return isinstance(error, BrokerUnavailable | SendTimeout)
