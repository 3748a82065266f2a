"""Reading a whole queue without consuming it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from pika.exceptions import ChannelClosedByClient

from jobs.backends.base import mailbox
from jobs.backends.rabbitmq.acks import RabbitDelivery, Unacked
from jobs.backends.rabbitmq.connection import Connection
from jobs.backends.rabbitmq.link import Link
from jobs.core.errors import BrokerUnavailable

_WINDOW = 5_000
_WIDEST = 65_535
_POLL = 0.25
_QUIET_POLLS = 8


class QueueReading:
    """Holds what it reads unacked. Each further window is one more consumer, added when it is needed."""

    def __init__(self, link: Link, queue: str, total: int, timeout: float, *, shared: bool = False) -> None:
        self.total = total
        self._patience = 2 if shared else _QUIET_POLLS
        self._link = link
        self._queue = queue
        self._timeout = timeout
        self._arrivals: SimpleQueue[RabbitDelivery | None] = mailbox()
        self._unacked: Unacked | None = None
        # The messages of one consumer go back in their order, and those of several in any.
        self._window = total if shared and total <= _WIDEST else min(total, _WINDOW)
        self._room = 0
        self._ready = total
        self._leaving = False
        self._lost = ""
        self._left = threading.Event()
        if total:
            link.loop.soon(partial(link.when_open, self._open))

    def __iter__(self) -> Iterator[RabbitDelivery]:
        seen = quiet = 0
        while seen < self.total:
            try:
                delivery = self._arrivals.get(timeout=_POLL)
            except Empty:
                quiet += 1
                if self._ready == 0 and quiet >= self._patience:
                    return  # The rest expired, or went to other consumers.
                if quiet * _POLL > max(self._timeout, 2 * _QUIET_POLLS * _POLL):
                    raise self._link.unavailable() from None
                self._link.loop.soon(self._count)
                continue
            if delivery is None or not delivery.live:
                raise self._interrupted()
            seen, quiet = seen + 1, 0
            if seen % (_WINDOW // 5) == 0:
                self._link.loop.soon(self._widen)
            yield delivery

    def close(self) -> None:
        """Returns when the broker has taken the acks. Raises if some may have been lost."""
        if self.total:
            self._link.loop.soon(self._leave)
            self._left.wait(self._timeout)
            if self._lost:
                raise self._interrupted()

    def _interrupted(self) -> BrokerUnavailable:
        return BrokerUnavailable(f"Reading {self._queue} was cut short. Nothing is lost: {self._lost}")

    def _open(self, connection: Connection) -> None:
        def opened(channel: Any) -> None:
            self._unacked = Unacked(self._link.batcher, channel, self._queue)
            channel.basic_qos(prefetch_count=self._window)
            self._leave() if self._leaving else self._widen()

        connection.channel(on_open_callback=opened).add_on_close_callback(self._closed)

    def _widen(self) -> None:
        unacked = self._unacked
        if unacked is None or not unacked.channel.is_open or unacked.last >= self.total:
            return
        spare = self._room - len(unacked.open) + self._arrivals.qsize()
        if self._room < self.total and spare <= _WINDOW // 2:
            self._room += self._window
            unacked.channel.basic_consume(
                self._queue, lambda _, *got: self._arrivals.put(unacked.receive(*got))
            )

    def _count(self, sure: bool = False) -> None:
        def counted(frame: Any) -> None:
            if frame.method.message_count or sure:
                self._ready = frame.method.message_count
            else:  # This answer may have overtaken our own deliveries, and the next one cannot.
                self._count(sure=True)

        if self._unacked is not None and self._unacked.channel.is_open:
            self._widen()
            self._unacked.channel.queue_declare(self._queue, passive=True, callback=counted)

    def _leave(self) -> None:
        self._leaving = True
        self._link.forget(self._open)
        unacked = self._unacked
        if unacked is not None and unacked.channel.is_open:
            unacked.flush()
            # The reply comes from the queue itself, so the acks are not still on their way when we close.
            unacked.channel.queue_declare(self._queue, passive=True, callback=lambda _: unacked.leave())
        else:
            self._left.set()

    def _closed(self, channel: object, error: Exception) -> None:
        if self._unacked is None or self._unacked.live or not isinstance(error, ChannelClosedByClient):
            self._lost = repr(error)
        if self._unacked is not None:
            self._unacked.live = False
        self._arrivals.put(None)
        self._left.set()
