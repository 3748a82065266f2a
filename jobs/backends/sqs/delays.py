"""Delays that SQS cannot hold: those above 15 minutes, and all of events and ordered jobs.

They wait in one queue, which every worker polls. A message that is not due is hidden for up to 11 hours, and
is replaced by a fresh copy each day, so that it never reaches the end of SQS's retention.
"""

from __future__ import annotations

import logging
import time
from functools import partial

from jobs.backends.base import Backend
from jobs.backends.sqs.delivery import SqsDelivery
from jobs.backends.sqs.options import LONGEST_DELAY, LONGEST_HOLD
from jobs.core.errors import Error

log = logging.getLogger("jobs.sqs")

WINDOW = 100
_LONGEST_HIDING = LONGEST_HOLD - 3600
_COPY_AFTER = 86400
_MOST_HIDDEN = 100_000  # With 120,000, SQS gives out no more.
_SHARE = 50  # Of the room for hidden messages, a process uses one part in so many each minute.
_REST = 60


class Forwarder:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._room = 0

    def note_hidden(self, count: int) -> None:
        """Without room, a message goes round again as a copy, every 15 minutes."""
        self._room = (_MOST_HIDDEN - count) // _SHARE

    def receive(self, delivery: SqsDelivery) -> None:
        note, now = delivery.note, time.time()
        early = int(note.due - now) - LONGEST_DELAY
        if early > LONGEST_DELAY and now - delivery.sent < _COPY_AFTER and self._room > 0:
            self._room -= 1
            delivery.hide(min(early, _LONGEST_HIDING))
            return
        try:
            message = self._backend.load(note.to or {})
        except (KeyError, ValueError) as error:
            self._confirmed(delivery, Error(f"Its address cannot be read: {error!r}"))
            return
        message.body, message.headers, message.due = delivery.body, note.headers, note.due
        self._backend.send(message, partial(self._confirmed, delivery), None)

    def _confirmed(self, delivery: SqsDelivery, error: Error | None) -> None:
        if error is None:
            delivery.complete()
        else:
            log.warning("A delayed message cannot be passed on, and is tried again in a minute. %s", error)
            delivery.hide(_REST)
