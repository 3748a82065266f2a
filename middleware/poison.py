"""Poison fencing: find the job that kills its process, and blame no other.

A redelivered job leaves a mark in Redis while it runs. One that finds its own mark is quarantined: from then on
it runs only in the rounds of `worker/quarantine.py`. Only deaths while alone are counted.
"""

from __future__ import annotations

import types
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from typing import Any

from dramatiq.middleware import TimeLimitExceeded

from jobs.client.hooks import Middleware
from jobs.core.errors import RedisUnavailable
from jobs.core.job import Job
from jobs.core.outcomes import Dead, Defer, Outcome
from jobs.redis import suspects

TRIES_ALONE = 3


class PoisonFence(Middleware):
    def __init__(self) -> None:
        self.on_loop: Callable[[str], None] = lambda identity: None

    def wants(self, job: Job) -> bool:
        return job.delivery.redelivered or "quarantined" in job.options or "redelivered" in job.options

    def admit(self, job: Job) -> Outcome | None:
        try:
            return self._admit_suspect(job) if "quarantined" in job.options else self._admit_redelivered(job)
        except RedisUnavailable:  # Plain jobs go on without Redis, but a suspect waits.
            return _quarantine(job) if "quarantined" in job.options else _begin(job, None)

    async def acall(self, job: Job, proceed: Callable[[], Awaitable[Any]]) -> Any:
        """Of all the loop's jobs, the one whose code it runs when the process dies is the likely killer."""
        return await _step_by_step(proceed(), job.identity, self.on_loop)

    def conclude(self, job: Job, outcome: Outcome) -> Outcome:
        """The process has lived through it, so the mark goes. That of a condemned job stays until its ack."""
        if isinstance(outcome, Defer) and not job.started:  # It has proved nothing, and comes back as a copy.
            job.options["redelivered"] = True
            if "poison" in job.state:
                self._end(job, job.state["poison"])
        elif "poison" in job.state and not (isinstance(outcome, Dead) and outcome.reason == "crash"):
            self._end(job, None)
            job.options.pop("quarantined", None)
            job.options.pop("redelivered", None)
        return outcome

    def commit(self, job: Job, outcome: Outcome) -> None:
        if "poison" in job.state:
            self._end(job, None)

    def _admit_redelivered(self, job: Job) -> Outcome | None:
        mark = suspects.mark_running(self.broker.store, job.identity)
        return _begin(job, mark) if mark in (None, suspects.OVERRAN) else _quarantine(job)

    def _admit_suspect(self, job: Job) -> Outcome | None:
        (mark,) = suspects.read(self.broker.store, [job.identity])
        if not job.round_size or (job.round_size > 1 and suspects.company(mark) == 1):
            return _quarantine(job)
        if (suspects.deaths(mark) or 0) >= TRIES_ALONE:
            job.state["poison"] = mark
            return Dead("crash", f"The job's process died each of the {TRIES_ALONE} times that it ran alone.")
        if mark != suspects.OVERRAN:
            suspects.write(self.broker.store, job.identity, suspects.next_mark(mark, job.round_size))
        return _begin(job, mark)

    def _end(self, job: Job, mark: str | None) -> None:
        del job.state["poison"]
        with suppress(RedisUnavailable):
            suspects.write(self.broker.store, job.identity, mark)


def _quarantine(job: Job) -> Outcome:
    job.options["quarantined"] = True
    return Defer(0.5, "quarantine")


def _begin(job: Job, earlier_mark: str | None) -> Outcome | None:
    job.state["poison"] = earlier_mark
    if earlier_mark == suspects.OVERRAN:
        raise TimeLimitExceeded("The job held the GIL past its time limit, so its process was killed.")
    return None


@types.coroutine
def _step_by_step(
    call: Awaitable[Any], identity: str, post: Callable[[str], None]
) -> Generator[Any, Any, Any]:
    """Await it, with its identity posted whenever its code runs."""
    steps = call.__await__()
    resume: Callable[[Any], Any] = steps.send
    value: Any = None
    while True:
        post(identity)
        try:
            awaited = resume(value)
        except StopIteration as ended:
            return ended.value
        finally:
            post("")
        try:
            resume, value = steps.send, (yield awaited)
        except BaseException as error:
            resume, value = steps.throw, error
