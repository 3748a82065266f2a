"""Starting a run: as a row at once, or through a job where a transaction, a schedule or a parent sends one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from dramatiq import Message

from jobs.client.actor import Actor
from jobs.client.sender import Send
from jobs.core import envelope
from jobs.core.errors import ConfigError, InvalidJob
from jobs.core.functions import accepts, signature_of
from jobs.core.job import running_job
from jobs.core.outcomes import Reject
from jobs.core.queues import WorkQueue
from jobs.core.runs import OPTION, check_name, mark_of
from jobs.middleware.steps import Steps

if TYPE_CHECKING:
    from jobs.app.broker import Broker


class Starter(Actor[..., Any]):
    """A workflow's actor. It has the function's parameters but for the flow, and its job starts a run of its own id."""

    def __init__(self, fn: Callable[..., Any], *, retention: float, **details: Any) -> None:
        @functools.wraps(fn)
        def begin(*args: Any, **kwargs: Any) -> None:
            self._begin()

        signature = signature_of(fn)
        begin.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])  # type: ignore[attr-defined]
        self.definition, self.retention = fn, retention
        super().__init__(begin, **details)

    def checked(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], options: dict[str, Any]
    ) -> Message[Any]:
        message = self.message_with_options(args=tuple(args), kwargs=dict(kwargs), **options)
        if not accepts(self.definition, None, *args, **kwargs):
            raise InvalidJob(f"{self.actor_name}: an argument is missing. It takes {signature_of(self.fn)}.")
        return message

    def store(self, send: Send) -> None:
        """Make the run in the broker's place."""
        try:
            self._create(send.message.message_id, send.outgoing.body, None, InvalidJob)
        except BaseException:
            self.broker.sender.finish(send, None, "failed")
            raise
        self.broker.sender.finish(send, None, "diverted")

    def _begin(self) -> None:
        if (job := running_job()) is None or job.actor is not self:
            raise ConfigError(f"{self.actor_name} is a workflow. Start it with .start(...).")
        id, parent = check_name(job.id, "a run", Reject), mark_of(job.message)
        stored = None if parent is None else msgspec.json.encode(parent).decode()
        made = self._create(id, envelope.encode(job.message), stored, Reject)
        if parent is not None:
            from jobs.workflows.durable.operating import adopt

            if not made and not adopt(self.broker.database, id, parent):
                raise Reject(f"The id {id!r} belongs to another run.")
            job.state[OPTION] = "started"  # The step ends with the child, and not with this job.

    def _create(self, id: str, body: bytes, parent: str | None, refusal: type[Exception]) -> bool:
        """False if this workflow has a run of that id."""
        check_database(self.broker, [self])
        from jobs.database import runs

        steps: Steps = self.broker.find(Steps)
        made = steps.create(runs.Start(id, self.actor_name, self.queue_name, body, parent))
        other = None if made else runs.find(self.broker.database, id)
        if other is not None and self.broker.actor_named(other.workflow) is not self:
            raise refusal(
                f"The id {id!r} belongs to a run of {other.workflow}. All workflows share their ids."
            )
        return made


def starters(queues: Sequence[WorkQueue]) -> list[Starter]:
    """The workflows that a worker of these queues advances."""
    return [actor for queue in queues for actor in queue.actors if isinstance(actor, Starter)]


def check_database(broker: Broker, workflows: Sequence[Starter]) -> None:
    try:
        if workflows:
            broker.database  # noqa: B018
    except ConfigError as error:
        raise ConfigError(f"{workflows[0].actor_name} is a workflow. {error}") from error
