"""A received message, as the seam knows it."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import msgspec

from jobs.backends.base import Confirmed
from jobs.backends.sqs import wire
from jobs.backends.sqs.batches import SEND, Batcher, Entry
from jobs.backends.sqs.options import MOST_RECEIVES
from jobs.backends.sqs.receipts import Receipt, Receipts
from jobs.core.errors import Error

log = logging.getLogger("jobs.sqs")

_COPY_AFTER = MOST_RECEIVES // 10


@dataclass(frozen=True)
class Origin:
    """The queue that messages come from."""

    receipts: Receipts
    batcher: Batcher
    name: str
    dead: str = ""  # Its dead-letter queue.
    events: bool = False
    redriven: bool = False  # Whether SQS moves a message away once it has been received too often.


class SqsDelivery:
    on_delete: Confirmed | None = None

    def __init__(self, origin: Origin, raw: wire.Raw, receipt: Receipt) -> None:
        self.body, self.note, self.topic = wire.unpack(raw, origin.events)
        self.headers, self.receipt, facts = self.note.headers, receipt, raw["Attributes"]
        self.key = "" if receipt.group is None else facts["MessageGroupId"]
        self.sent = int(facts["SentTimestamp"]) / 1000
        self._origin, self._receives = origin, int(facts["ApproximateReceiveCount"])
        self.redelivered = self._receives > 1 or self.note.redelivered
        self._ended = False

    @property
    def live(self) -> bool:
        return self.receipt.live

    @property
    def delayed(self) -> bool:
        return bool(self.note.due)

    def complete(self) -> None:
        if self._first_end():
            self._delete()

    def release(self) -> None:
        """Being handed back is no failure, so a fresh copy takes its place long before the redrive would."""
        if self._origin.redriven and self._receives >= _COPY_AFTER and self.live:
            self._move(self._origin.name)
        else:
            self.hide(0)

    def dead_letter(self) -> None:
        self._move(self._origin.dead)

    def hide(self, seconds: int) -> None:
        if self._first_end():
            self._origin.receipts.hide(self.receipt, seconds)

    def why_moved(self) -> str:
        return (
            f"SQS's redrive moved this message here after {MOST_RECEIVES:,} deliveries, or a worker did, as it "
            "could not store its letter. It is unchanged."
        )

    def _first_end(self) -> bool:
        first, self._ended = not self._ended, True
        return first

    def _delete(self) -> None:
        """A suspect must be gone before the next one may crash the process."""
        self._origin.receipts.delete(self.receipt, hurry=self.redelivered, done=self.on_delete)

    def _move(self, name: str) -> None:
        def confirmed(error: Error | None) -> None:
            if error is None:
                self._delete()
            else:
                log.warning(
                    "A message stays in %s, as it cannot go to %s. %s", self._origin.name, name, error
                )
                self._origin.receipts.hide(self.receipt, 10)

        if self._first_end():
            note = msgspec.structs.replace(self.note, base64=False, redelivered=True)
            text, attributes, size = wire.pack(self.body, note)
            fields = {"MessageBody": text, "MessageAttributes": attributes}.copy
            self._origin.batcher.add(Entry(SEND, name, fields, confirmed, None, size))
