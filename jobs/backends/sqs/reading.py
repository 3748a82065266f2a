"""Reading a queue on the caller's thread. What has been read stays hidden until the reading ends."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from queue import SimpleQueue
from typing import NamedTuple

from jobs.backends.base import mailbox
from jobs.backends.sqs.client import Client
from jobs.backends.sqs.delivery import Origin, SqsDelivery
from jobs.backends.sqs.options import BATCH, COUNT_LAG
from jobs.backends.sqs.receipts import Receipt
from jobs.core.errors import BrokerUnavailable, Error


class Counts(NamedTuple):
    """AWS's figures, which may lag by a minute."""

    ready: int
    hidden: int
    delayed: int


def counts_of(client: Client, name: str) -> Counts | None:
    found = client.attributes(name)
    kinds = ("", "NotVisible", "Delayed")
    return Counts(*(int(found[f"ApproximateNumberOfMessages{kind}"]) for kind in kinds)) if found else None


class QueueReading:
    """Up to `most` of the ready messages. With no `most` it reads all, and waits for those that others hold."""

    def __init__(self, client: Client, origin: Origin, most: float | None = None) -> None:
        self._client, self._origin, self._most = client, origin, most
        self._began = time.time()
        self._counts = counts_of(client, origin.name)
        ready, hidden, _ = self._counts or (0, 0, 0)
        self.total = ready + hidden if most is None else int(min(ready, most))
        self._receipts: list[Receipt] = []
        self._first: dict[str, Receipt] = {}  # By message, since SQS may give one out twice.
        self._deleted: SimpleQueue[Error | None] = mailbox()

    def __iter__(self) -> Iterator[SqsDelivery]:
        """What arrives meanwhile is read only up to the total, or a replay that dies again would never end."""
        seen, fresh, progressed = 0, True, time.monotonic()
        while self._counts and seen < (math.inf if self._most is None else self._most):
            expecting = seen < self.total
            count = int(min(BATCH, (self._most or math.inf) - seen))
            if not (expecting or fresh):
                return
            found = self._origin.receipts.receive(self._origin.name, count, int(expecting), insist=True)
            self._receipts += [receipt for _, receipt in found]
            if not found and not (expecting and self._most is None and self._awaits_others(progressed)):
                return
            fresh, progressed = False, time.monotonic() if found else progressed
            for raw, receipt in found:
                if not ((first := self._first.setdefault(raw["MessageId"], receipt)).live or first.deleted):
                    raise BrokerUnavailable(f"Reading {self._origin.name} was cut short. Nothing is lost.")
                if first is not receipt:
                    continue
                delivery = SqsDelivery(self._origin, raw, receipt)
                delivery.on_delete = self._deleted.put
                if 0 < delivery.note.expires <= self._began:
                    self.total, fresh = max(self.total - 1, seen), True
                    delivery.complete()
                elif seen < self.total or delivery.sent < self._began:
                    seen, fresh = seen + 1, True
                    yield delivery

    def close(self) -> None:
        """Returns when AWS has confirmed the deletes. Raises if some were lost."""
        answers: SimpleQueue[Error | None] = mailbox()
        for receipt in self._receipts:
            self._origin.receipts.hide(receipt, 0, answers.put)
        for _ in self._receipts:
            answers.get()
        for error in filter(None, [self._deleted.get() for receipt in self._receipts if receipt.deleted]):
            raise BrokerUnavailable(
                f"Some of what was removed from {self._origin.name} is still there. {error}"
            )

    def _awaits_others(self, since: float) -> bool:
        """Whether a reader that was killed, or one that is still at work, has some of the messages."""
        counts = counts_of(self._client, self._origin.name)
        if counts is None or counts.ready + counts.hidden <= sum(not each.ended for each in self._receipts):
            return False
        if time.monotonic() - since > max(self._client.options.visibility_timeout + 5, COUNT_LAG):
            raise BrokerUnavailable(f"Another reader holds part of {self._origin.name}. Try again later.")
        return True
