"""The results of `django.tasks`, which Redis keeps."""

from __future__ import annotations

import math
from datetime import UTC, datetime
from typing import Any

import msgspec
from django.conf import settings
from django.tasks.base import Task, TaskError, TaskResult, TaskResultStatus
from django.utils import timezone
from django.utils.module_loading import import_string

from jobs.app.broker import Broker
from jobs.core import encoder


class Ticket(msgspec.Struct):
    """What a job's options say of its task. Times are seconds since the epoch."""

    path: str
    backend: str
    queue_name: str
    priority: int
    enqueued_at: float
    keep: float  # Seconds for which the result is kept.
    run_after: float | None = None

    def task(self) -> Task[..., Any]:
        found = import_string(self.path)
        if not isinstance(found, Task):
            raise ImportError(f"{self.path} is not a task.")
        when = _moment(self.run_after)
        return found.using(
            priority=self.priority, queue_name=self.queue_name, run_after=when, backend=self.backend
        )


class Record(msgspec.Struct):
    id: str
    ticket: Ticket
    args: list[Any]
    kwargs: dict[str, Any]
    status: str = "READY"
    started_at: float | None = None
    last_attempted_at: float | None = None
    finished_at: float | None = None
    errors: list[tuple[str, str]] = []  # The exception's class, and the traceback.
    worker_ids: list[str] = []
    return_value: Any = None

    def result(self, task: Task[..., Any] | None = None) -> TaskResult[..., Any]:
        result: TaskResult[..., Any] = TaskResult(
            task=task or self.ticket.task(),
            id=self.id,
            status=TaskResultStatus(self.status),
            enqueued_at=_moment(self.ticket.enqueued_at),
            started_at=_moment(self.started_at),
            last_attempted_at=_moment(self.last_attempted_at),
            finished_at=_moment(self.finished_at),
            args=self.args,
            kwargs=self.kwargs,
            backend=self.ticket.backend,
            errors=[TaskError(exception_class_path=kind, traceback=text) for kind, text in self.errors],
            worker_ids=list(self.worker_ids),
        )
        object.__setattr__(result, "_return_value", self.return_value)
        return result


def save(broker: Broker, record: Record, *, waits: float = 0.0) -> None:
    """`waits` is how long the task has yet to wait, which must not count against its keeping."""
    key, text = broker.store.key("django-task", record.id), encoder.to_stored(msgspec.json.encode(record))
    broker.store.call(lambda client: client.set(key, text, px=math.ceil((record.ticket.keep + waits) * 1000)))


def load(broker: Broker, id: str) -> Record | None:
    text = broker.store.call(lambda client: client.get(broker.store.key("django-task", id)))
    return None if text is None else msgspec.json.decode(encoder.from_stored(text), type=Record)


def _moment(seconds: float | None) -> datetime | None:
    if seconds is None:
        return None
    moment = datetime.fromtimestamp(seconds, UTC)
    return moment if settings.USE_TZ else timezone.make_naive(moment)
