"""Consuming one queue on a channel of its own. It lives on the I/O thread.

A channel that holds deliveries always has a consumer. RabbitMQ before 4.3 stops watching one that has none,
so if its node crashed, the deliveries would stay out until the queue's next election. A new consumer therefore
starts before the old one is cancelled, and to stop we leave an anchor: a consumer that comes last in line,
and takes one message. That goes back once a new anchor has replaced the old, which would only take it again.
"""

from __future__ import annotations

import logging
import time
from concurrent.futures import Future
from functools import partial
from typing import Any

from pika.exceptions import ChannelClosedByBroker

from jobs.backends.base import Receive
from jobs.backends.rabbitmq import scripts
from jobs.backends.rabbitmq.acks import RabbitDelivery, Unacked
from jobs.backends.rabbitmq.amqp import Topology
from jobs.backends.rabbitmq.connection import Connection
from jobs.backends.rabbitmq.link import Link
from jobs.core.errors import ConfigError

log = logging.getLogger("jobs.rabbitmq")
_PAUSE = 0.25
_ANCHOR_HOLD = 0.5
_LAST_IN_LINE = {"x-priority": -1}


class Consumer:
    """Keeps consuming with the window last asked for, through lost channels, connections and queues."""

    def __init__(self, link: Link, queue: str, needs: Topology, receive: Receive) -> None:
        self.window, self.revoked = 0, False
        self._link = link
        self._queue = queue
        self._needs = needs
        self._receive = receive
        self._unacked: Unacked | None = None
        self._tag: str | None = None
        self._anchored = False  # Whether `_tag` is the anchor's.
        self._caught: RabbitDelivery | None = None  # What the anchor holds.
        self._caught_at = 0.0
        self._spare = False  # Open an idle channel, to resume as quickly as the other queues.
        self._first = 0  # Deliveries after this tag count against the present window.
        self._busy = False  # A step is under way, and `_step` is called again when it ends.
        self._stale = False
        self._complaint = ""

    @property
    def consuming(self) -> bool:
        return self._tag is not None and not self._anchored

    @property
    def settled(self) -> bool:
        """Whether the broker has caught up with the window last asked for."""
        return not self._busy and not self._stale and self.consuming == bool(self.window)

    @property
    def held(self) -> int:
        return len(self._unacked.open) if self._unacked else 0

    @property
    def full(self) -> bool:
        """Whether the broker will send nothing more until something is settled."""
        unacked = self._unacked
        if unacked is None or not self.settled or len(unacked.open) - len(unacked.acks) < self.window:
            return False
        return sum(tag > self._first for tag in unacked.open) >= self.window

    def take(self, window: int) -> None:
        """Start afresh with room for `window` more deliveries, or stop taking any with zero.

        Go on calling it with zero, which renews the anchor, and ends it once everything is settled.
        """
        self.window, self._stale = window, bool(window)
        self._step()

    def leave(self) -> None:
        """Stop, and give back everything unsettled, ahead of whatever the next consumer gets."""
        self.window, self._stale = 0, False
        if self._unacked is not None:
            self._busy = True
            self._unacked.leave()

    def _step(self) -> None:
        if self._busy:
            return
        if (unacked := self._unacked) is None:
            if self.window or self._spare:
                self._busy, self._spare = True, False
                self._link.when_open(self._declare)
        elif not unacked.channel.staying:
            return
        elif self.window:
            if self._stale or not self.consuming:
                self._replace(unacked, self.window)
        elif self._tag is not None and self.held == (self._caught is not None):
            self._spare = True
            self.leave()
        elif self.consuming or (self._caught and time.monotonic() - self._caught_at > _ANCHOR_HOLD):
            self._replace(unacked, 0)

    def _stepped(self) -> None:
        if self._unacked is not None and self._unacked.live:
            self._busy = False
            self._step()

    def _replace(self, unacked: Unacked, window: int) -> None:
        """Start a consumer, or the anchor for a window of zero, and then cancel the one before it."""

        def deliver(channel: object, method: Any, properties: Any, body: bytes) -> None:
            self._receive(unacked.receive(method, properties, body))

        def catch(channel: object, method: Any, properties: Any, body: bytes) -> None:
            delivery = unacked.receive(method, properties, body)
            if self.window and self.consuming:
                self._receive(delivery)
            else:
                self._caught, self._caught_at = delivery, time.monotonic()

        def started(frame: Any) -> None:
            if not unacked.channel.staying:
                return
            before, self._tag, self._first = self._tag, frame.method.consumer_tag, unacked.last
            if window:
                self._anchored = False
                if (
                    delivery := self._caught
                ) is not None:  # It is the queue's oldest, and must not be overtaken.
                    self._caught = None
                    self._receive(delivery)
            if before is None:
                ended()
            else:
                unacked.channel.basic_cancel(before, ended)

        def ended(frame: object = None) -> None:
            if released is not None:
                released.release()
            self._anchored = not window
            self._stepped()

        released = None
        if not window:
            released, self._caught = self._caught, None
        self._busy, self._stale = True, False
        unacked.channel.basic_qos(prefetch_count=window or 1)  # It applies to new consumers only.
        receiver, arguments = (deliver, None) if window else (catch, _LAST_IN_LINE)
        unacked.channel.basic_consume(self._queue, receiver, arguments=arguments, callback=started)

    def _declare(self, connection: Connection) -> None:
        def declared(request: Future[None]) -> None:
            error = request.exception()
            if error is None:
                self._link.declared.add(self._needs)
                self._link.when_open(self._open)
            else:
                self._rest(str(error) if isinstance(error, ConfigError) else "")

        if self._needs in self._link.declared:
            self._open(connection)
        else:
            self._link.request(partial(scripts.declare, self._needs), None).add_done_callback(declared)

    def _open(self, connection: Connection) -> None:
        def opened(channel: Any) -> None:
            fleeting = any(part.name == self._queue for part in self._needs.exclusive_queues)
            self._unacked = Unacked(self._link.batcher, channel, None if fleeting else self._queue)
            channel.add_on_cancel_callback(self._cancelled)
            self._stepped()

        connection.channel(on_open_callback=opened).add_on_close_callback(self._closed)

    def _cancelled(self, frame: object) -> None:
        log.warning("RabbitMQ stopped our consumer of %s. Declaring the queue again.", self._queue)
        self._link.declared.discard(self._needs)
        if self._unacked is not None:
            self._busy = True
            self._unacked.leave()

    def _closed(self, channel: object, error: Exception) -> None:
        if self._unacked is not None:
            self._unacked.live = False
        self._unacked = self._tag = self._caught = None
        self._anchored = False
        if isinstance(error, ChannelClosedByBroker):
            self._link.declared.discard(self._needs)
            self._rest(f"RabbitMQ closed the channel: {error.reply_text}")
        else:
            self._rest("")

    def _rest(self, complaint: str) -> None:
        def resume() -> None:
            self._busy = False
            self._step()

        if complaint and complaint != self._complaint:
            log.warning("Cannot consume %s for now. %s", self._queue, complaint)
        self._complaint, self._busy = complaint, True
        pause = _PAUSE if self.window and not self._spare else 0
        self._link.loop.later(_PAUSE * 4 if complaint else pause, resume)
