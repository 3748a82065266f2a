"""What an application asks of its jobs and queues: cancel, pause, resume, lookup and lag."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import dramatiq

from jobs.app.runtime import get_broker
from jobs.core.errors import InvalidJob
from jobs.core.queues import check_queue_name
from jobs.inspection import snapshots
from jobs.inspection.depths import find_queue
from jobs.middleware.backpressure import Backpressure
from jobs.redis import controls, tracks
from jobs.redis.heartbeats import live_workers
from jobs.redis.tracks import JobStatus

_PAUSE_WAIT = 3.0


@dataclass(frozen=True)
class Lag:
    """`wait` is in seconds, and `credits` is the room left under `max_length`, or None without one.

    What only Redis knows is None while Redis is down.
    """

    ready: int
    running: int | None
    throttled: int | None
    wait: float | None
    credits: int | None


def lag(queue: str = "default") -> Lag:
    """How far behind a queue's workers are. Raises BrokerUnavailable."""
    (status,) = snapshots.take(get_broker(), [check_queue_name(queue)]).queues
    limits = get_broker().find(Backpressure).limits(queue)
    credits = None
    if limits is not None and limits.max_length is not None:
        credits = max(limits.max_length - status.ready - (status.throttled or 0), 0)
    return Lag(status.ready, status.running, status.throttled, status.wait, credits)


def lookup(message_id: str | UUID | dramatiq.Message[Any]) -> JobStatus | None:
    """The state, progress and result of a job whose actor has `track=True`, or None if nothing is known."""
    return tracks.read(get_broker().store, id_of(message_id))


def cancel(message_id: str | UUID | dramatiq.Message[Any]) -> None:
    """Drop a queued or delayed job when its turn comes, or interrupt a running one."""
    store, message_id = get_broker().store, id_of(message_id)
    controls.add_cancel(store, message_id)
    tracks.write(store, message_id, over=tracks.WAITING, state="cancelled")


def pause(queue: str) -> None:
    """Have every worker stop starting a queue's jobs. It returns when they have, or after three seconds."""
    broker = get_broker()
    name = find_queue(broker, queue)
    controls.set_paused(broker.store, name, True)
    deadline = time.monotonic() + _PAUSE_WAIT
    while time.monotonic() < deadline and any(
        name in worker.queues and name not in worker.paused for worker in live_workers(broker.store)
    ):
        time.sleep(0.05)


def resume(queue: str) -> None:
    """Let a paused queue run again."""
    broker, name = get_broker(), queue.strip()
    if name not in controls.paused_queues(broker.store):
        name = find_queue(broker, name)
    controls.set_paused(broker.store, name, False)


def id_of(given: object) -> str:
    given = given.message_id if isinstance(given, dramatiq.Message) else given
    text = str(given).strip()
    if not isinstance(given, str | UUID) or not 0 < len(text) < 256 or not text.isprintable():
        raise InvalidJob(f"{given!r:.80} is not a job's id. Pass the message_id of what send() returned.")
    return text
