"""`order_by`: a job's key picks its partition, and a waiting job keeps its attempts in Redis."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import dramatiq

from jobs.client.hooks import Middleware
from jobs.client.sender import Send
from jobs.core import retry_state
from jobs.core.errors import ConfigError, InvalidJob
from jobs.core.job import Job
from jobs.core.keys import Key
from jobs.core.outcomes import Again, Dead, Defer, Outcome
from jobs.middleware.large_bodies import LargeBodies
from jobs.middleware.scopes import key_of
from jobs.redis import holds

if TYPE_CHECKING:
    from jobs.app.broker import Broker


class Ordering(Middleware):
    actor_options = {"order_by"}
    without_actor = True

    def __init__(self) -> None:
        self._keys: dict[str, Key] = {}

    def after_declare_actor(self, broker: Broker, actor: dramatiq.Actor[Any, Any]) -> None:  # type: ignore[override]
        if (template := actor.options.get("order_by")) is None:
            return
        if actor.priority:
            raise ConfigError(
                f"{actor.actor_name}: order_by runs jobs in the order sent, so it takes no priority."
            )
        self._keys[actor.actor_name] = key_of(template, actor, "order_by")
        broker.queues[actor.queue_name].ordered = True

    def before_send(self, send: Send) -> None:
        options = send.message.options
        if send.actor is not None and (key := self._keys.get(send.actor.actor_name)):
            options["order_key"] = key(*send.arguments)
        if "order_key" in options and options.get("priority"):
            raise InvalidJob(f"{send.message.actor_name}: an ordered job cannot have a priority.")

    def applies_to(self, actor: dramatiq.Actor[Any, Any]) -> bool:
        return bool(self.broker.queues[actor.queue_name].partitions)

    def wants(self, job: Job) -> bool:
        if job.ordering is None:
            return job.actor is not None and job.actor.actor_name in self._keys
        return job.delivery.redelivered or "held" in job.state

    def admit(self, job: Job) -> Outcome | None:
        if job.ordering is None and job.actor is not None and not job.queue.partitions:
            fix = f"Replay it with --to-queue {job.actor.queue_name}."
            return Dead("rejected", f"Its actor is ordered, and {job.queue.name} has no partitions. {fix}")
        if job.ordering is None:  # It was sent without its key. In its partition it at least runs alone.
            if job.reference is not None and (unread := self.broker.find(LargeBodies).admit(job)):
                return unread  # type: ignore[no-any-return]
            job.options["order_key"] = self._keys[job.actor_name](*job.arguments)
            return Defer(0.001, "misrouted")
        if "held" in job.state:
            return None
        if kept := holds.load(self.broker.store, job):
            retry_state.apply(job.message, kept)
            job.attempt = job.options.get("retries", 0) + 1
            if (left := job.options.get("eta", 0) / 1000 - self.broker.clock()) > 0:
                return Defer(left, "held")
        return None

    def commit(self, job: Job, outcome: Outcome) -> None:
        if job.ordering is not None and "eta" in job.options and not isinstance(outcome, Again | Defer):
            holds.delete(self.broker.store, job)
