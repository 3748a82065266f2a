"""`track=True`: a job's state, progress and result can be looked up by its id."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import dramatiq

from jobs.client.hooks import Middleware
from jobs.client.sender import Send
from jobs.core.arguments import encode_result
from jobs.core.dead_letter import MAX_ERROR
from jobs.core.errors import ConfigError, Error, RedisUnavailable
from jobs.core.job import Job
from jobs.core.outcomes import Again, Dead, Defer, Done, Outcome
from jobs.core.text import shorten
from jobs.redis import tracks

log = logging.getLogger("jobs.worker")
_UNFINISHED = ("none", "running", *tracks.WAITING)


class Tracking(Middleware):
    actor_options = {"track"}

    def __init__(self) -> None:
        self._running: set[Job] = set()

    def after_declare_actor(self, broker: Any, actor: dramatiq.Actor[Any, Any]) -> None:
        if not isinstance(value := actor.options.get("track"), bool | None):
            raise ConfigError(f"{actor.actor_name}: track={value!r} must be True or False.")

    def applies_to(self, actor: dramatiq.Actor[Any, Any]) -> bool:
        return bool(actor.options.get("track"))

    def wants_send(self, send: Send) -> bool:
        return send.actor is not None and self.applies_to(send.actor)

    def after_send(self, send: Send, error: Error | None) -> None:
        """A worker may have got there first. A job is sent even if it cannot be noted."""
        if send.status == "sent":
            message, state = send.message, "delayed" if send.delay else "queued"
            names = {"actor": message.actor_name, "queue": message.queue_name, "state": state}
            with suppress(RedisUnavailable):
                tracks.write(self.broker.store, message.message_id, over=["none"], due_in=send.delay, **names)

    @contextmanager
    def around(self, job: Job) -> Iterator[None]:
        with suppress(RedisUnavailable):
            self._write(job, state="running", result="null", **_attempt(job))
        self._running.add(job)
        try:
            yield
        finally:
            self._running.discard(job)

    def each_second(self, draining: bool) -> None:
        """Progress is stored on this timer, so reporting it costs the job nothing."""
        for job in list(self._running):
            self._write(job, over=["running"], **_progress(job))

    def conclude(self, job: Job, outcome: Outcome) -> Outcome:
        """A wait is noted before the job is published again, as another worker may start it at once."""
        self._running.discard(job)
        if isinstance(outcome, Again):
            fields = {"state": "retrying", "error": job.error_text(outcome), **_attempt(job)}
            self._write(job, over=_UNFINISHED, due_in=outcome.after, **fields)
        elif isinstance(outcome, Defer):
            self._write(job, over=_UNFINISHED, due_in=outcome.after, state="delayed", **_attempt(job))
        return outcome

    def commit(self, job: Job, outcome: Outcome) -> None:
        if isinstance(outcome, Dead):
            self._write(job, state="dead", error=job.error_text(outcome), **_attempt(job))
        elif isinstance(outcome, Done) and outcome.reason:
            state = "cancelled" if outcome.reason == "cancelled" else "skipped"
            self._write(job, over=_UNFINISHED, state=state, **_attempt(job))
        elif isinstance(outcome, Done):
            self._write(job, state="done", **_attempt(job) | {"progress": 1.0} | _result(job))

    def _write(self, job: Job, **fields: Any) -> None:
        tracks.write(self.broker.store, job.id, actor=job.actor_name, queue=job.queue.name, **fields)


def _attempt(job: Job) -> dict[str, Any]:
    return {"attempt": job.attempt, **_progress(job)} if job.started else {}


def _progress(job: Job) -> dict[str, Any]:
    fraction, note = job.last_progress or ("", "")
    return {"progress": fraction, "note": shorten(note, 500)}


def _result(job: Job) -> dict[str, Any]:
    """A result that cannot be kept does not undo the job's work."""
    try:
        return {"result": encode_result(job.result), "error": ""}
    except ValueError as problem:
        log.warning("The result of the job %s was not kept: %s.", job.id, problem)
        return {"result": "null", "error": shorten(f"The result was not kept: {problem}.", MAX_ERROR)}
