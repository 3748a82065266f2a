"""Groups and broadcasts as the broker has them, read without the application, and the pruning of stale ones."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jobs.backends.rabbitmq import catalog, header_filters, routing
from jobs.backends.rabbitmq.amqp import Binding, Exchange
from jobs.backends.rabbitmq.backend import RabbitMQBackend
from jobs.backends.rabbitmq.routing import BoundPattern, patterns_of
from jobs.core.events.interest import Interest
from jobs.core.queues import BROADCAST, WorkQueue


@dataclass
class Subscribed:
    """A group or a broadcast: what it should subscribe to, and what is bound."""

    queue: str
    partitions: int
    interests: list[Interest]
    bound: set[BoundPattern]

    @property
    def wanted(self) -> set[BoundPattern]:
        return patterns_of(self.queue, self.interests)

    @property
    def stale(self) -> list[BoundPattern]:
        return sorted(self.bound - self.wanted)

    @property
    def missing(self) -> list[BoundPattern]:
        return sorted(self.wanted - self.bound)


def survey(backend: RabbitMQBackend, in_code: Iterable[WorkQueue] = ()) -> list[Subscribed]:
    """Who subscribes to what. What was declared most recently is wanted, except for the queues `in_code`."""
    entries, found = backend.catalog.entries(), {}
    partitions = catalog.partitions_in(entries)
    for name, deploys in catalog.deploys_in(entries).items():
        bound = patterns_of(name, [each for deploy in deploys for each in deploy.interests])
        found[name] = Subscribed(name, partitions.get(name, 0), deploys[-1].interests, bound)
    for queue in in_code:
        if queue.interests:
            bound = found[queue.name].bound if queue.name in found else set()
            found[queue.name] = Subscribed(queue.name, queue.partitions, queue.interests, bound)
    return [found[name] for name in sorted(found)]


def prune(backend: RabbitMQBackend, subscribed: Sequence[Subscribed]) -> None:
    """Unbind what is stale. Queues and the events in them stay."""
    names, changed = backend.names, {each.queue: each for each in subscribed if each.stale}
    for each in changed.values():
        kept = {pattern.filter for pattern in each.wanted}
        for pattern in each.stale:
            unused = [] if pattern.filter in kept else pattern.filter_parts(names)
            parts: list[Binding | Exchange] = [part for part in unused if isinstance(part, Exchange)]
            for part in pattern.bindings(names) + parts:
                backend.client.delete(part)

    def is_pruned(entry: catalog.Entry) -> bool:
        if entry["kind"] != "subscribers" or (name := entry["queue"]) not in changed:
            return False
        (deploy,) = catalog.deploys_in([entry])[name]
        return not patterns_of(name, deploy.interests).isdisjoint(changed[name].stale)

    # The new record goes in before the old ones go out, so that no binding is ever unrecorded.
    backend.catalog.add(catalog.subscribers_entry(q.queue, q.interests) for q in changed.values() if q.wanted)
    backend.catalog.entries(forget=is_pruned)


def describe(backend: RabbitMQBackend, subscribed: Subscribed) -> dict[str, Any]:
    broadcast = subscribed.queue.startswith(BROADCAST)
    return {
        "group": None if broadcast else subscribed.queue.partition(":")[2],
        "broadcast": broadcast,
        "queue": subscribed.queue,
        "exchange": routing.entrance(backend.names, subscribed.queue),
        "partitions": subscribed.partitions,
        "subscribers": [_describe_subscriber(each) for each in subscribed.interests],
        "stale": [_spell(bound) for bound in subscribed.stale],
        "missing": [_spell(bound) for bound in subscribed.missing],
    }


def _describe_subscriber(interest: Interest) -> dict[str, Any]:
    in_broker, in_worker = header_filters.split(interest.where)
    return {
        "actor": interest.name,
        "patterns": list(interest.patterns),
        "in_broker": in_broker or None,
        "in_worker": {"where": in_worker or None, "where_body": interest.where_body.source or None},
    }


def _spell(bound: BoundPattern) -> str:
    return f"{bound.pattern} where {bound.filter}" if bound.in_broker else bound.pattern
