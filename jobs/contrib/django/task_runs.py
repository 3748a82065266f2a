"""Running a task of `django.tasks` in a worker, and keeping its result up to date."""

from __future__ import annotations

import json
import os
import socket
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
from django.tasks import TaskContext
from django.tasks.signals import task_finished, task_started
from django.utils.json import normalize_json

from jobs.client.hooks import Middleware
from jobs.contrib.django import results
from jobs.contrib.django.results import Record, Ticket
from jobs.core.errors import Error, InvalidJob, RedisUnavailable
from jobs.core.job import Job, running_job
from jobs.core.outcomes import Again, Dead, Defer, Outcome, Reject
from jobs.core.text import shorten

OPTION = "django_task"


def as_json(value: object) -> Any:
    """The value as it will come back, for example with text for a dictionary's keys."""
    return json.loads(json.dumps(normalize_json(value), allow_nan=False))


def run(*args: Any, **kwargs: Any) -> Any:
    function, context = _started()
    return as_json(function(*context, *args, **kwargs))


async def arun(*args: Any, **kwargs: Any) -> Any:
    function, context = _started()
    return as_json(await function(*context, *args, **kwargs))


def _started() -> tuple[Any, list[Any]]:
    job = running_job()
    if job is None or "task_result" not in job.state:
        raise Reject("This is a task of django.tasks. Send it with its enqueue() method.")
    result = job.state["task_result"]
    return result.task.func, [TaskContext(task_result=result)] if result.task.takes_context else []


class TaskRuns(Middleware):
    def wants(self, job: Job) -> bool:
        return OPTION in job.options

    def admit(self, job: Job) -> None:
        """While Redis is down the task waits here, and uses no attempt."""
        self._record(job)

    @contextmanager
    def around(self, job: Job) -> Iterator[None]:
        record, now = self._record(job), self.broker.clock()
        record.status, record.started_at, record.last_attempted_at = "RUNNING", record.started_at or now, now
        record.finished_at = None  # It may be a dead letter, replayed.
        record.worker_ids.append(f"{socket.gethostname()}:{os.getpid()}")
        job.state["task_result"] = result = record.result()
        with suppress(RedisUnavailable):  # `commit` waits for it.
            results.save(self.broker, record)
        backend = type(result.task.get_backend())
        task_started.send(backend, task_result=result)
        yield
        if job.outcome is not None and self._ended(job, job.outcome).finished_at:
            _announce_end(backend, record.result(result.task), job.error)

    def conclude(self, job: Job, outcome: Outcome) -> Outcome:
        """A wait is saved before the job is published again, or it could overwrite the next attempt's result."""
        if isinstance(outcome, Again | Defer) and (job.started or isinstance(outcome, Again)):
            self._save(job, outcome, outcome.after)
        return outcome

    def commit(self, job: Job, outcome: Outcome) -> None:
        """This also sees a task that never reached its end: it crashed, expired or was cancelled."""
        if not isinstance(outcome, Again | Defer):
            self._save(job, outcome, 0)

    def _save(self, job: Job, outcome: Outcome, waits: float) -> None:
        with suppress(InvalidJob):  # It names no task, so nobody can ask for its result.
            results.save(self.broker, self._ended(job, outcome), waits=waits)

    def _record(self, job: Job) -> Record:
        if OPTION not in job.state:
            try:
                ticket = msgspec.convert(job.options[OPTION], Ticket)
            except msgspec.ValidationError as error:
                raise InvalidJob(f"The option {OPTION} cannot be read: {error}.") from None
            fresh = Record(job.id, ticket, list(job.args), dict(job.kwargs))
            job.state[OPTION] = results.load(self.broker, job.id) or fresh
        record: Record = job.state[OPTION]
        return record

    def _ended(self, job: Job, outcome: Outcome) -> Record:
        record = self._record(job)
        if job.state.get("task_outcome") == outcome:
            return record
        job.state["task_outcome"] = outcome
        if isinstance(outcome, Again | Defer):
            record.status, record.finished_at = "READY", None
        else:
            failed = isinstance(outcome, Dead) or bool(outcome.reason)
            record.status, record.finished_at = "FAILED" if failed else "SUCCESSFUL", self.broker.clock()
            record.return_value = None if failed else job.result
        if isinstance(outcome, Again) or record.status == "FAILED":
            error = job.error or Error(f"The task ended as {outcome.reason}. {getattr(outcome, 'error', '')}")
            kind, text = type(error), "".join(traceback.format_exception(error))
            record.errors.append((f"{kind.__module__}.{kind.__qualname__}", shorten(text, 20_000)))
        return record


def _announce_end(backend: type, result: object, error: BaseException | None) -> None:
    """Receivers, Django's own logger among them, expect the exception to be the one being handled."""
    if error is None:
        task_finished.send(backend, task_result=result)
        return
    whole = error.__traceback__
    try:
        raise error
    except BaseException:
        error.with_traceback(whole)  # Unlike an assignment, this works on a frozen dataclass.
        task_finished.send(backend, task_result=result)
