"""Events that a group's worker cannot simply run: they are in the wrong queue, or only another deploy wants them."""

from __future__ import annotations

import logging
import math
import threading
from functools import partial
from typing import Any

import dramatiq

from jobs.backends.base import Deploy
from jobs.client.hooks import Middleware
from jobs.core.events import envelope
from jobs.core.events.interest import Interest
from jobs.core.job import Job
from jobs.core.outcomes import Dead, Defer, Done, Outcome
from jobs.core.queues import Group

log = logging.getLogger("jobs.events")
_FRESH = 5.0  # Seconds for which a reading of the deploys serves.


class UnmatchedEvents(Middleware):
    without_actor = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._deploys: dict[str, list[Deploy]] = {}
        self._warned: set[str] = set()
        self.reset()

    def reset(self) -> None:
        self._read_at = -math.inf

    def after_declare_actor(self, broker: dramatiq.Broker, actor: dramatiq.Actor[Any, Any]) -> None:
        if isinstance(queue := self.broker.queues.get(actor.queue_name), Group):
            queue.wanted_elsewhere = partial(self._may_be_wanted, queue)
            queue.follow_deploys = self._follow

    def applies_to(self, actor: dramatiq.Actor[Any, Any]) -> bool:
        queue = self.broker.queues[actor.queue_name]
        return isinstance(queue, Group) and bool(queue.partitions)

    def wants(self, job: Job) -> bool:
        return isinstance(job.queue, Group) and (job.actor is None or job.ordering is None)

    def admit(self, job: Job) -> Outcome | None:
        if job.actor is not None:  # Replayed, or published without its slot.
            return Defer(0.001, "misrouted")
        assert isinstance(job.queue, Group)
        topic = job.args[0]["topic"]
        if any(each.covers(topic) for each in job.queue.interests):
            wanted = self._is_wanted(job.queue, envelope.decode(job.delivery.body), self._follow())
            return None if wanted else Done("filtered")
        return self._judge(job.queue, topic, job.message.message_timestamp / 1000)

    def _may_be_wanted(self, group: Group, event: envelope.Envelope) -> bool:
        """On the I/O thread, so that an event which nobody wants takes no other."""
        deploys = self.broker.backend.known_deploys
        return deploys is None or self._is_wanted(group, event, deploys)

    def _is_wanted(self, group: Group, event: envelope.Envelope, deploys: dict[str, list[Deploy]]) -> bool:
        """Whether a later deploy's filter accepts an event that ours refuses.

        If ours has been declared again since, that is a restart or a rollback, and only time tells which.
        """
        known = deploys.get(group.name, [])
        ours = _find(known, group)
        recently = self.broker.clock() - self.broker.settings.unknown_actor_wait
        return any(
            each.covers(event.topic) and each.accepts(event)
            for other in known
            if ours is None or other.last > ours.last or (other.first > ours.first and other.last > recently)
            for each in other.interests
        )

    def _follow(self) -> dict[str, list[Deploy]]:
        with self._lock:
            known = self.broker.backend.known_deploys
            return self.broker.backend.follow_deploys() if known is None else known

    def _judge(self, group: Group, topic: str, published: float) -> Outcome | None:
        """None lets it wait for a worker that has its subscriber, as any job of an unknown actor does."""
        deploys = self._read().get(group.name, [])
        ours = _find(deploys, group)
        takers = [(old, each) for old in deploys for each in old.interests if each.covers(topic)]
        if ours is None:
            return None
        if not takers:  # A subscription is made just before it is recorded.
            pruned = self._read_at > published + _FRESH
            return Dead("unknown_actor", f"The group no longer subscribes to {topic}.") if pruned else None
        here = {each.name for each in group.interests}
        # Only what an earlier deploy wanted is skipped. After a rollback, the earlier one is the later one.
        if not all(
            old.first < ours.first and old.last < ours.last and each.name in here for old, each in takers
        ):
            return None
        if group.name not in self._warned:
            self._warned.add(group.name)
            log.warning(
                "%s skips %s, which an earlier deploy subscribed to. See: jobsctl topology", group.name, topic
            )
        return Done("stale")

    def _read(self) -> dict[str, list[Deploy]]:
        with self._lock:
            if (now := self.broker.clock()) - self._read_at > _FRESH:
                self._deploys = self.broker.backend.deploys()
                self._read_at = now
            return self._deploys


def _find(deploys: list[Deploy], group: Group) -> Deploy | None:
    return next((deploy for deploy in reversed(deploys) if _same(deploy.interests, group.interests)), None)


def _same(first: list[Interest], second: list[Interest]) -> bool:
    return {each.name: each.plain() for each in first} == {each.name: each.plain() for each in second}
