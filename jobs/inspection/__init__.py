"""Looking at queues and workers. The commands, the dashboard, the autoscaler and the metrics all read here."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from jobs.app.runtime import get_broker
from jobs.core.errors import RedisUnavailable
from jobs.core.status import Finding, QueueStatus, RunningJob, Snapshot, Worker
from jobs.inspection import diagnosis, snapshots, statistics
from jobs.inspection.histogram import Histogram
from jobs.inspection.statistics import ActorStatistics, Period
from jobs.redis import heartbeats, outlines
from jobs.redis.breakers import open_breakers
from jobs.redis.throttled import throttled_by_reason

__all__ = [
    "ActorStatistics", "Finding", "Histogram", "Period", "QueueStatus", "RunningJob", "Snapshot", "Worker",
    "actors", "diagnose", "history", "snapshot", "workers",
]  # fmt: skip


def snapshot(queues: Iterable[str] | None = None) -> Snapshot:
    """Raises BrokerUnavailable. While Redis is down, what it would know is None and `redis_error` says why."""
    return snapshots.take(get_broker(), [queues] if isinstance(queues, str) else queues)


def diagnose(snapshot: Snapshot) -> list[Finding]:
    """What keeps the snapshot's queues from moving. It reads Redis, and sends nothing to the broker."""
    store, name = get_broker().store, get_broker().backend.name
    if snapshot.redis_error is None:
        try:
            throttled = throttled_by_reason(store)
            limited = {*throttled, *(queue.name for queue in snapshot.queues if queue.held_by)}
            actors = {queue: outlines.of_queue(store, snapshot.workers or (), queue) for queue in limited}
            return list(diagnosis.explain(snapshot, throttled, open_breakers(store), actors, name))
        except RedisUnavailable as error:
            snapshot = replace(snapshot, redis_error=str(error))
    return list(diagnosis.explain(snapshot, {}, [], {}, name))


def workers() -> list[Worker]:
    """The worker processes that have been heard from lately. It needs only Redis."""
    return heartbeats.live_workers(get_broker().store)


def history(queue: str | None = None, actor: str | None = None, minutes: int = 60) -> list[Period]:
    """One period for each minute, oldest first. The last one is still going on."""
    return statistics.history(get_broker().store, queue, actor, minutes)


def actors(queue: str | None = None, minutes: int = 60) -> list[ActorStatistics]:
    """The actors that have had jobs in the last minutes, with one period for the whole span."""
    return statistics.actors(get_broker().store, queue, minutes)
