"""Delays inside the broker: a cascade of queues, where level k holds a message for 2**k ticks.

A routing key spells the delay in bits and then names the destination. Each level's exchange passes a 1 to its
queue and a 0 to the level below, and each queue dead-letters to the level below when its time is up.
"""

from __future__ import annotations

import math
from functools import cache
from typing import TYPE_CHECKING

from jobs.backends.base import Delivery
from jobs.backends.outgoing import Outgoing
from jobs.backends.rabbitmq.amqp import AT_LEAST_ONCE, QUORUM, Binding, Exchange, Part, Queue, Route, Topology
from jobs.backends.rabbitmq.names import Names
from jobs.core import retry_state
from jobs.core.envelope import IDEMPOTENCY_HEADER

if TYPE_CHECKING:
    from jobs.backends.rabbitmq.client import Client

LEVELS = 28
TICK_MS = 125

PROBE = b"jobs probe "  # How the body of a test message begins.

_NOTHING = Topology()
_OUR_HEADERS = (retry_state.HEADER, IDEMPOTENCY_HEADER)


def level(names: Names, index: int) -> str:
    return names.own(f"delay.{index}" if index >= 0 else "delay.out")


def parked(names: Names) -> str:
    return names.own("parked")


def entry(names: Names, seconds: float, destination: str) -> tuple[str, str]:
    """The exchange and the routing key for a delay, which is rounded up."""
    ticks = min(math.ceil(seconds * 1000 / TICK_MS), 2**LEVELS - 1)
    return level(names, ticks.bit_length() - 1), f"{'.'.join(f'{ticks:0{LEVELS}b}')}.{destination}"


def way_out(names: Names, destination: str, pattern: str, *, to_exchange: bool = False) -> tuple[Part, ...]:
    """Lead due messages whose destination matches `pattern` to a queue or an exchange."""
    binding = Binding(level(names, -1), destination, "*." * LEVELS + pattern, to_exchange=to_exchange)
    return (*_foot(names), binding)


@cache
def topology(names: Names) -> Topology:
    parts = list(_foot(names))
    for index in range(LEVELS):
        name, below, higher_bits = level(names, index), level(names, index - 1), "*." * (LEVELS - 1 - index)
        expiry = {"x-message-ttl": TICK_MS * 2**index, "x-dead-letter-exchange": below}
        parts += [
            Exchange(name, "topic"),
            Queue(name, {**QUORUM, **AT_LEAST_ONCE, **expiry}),
            Binding(name, name, f"{higher_bits}1.#"),
            Binding(name, below, f"{higher_bits}0.#", to_exchange=True),
        ]
    return Topology(tuple(parts))


def _foot(names: Names) -> tuple[Part, ...]:
    # A few dozen messages with nowhere to go would stall a level for everybody, so they are parked.
    return (
        Exchange(parked(names), "fanout"),
        Queue(parked(names)),
        Binding(parked(names), parked(names)),
        Exchange(level(names, -1), "topic", {"alternate-exchange": parked(names)}),
    )


def count(client: Client, names: Names) -> tuple[int, int]:
    """How many messages are delayed, and how many parked."""
    levels = [level(names, index) for index in range(LEVELS)]
    if client.depth(levels[0]) is None:  # RabbitMQ logs an error for each missing queue.
        levels = []
    *waiting, stranded = (depth.ready if depth else 0 for depth in client.depths([*levels, parked(names)]))
    return sum(waiting), stranded


def unpark(client: Client, names: Names) -> None:
    """Offer again the delayed messages whose queue was missing when they came due."""
    if not (depth := client.depth(parked(names))) or not depth.ready:
        return
    with client.read(parked(names), wait=0.1) as reading:
        for delivery in reading:
            if not delivery.body.startswith(PROBE):  # Whoever sent that has stopped waiting.
                headers = {name: delivery.headers[name] for name in _OUR_HEADERS if name in delivery.headers}
                route = Route(level(names, -1), _first_key(delivery), _NOTHING)
                client.store(route, Outgoing(body=delivery.body, headers=headers))
            delivery.complete()


def _first_key(delivery: Delivery) -> str:
    """A policy may have replaced the key on the way. RabbitMQ notes the one that a message had in each level."""
    noted = [key for death in delivery.headers.get("x-death", ()) for key in death.get("routing-keys", ())]
    return next((key for key in (delivery.key, *noted) if key.count(".") >= LEVELS), delivery.key)
