"""Why a queue is not moving, in a sentence. It is a function of what was seen, and asks no server."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from jobs.core.durations import format_duration
from jobs.core.outline import Outline
from jobs.core.queues import BROADCAST
from jobs.core.status import Finding, QueueStatus, Snapshot, StuckRuns, Worker
from jobs.core.text import plural
from jobs.redis.breakers import OpenBreaker

_LONG_WAIT = 10.0  # Busy threads are no news until jobs wait this long for one.
_FEW_JOBS = 10
_MOST_BREAKERS = _MOST_LIMITS = 3
_GUARDS = {
    "rate_limit": "a rate limit",
    "concurrency": "a concurrency limit",
    "idempotency": "a running job with the same idempotency key",
    "breaker": "a circuit breaker",
    "line": "a limit or an earlier job of the same key",
    "paused": "a paused key",
    "retry": "an ordered job that is due to be tried again",
    "redis": "an outage of Redis",
}


Told = Sequence[Mapping[str, Outline] | None]  # The actors of each worker of a queue.


def explain(
    snapshot: Snapshot,
    throttled: Mapping[str, Mapping[str, int]],
    breakers: Sequence[OpenBreaker],
    actors: Mapping[str, Told],
    broker: str,
) -> Iterator[Finding]:
    if snapshot.redis_error:
        yield redis_down(snapshot.redis_error)
    if snapshot.database_error:
        text = f"{snapshot.database_error.rstrip('.')}. Plain jobs run, and held jobs wait."
        yield Finding("problem", "database", text)
    if snapshot.parked:
        text = (
            f"{plural(snapshot.parked, 'delayed job')} came due for a queue that is missing. Parked jobs are "
            "kept, and go on within a minute once a worker of their queue runs."
        )
        yield Finding("problem", "parked", text)
    yield from map(stuck, snapshot.stuck_runs or ())
    for queue in snapshot.queues:
        workers = [worker for worker in snapshot.workers or () if queue.name in worker.queues]
        yield from _stopped(queue, workers, broker) or _crowded(queue, workers)
        yield from _quarantined(queue.name, workers)
        yield from _breakers(queue.name, [each for each in breakers if each.queue == queue.name])
        causes = Counter(throttled.get(queue.name, {})) + Counter(queue.held_by)
        yield from _throttled(queue, causes, actors.get(queue.name, ()))
        yield from _remarks(queue)


def is_backed_up(queue: QueueStatus) -> bool | None:
    """Whether jobs wait long for a thread, or soon will. None while that cannot be told."""
    count = _in_line(queue)
    if count and (queue.wait or 0) >= _LONG_WAIT:
        return True
    if count < _FEW_JOBS:
        return None if queue.waiting is None else False
    return None if queue.delivered_rate is None else count >= queue.delivered_rate * _LONG_WAIT


def _in_line(queue: QueueStatus) -> int:
    """At least this many jobs wait for a thread."""
    if queue.waiting is None:
        return queue.ready + (queue.prefetched or 0)
    return queue.waiting - (queue.throttled or 0)


def redis_down(error: str) -> Finding:
    effect = "Plain jobs run and guarded jobs wait, and nothing can be cancelled, paused or resumed."
    return Finding("problem", "redis", f"{error.rstrip('.')}. {effect}")


def stuck(runs: StuckRuns) -> Finding:
    why = "stopped by code that does not fit" if runs.state == "stopped" else "with a failed compensation"
    command = shlex.join(["jobsctl", "workflows", "--workflow", runs.workflow, "--state", runs.state])
    text = f"{runs.workflow} has {plural(runs.count, 'run')} {why}. Run: {command}"
    return Finding("problem", f"run_{runs.state}", text)


def _stopped(queue: QueueStatus, workers: Sequence[Worker], broker: str) -> list[Finding]:
    """The first cause that keeps every job of the queue from going on."""
    name, waiting = queue.name, f"{plural(queue.ready, 'job')} ready"
    alarm = next((worker.alarm for worker in workers if worker.alarm), None)
    if not queue.exists:
        text = f"{name} is not on the broker yet. Its first job or worker creates it."
        return [Finding("note", "undeclared", text, name)]
    if queue.paused:
        code, text = "paused", f"{name} is paused, with {waiting}. Run: jobsctl resume {name}"
    elif not workers and name.startswith(BROADCAST):  # Nothing waits for a process that is not there.
        return []
    elif queue.paused is None and queue.workers is None and not queue.consumers:
        text = f"{name} has {waiting}, and nothing takes them. Only Redis knows whether it is paused."
        return [Finding("note", "unknown", text, name)] if queue.ready else []
    elif not workers and not queue.consumers:
        text = f"{name} has no worker, and {waiting}. Run: jobsctl worker MODULE --queues {name}"
        return [Finding("problem" if queue.ready else "note", "no_worker", text, name)]
    elif queue.workers == 0:
        code, text = "silent", f"{name} has a worker with no heartbeat: it is frozen, or uses another Redis."
    elif alarm:
        code = "alarm"
        text = f"{name} is held up by a {broker} alarm ({alarm}): its jobs cannot be retried or send others."
    elif workers and not any(worker.connected for worker in workers):
        code, text = "disconnected", f"{name} has workers, but none of them can reach {broker}."
    elif workers and all(worker.draining for worker in workers):
        code, text = "draining", f"{name} has {waiting}, and all its workers are shutting down."
    else:
        return []
    return [Finding("problem", code, text, name)]


def _crowded(queue: QueueStatus, workers: Sequence[Worker]) -> Iterator[Finding]:
    name, waiting = queue.name, _in_line(queue)
    if not workers or not waiting:
        return
    if name.startswith(BROADCAST):
        if waiting >= _FEW_JOBS * len(workers) or is_backed_up(queue):
            text = (
                f"{name} has a backlog of {waiting:,}, over {plural(len(workers), 'consumer')}. Each gets its own "
                "copy, so more consumers cannot clear a broadcast: add threads, or make it a consumer group."
            )
            yield Finding("note", "broadcast", text, name)
    elif all(worker.busy >= worker.threads or 0 < worker.tasks <= worker.busy_tasks for worker in workers):
        running = [(worker.seen_at - job.started_at, job) for worker in workers for job in worker.jobs]
        seconds, oldest = max(running, key=lambda pair: pair[0], default=(0, None))
        if oldest and (seconds >= _LONG_WAIT or is_backed_up(queue)):
            text = (
                f"{name} has {plural(waiting, 'job')} waiting, and all its workers are busy. The oldest running "
                f"job, {oldest.id} of {oldest.actor}, began {format_duration(max(seconds, 0))} ago."
            )
            yield Finding("note", "busy", text, name)
    elif queue.partitions and queue.prefetched and not queue.running and (queue.wait or 0) >= _LONG_WAIT:
        text = (
            f"{name} has {plural(waiting, 'job')} waiting behind ordered jobs that are due to be tried again."
        )
        yield Finding("note", "held", text, name)


def _quarantined(name: str, workers: Sequence[Worker]) -> Iterator[Finding]:
    if count := sum(worker.quarantined.get(name, 0) for worker in workers):
        text = (
            f"{name} has {plural(count, 'job')} in quarantine, as worker processes keep dying. Such jobs are "
            "tried apart from other work, and one that kills its process will be dead as crash."
        )
        yield Finding("problem", "quarantine", text, name)


def _breakers(name: str, breakers: Sequence[OpenBreaker]) -> Iterator[Finding]:
    for each in breakers[:_MOST_BREAKERS]:
        which = f"{each.name} for {each.key!r}" if each.key else each.name
        probe = f"in {format_duration(each.probe_in)}" if each.probe_in else "with the next job"
        text = (
            f"{name} waits for a dependency: the breaker of {which} has been open for "
            f"{format_duration(each.open_for)}, and tries again {probe}. The last failure: {each.error}"
        )
        yield Finding("problem", "breaker", text, name)
    if (more := len(breakers) - _MOST_BREAKERS) > 0:
        yield Finding("problem", "breaker", f"{name} has {plural(more, 'more open breaker')}.", name)


def _throttled(queue: QueueStatus, throttled: Mapping[str, int], told: Told) -> Iterator[Finding]:
    name = queue.name
    actors = [actor for each in told for actor in (each or {}).values() if actor.queue == name]
    for guard, count in sorted(throttled.items()):
        text = f"{name} is throttled: {plural(count, 'job')} held back by {_GUARDS.get(guard, guard)}."
        found = ((one.name, *limit) for one in actors for limit in one.limits.items())
        limits = sorted(
            {f"{actor} is limited to {value}." for actor, kind, value in found if guard in (kind, "line")}
        )
        more = [f"And {len(limits) - _MOST_LIMITS} more."] * (len(limits) > _MOST_LIMITS)
        if limits and queue.held:
            more.append("That is in the code. For changes at run time: jobsctl limit list")
        yield Finding("note", "throttled", " ".join([text, *limits[:_MOST_LIMITS], *more]), name)


def _remarks(queue: QueueStatus) -> Iterator[Finding]:
    name = queue.name
    for index in queue.hot_partitions:
        text = (
            f"{name} has a hot partition: number {index} holds {queue.partitions[index]:,} of its "
            f"{queue.ready:,} ready jobs. One key is busy, or is being retried."
        )
        yield Finding("note", "hot_partition", text, name)
    if queue.dead:
        text = f"{name} has {plural(queue.dead, 'dead letter')}. Run: jobsctl dead list --queue {name} --by-error"
        yield Finding("note", "dead", text, name)
