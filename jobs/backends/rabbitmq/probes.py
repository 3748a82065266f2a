"""Whether delays work, found out by sending a message of our own through them. AMQP cannot read a policy.

A policy's `dead-letter-routing-key` replaces the key that spells a message's delay and its destination. The
message is confirmed all the same, and never arrives.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace
from typing import Any

import pika

from jobs.backends.rabbitmq import delays, scripts
from jobs.backends.rabbitmq.amqp import Binding, Queue, Topology
from jobs.backends.rabbitmq.link import Link, Steps
from jobs.backends.rabbitmq.names import Names
from jobs.core.envelope import new_id
from jobs.core.errors import BrokerUnavailable, ConfigError

log = logging.getLogger("jobs.rabbitmq")

_PATIENCE = 3.0
_TRUSTED, _REFUSED = 60.0, 2.0  # Seconds for which each verdict stands.
_AT_ONCE = pika.BasicProperties(expiration="1")  # It cuts the wait in the one level short.


class Misrouted(ConfigError):
    """A policy takes delayed messages elsewhere."""


def round_trip(names: Names, channel: Any, *, ticks: int = 0) -> Steps[float]:
    """The seconds that a delay of `ticks` took. With none, it passes through the lowest level without waiting.

    Only there does a misrouted message come to light, by being parked. So try that first.
    """
    key, parked = f":probe.{new_id()}", delays.parked(names)
    queue, body = Queue(names.own(key[1:]), {}, exclusive=True), delays.PROBE + key.encode()
    ways = delays.way_out(names, queue.name, key)[-1], Binding(parked, queue.name)
    yield from scripts.declare(Topology((queue, *ways)), channel)
    address, began = delays.entry(names, max(ticks, 1) * delays.TICK_MS / 1000, key), time.monotonic()
    channel.basic_publish(*address, body, None if ticks else _AT_ONCE)
    arrival = yield partial(_await, channel, queue.name, body)
    seconds = time.monotonic() - began
    yield from scripts.delete(queue, channel)
    if arrival is None:
        raise BrokerUnavailable(
            f"A delayed test message was {_PATIENCE:g}s late, and has not come. Delays and retries are held up: "
            f"look for a policy on the queues {names.own('delay.*')}, or a full queue that they lead to."
        )
    if arrival.routing_key != address[1]:
        yield partial(_await, channel, parked, body)
        raise Misrouted(
            f"Delays and retries cannot work: a RabbitMQ policy sets dead-letter-routing-key to "
            f"{arrival.routing_key!r} on the queues {names.own('delay.*')}. Find it with `rabbitmqctl "
            f"list_policies`, and keep its pattern off our queues, as ^(?!{names.namespace}[.:]) does."
        )
    return seconds


def _await(channel: Any, queue: str, body: bytes, callback: Callable[[Any], object]) -> None:
    """Take one message out of a queue, and answer with its delivery, or with None. Others go back."""
    waiting = [callback]

    def answer(method: Any) -> None:
        if waiting and channel.is_open:
            waiting.pop()(SimpleNamespace(method=method))

    def receive(_: object, method: Any, properties: object, received: bytes) -> None:
        if received == body and channel.is_open:
            channel.basic_ack(method.delivery_tag)
            answer(method)

    channel.basic_qos(prefetch_count=1_000)
    channel.basic_consume(queue, receive)
    channel.connection.ioloop.call_later(_PATIENCE, partial(answer, None))


class DelayCheck:
    """A publisher's verdict on the delays, renewed as it uses them. It lives on the I/O thread."""

    def __init__(self, link: Link, names: Names, then: Callable[[], object]) -> None:
        self.refusal: Misrouted | None = None
        self._link, self._names, self._then = link, names, then
        self._asking = self._trusted = False
        self._until = -math.inf

    def has_verdict(self) -> bool:
        """If not, `then` is called when it has. A good one serves while the next is sought."""
        if not self._asking and time.monotonic() > self._until:
            self._asking = True
            self._link.request(partial(round_trip, self._names), None).add_done_callback(self._answered)
        return self._trusted or not self._asking

    def _answered(self, request: Future[float]) -> None:
        error = request.exception()
        self.refusal = error if isinstance(error, Misrouted) else None
        self._asking, self._trusted = False, self.refusal is None
        self._until = time.monotonic() + (_TRUSTED if self._trusted else _REFUSED)
        if error is not None and self._trusted and not self._link.closed:
            log.warning("Delays could not be checked. %s", error)
        self._then()
