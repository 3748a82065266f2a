"""A job that came as a reference: loading its payload, and what its outcome means for that."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from jobs.backends.base import Delivery
from jobs.core import background, references
from jobs.core.errors import InvalidJob
from jobs.core.job import Job
from jobs.core.outcomes import REPEATED, Dead, Done, Outcome
from jobs.core.queues import EventQueue, Group, WorkQueue
from jobs.execution import judging
from jobs.payloads.files import SETTING, StoreUnavailable

if TYPE_CHECKING:
    from jobs.app.broker import Broker

log = logging.getLogger("jobs.job")

_REST = 5.0


def load(job: Job) -> Outcome | None:
    """Give the job its real arguments, or say why it is not to run. Raises StoreUnavailable or PayloadMissing."""
    queue, payload = job.queue, job.plan.broker.payloads.read(job.delivery.body)
    if isinstance(queue, Group) and any(each.where_body for each in queue.interests):
        queue.follow_deploys()
    try:
        summary, whole = queue.decode(job.delivery.body, {}), queue.decode(payload, {})
    except InvalidJob as error:
        return Dead("malformed", str(error))
    if summary is None or whole is None:
        return Done("filtered")
    if whole.message_id != summary.message_id:
        return Dead("malformed", "The message refers to the payload of another.")
    if whole.actor_name != summary.actor_name:  # Only another deploy's filter accepts its body.
        return judging.await_actor(job)
    job.fill(payload, whole, whole.options.keys() - summary.options.keys())
    return None


def drop(broker: Broker, queue: WorkQueue, delivery: Delivery) -> None:
    """Complete an event that its queue filters out. It does not block."""
    if (reference := references.read(delivery.body)) is None or _has_no_store(broker, reference):
        delivery.complete()
        return

    def release() -> None:
        try:
            broker.payloads.claims.release(reference, queue.name)
            delivery.complete()
        except StoreUnavailable:
            if delivery.live:
                background.later(_REST, release)

    background.later(0, release)


def settle(job: Job, outcome: Outcome) -> None:
    """The last step before the ack. A delivery that the broker has taken back leaves it to the next."""
    payloads, reference = job.plan.broker.payloads, job.reference
    if reference is None or outcome is REPEATED or not job.delivery.live:
        return
    if isinstance(outcome, Done | Dead) and _has_no_store(job.plan.broker, reference):
        return
    if isinstance(outcome, Done):
        payloads.claims.release(reference, job.queue.name)
    elif isinstance(outcome, Dead):
        payloads.claims.keep(reference, job.queue.name, dead=True)
    elif isinstance(job.queue, EventQueue) and job.payload is not None:
        payloads.claims.keep(reference, job.queue.name)  # Its publisher may not have known of this queue.


def _has_no_store(broker: Broker, reference: references.Reference) -> bool:
    if not broker.payloads.enabled:
        log.warning("The payload %s is left behind, as this process has no %s.", reference.name, SETTING)
    return not broker.payloads.enabled
