"""The actors of each worker process, in outline."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from jobs.core.outline import Outline
from jobs.core.status import Worker
from jobs.redis.store import Store

KEPT_SECONDS = 60
_decode = msgspec.json.Decoder(dict[str, Outline]).decode


def renew(store: Store, worker_id: str, outlines: dict[str, Outline]) -> None:
    key = store.key("workers", "actors", worker_id)
    if not store.call(lambda client: client.expire(key, KEPT_SECONDS)):
        store.call(lambda client: client.set(key, msgspec.json.encode(outlines), ex=KEPT_SECONDS))


def read(store: Store, worker: Worker) -> dict[str, Outline] | None:
    """None for a worker that has not told, as one of an earlier release does not."""
    stored = store.call(lambda client: client.get(store.key("workers", "actors", worker.id)))
    return None if stored is None else _decode(stored)


def of_queue(store: Store, workers: Sequence[Worker], queue: str) -> list[dict[str, Outline] | None]:
    """One entry for each worker that serves the queue. Its processes all have the same actors."""
    families = {(each.host, each.parent_pid): each for each in workers if queue in each.queues}
    return [read(store, worker) for worker in families.values()]
