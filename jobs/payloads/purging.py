"""Purging a queue, together with the payloads of its jobs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jobs.backends.base import Backend
from jobs.core import references
from jobs.core.queues import WorkQueue
from jobs.payloads.files import BODIES
from jobs.payloads.store import Payloads

if TYPE_CHECKING:
    from jobs.database.engine import Database


def purge(queue: WorkQueue, backend: Backend, database: Database | None, payloads: Payloads) -> int:
    """A broker does not say what it has purged. So while the store has any payload, the jobs are read first."""

    def release(body: bytes) -> None:
        if payloads.enabled and (reference := references.read(body)) is not None:
            payloads.claims.release(reference, queue.name)

    count = 0
    if payloads.enabled and payloads.files.list(BODIES) and (depth := backend.depths([queue])[0]):
        for source in backend.sources(queue):
            if source.kind in ("main", "urgent") or (source.kind == "ordered" and not depth.consumers):
                with backend.take(queue, depth.ready, source) as deliveries:
                    for delivery in deliveries:
                        release(delivery.body)
                        delivery.complete()
                        count += 1
    count += backend.purge(queue)
    if database is not None:
        from jobs.database import lines

        count += lines.purge(database, queue.name, release)
    return count
