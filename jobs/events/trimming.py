"""A group's `max_length`. No publisher may wait for a subscriber, so the group's own workers enforce it."""

from __future__ import annotations

from jobs.client.hooks import Middleware
from jobs.client.queue_limits import read_limits
from jobs.core.errors import ConfigError
from jobs.core.queues import EventQueue, Group, WorkQueue
from jobs.execution.overflow import evict
from jobs.redis.leases import Lease

_AT_ONCE = 1_000


class Trimming(Middleware):
    def check_queue(self, queue: WorkQueue) -> None:
        if isinstance(queue, EventQueue):
            check_limits(queue, ordered=queue.ordered)

    def each_second(self, draining: bool) -> None:
        for queue in () if draining else list(self.broker.queues.values()):
            if isinstance(queue, Group) and "max_length" in queue.options:
                self._trim(queue, queue.options["max_length"])

    def _trim(self, group: Group, most: int) -> None:
        """Processes take turns, or each would remove the same excess. A turn lasts until the counts show it."""
        store, backend = self.broker.store, self.broker.backend

        def excess() -> int:
            (depth,) = backend.depths([group])
            return max(depth.ready - most, 0) if depth else 0

        turn = Lease(store, store.key("trimming", group.name), f"trimming {group.name}")
        if not excess() or turn.take() != turn.token:
            return
        turn.keep()
        try:
            left, why = excess(), f"The group was past its max_length of {most:,}."
            while left > 0:
                with backend.take(group, min(left, _AT_ONCE)) as oldest:
                    evicted = evict(self.broker, group, oldest, why)
                left = evicted and min(left - evicted, excess())
        finally:
            turn.release(turn.renewal, max(round(backend.count_lag * 1000), 1))


def check_limits(queue: EventQueue, *, ordered: bool) -> None:
    if (limits := read_limits(queue.options)) is None:
        return
    if ordered or not isinstance(queue, Group):
        raise ConfigError(
            f"{queue.name}: only an unordered group takes a limit. Use max_age= to shed events."
        )
    if limits.pace is not None or limits.when_full != "drop_oldest":
        raise ConfigError(
            f"{queue.name}: a group never holds up a publisher, so its only limit is max_length with "
            'when_full="drop_oldest". To slow its subscribers, use rate_limit=.'
        )
