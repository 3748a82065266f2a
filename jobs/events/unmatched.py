"""Events that a group's worker cannot simply run: they are in the wrong queue, or it has no subscriber for them."""

from __future__ import annotations

import logging
import math
import threading
from typing import Any

import dramatiq

from jobs.backends.base import Deploy
from jobs.client.hooks import Middleware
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

    def applies_to(self, actor: dramatiq.Actor[Any, Any]) -> bool:
        queue = self.broker.queues[actor.queue_name]
        return isinstance(queue, Group) and bool(queue.partitions)

    def wants(self, job: Job) -> bool:
        return isinstance(job.queue, Group) and (job.actor is None or job.ordering is None)

    def admit(self, job: Job) -> Outcome | None:
        if job.actor is not None:  # Replayed, or published without its slot.
            return Defer(0.001, "misrouted")
        assert isinstance(job.queue, Group)
        return self._judge(job.queue, job.args[0]["topic"], job.message.message_timestamp / 1000)

    def _judge(self, group: Group, topic: str, published: float) -> Outcome | None:
        """None lets it wait for a worker that has its subscriber, as any job of an unknown actor does."""
        deploys = self._read().get(group.name, [])
        ours = next((deploy for deploy in deploys if _same(deploy.interests, group.interests)), None)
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


def _same(first: list[Interest], second: list[Interest]) -> bool:
    return {each.name: each.plain() for each in first} == {each.name: each.plain() for each in second}
