"""Groups and broadcasts as the broker has them, read without the application, and the pruning of stale ones."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from jobs.backends.rabbitmq import catalog, header_filters, routing
from jobs.backends.rabbitmq.amqp import Binding, Exchange
from jobs.backends.rabbitmq.backend import RabbitMQBackend
from jobs.backends.rabbitmq.routing import BoundPattern, patterns_of
from jobs.backends.subscribed import Subscribed
from jobs.core.queues import WorkQueue


def survey(backend: RabbitMQBackend, in_code: Iterable[WorkQueue] = ()) -> list[Subscribed[BoundPattern]]:
    entries = backend.catalog.entries()
    return Subscribed.survey(
        catalog.deploys_in(entries), catalog.partitions_in(entries), in_code, patterns_of
    )


def prune(backend: RabbitMQBackend, subscribed: Sequence[Subscribed[BoundPattern]]) -> None:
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


def describe(backend: RabbitMQBackend, subscribed: Subscribed[BoundPattern]) -> dict[str, Any]:
    return subscribed.describe(
        routing.entrance(backend.names, subscribed.queue), header_filters.split, _spell
    )


def _spell(bound: BoundPattern) -> str:
    return f"{bound.pattern} where {bound.filter}" if bound.in_broker else bound.pattern
