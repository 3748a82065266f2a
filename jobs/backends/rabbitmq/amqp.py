"""AMQP's nouns as values: what to declare, and where to publish."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# Queue arguments are forever, so nothing here is tunable. One large positive delivery limit is the only
# value that means "no limit, and back to the front" on every supported version of RabbitMQ.
QUORUM: Mapping[str, Any] = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}
# Without reject-publish, RabbitMQ quietly falls back to at-most-once dead-lettering.
AT_LEAST_ONCE: Mapping[str, Any] = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
PATIENT: Mapping[str, Any] = {"x-consumer-timeout": 365 * 86400 * 1000}


@dataclass(frozen=True)
class Exchange:
    name: str
    kind: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    conflict: str = ""  # The way out, should it exist with other arguments.
    fallback: Mapping[str, Any] | None = None  # Arguments that will do, if RabbitMQ refuses the others.


@dataclass(frozen=True)
class Queue:
    name: str
    arguments: Mapping[str, Any] = field(default_factory=lambda: QUORUM)
    exclusive: bool = False  # It lives only as long as the consuming connection.


@dataclass(frozen=True)
class Binding:
    source: str
    destination: str
    key: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    to_exchange: bool = False


@dataclass(frozen=True)
class Required:
    """An exchange that someone else must have declared, and what to say if nobody has."""

    name: str
    missing: str


@dataclass(frozen=True)
class Writable:
    """An exchange that we must have the right to publish to. A refused publish would cost others their confirms."""

    name: str


Part = Exchange | Queue | Binding | Required | Writable


@dataclass(frozen=True, eq=False)
class Topology:
    """Parts to declare in order. Keep the object: a connection declares each one once."""

    parts: tuple[Part, ...] = ()

    @property
    def queues(self) -> list[Queue]:
        return [part for part in self.parts if isinstance(part, Queue)]

    @property
    def exclusive_queues(self) -> list[Queue]:
        """The parts that end with their connection."""
        return [queue for queue in self.queues if queue.exclusive]


@dataclass(frozen=True, slots=True)
class Route:
    exchange: str
    key: str
    needs: Topology
    delayed_key: str | None = None  # What follows the delay's words in the key, if not `key`.
    optional: bool = False  # Reaching no queue is no fault.
