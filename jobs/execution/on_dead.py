"""`on_dead`: the job that tells the application of a dead letter, whatever its reason."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from dramatiq import Message

from jobs.core.dead_letter import Story
from jobs.core.envelope import new_id
from jobs.core.errors import InvalidJob
from jobs.core.job import Job, running_job

# Marks the hook's job, and all that follows from it. Their deaths call no hook, so there is no loop.
MARK = "after_death_of"
_MARK_HEADER = "x-jobs-after-death"  # For a worker that cannot read the body.


@dataclass(frozen=True, kw_only=True)
class DeadJob:
    """What an `on_dead` actor gets. The arguments are JSON values, or None if they are unreadable or too large."""

    id: str
    queue: str
    actor: str | None
    reason: str
    error: str
    traceback: str
    attempts: int
    args: list[Any] | None = None
    kwargs: dict[str, Any] | None = None


def hook_of(job: Job) -> str | None:
    if MARK in job.options or _MARK_HEADER in job.delivery.headers:
        return None
    names = job.options.get("on_dead"), job.plan.options.get("on_dead"), job.plan.broker.settings.on_dead
    return next((name for name in names if name and isinstance(name, str)), None)


def notify(job: Job, hook: str, story: Story) -> None:
    """Send the hook's job, as a follow-up."""
    broker = job.plan.broker
    told = {field.name: getattr(story, field.name, None) for field in fields(DeadJob)}
    queue = actor.queue_name if (actor := broker.actor_named(hook)) else "default"
    bare = Message[Any](queue, hook, (told,), {}, {MARK: job.id}, new_id(), int(broker.clock() * 1000))

    def send(args: object = None, kwargs: object = None) -> None:
        outgoing = broker.outgoing(bare.copy(args=({**told, "args": args, "kwargs": kwargs},)))
        broker.sender.send(outgoing)
        outgoing.outgoing.headers = {**(outgoing.outgoing.headers or {}), _MARK_HEADER: 1}

    try:
        try:
            readable = job.actor_name and (job.reference is None or job.payload is not None)
            send(*job.shown_arguments) if readable else send()
        except InvalidJob:
            send()
    except Exception as error:
        broker.bury(bare, error)


def pass_on_mark(options: dict[str, Any]) -> None:
    if (job := running_job()) is not None:
        options.update(kept_mark(job.options))


def kept_mark(options: dict[str, Any]) -> dict[str, Any]:
    return {MARK: options[MARK]} if MARK in options else {}
