"""The prefetch window of each source. All of it lives on the I/O thread."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from jobs.backends.base import Delivery, Source
from jobs.core.job import Job
from jobs.core.queues import WorkQueue
from jobs.execution.executor import Executor
from jobs.execution.ordering import OrderedJobs
from jobs.worker.budget import Budget
from jobs.worker.pools import Pool

if TYPE_CHECKING:
    from jobs.worker.held.mover import Mover

WIDEST = 1_000
_LOOKAHEAD = 0.1  # Seconds of work to have at hand.
_MOST_BYTES = 64 * 2**20
_FIRST_WINDOW = 100
_MOST_HELD = 20_000
_PARTITION_WINDOW = 256
_WIDEN_AFTER = 10.0


def window_for(slots: int, duration: float, size: float, sharing: int) -> int:
    """The prefetch for jobs that take `duration` seconds and `size` bytes, when several queues have work."""
    ahead = min(slots * _LOOKAHEAD / max(duration, 1e-6), _MOST_BYTES / max(size, 1))
    return max(1, math.ceil(min(slots + int(ahead), max(WIDEST, 2 * slots), 65_535) / max(sharing, 1)))


class Window:
    def __init__(self, queue: WorkQueue, source: Source, executor: Executor, pool: Pool) -> None:
        self.queue = queue
        self.source = source
        self.pool = pool  # Where its latest job went.
        self.received = 0
        self.consumer = executor.broker.backend.consume(queue, source, self._receive)
        self.start: Callable[[Job], Pool]
        self.budget: Budget
        self._executor = executor
        self._size = 0.0
        self._overflowed = False

    def _receive(self, delivery: Delivery) -> None:
        size, budget = len(delivery.body), self.budget
        self.received += 1
        self._size += (size - self._size) / min(self.received, 16)
        if (budget.spent > budget.limit or self._overflowed) and self._refuse(delivery):
            return
        budget.spent += size
        if (job := self._executor.receive(self.queue, delivery)) is not None:
            job.received = time.monotonic()
            self._accept(job)

    def _accept(self, job: Job) -> None:
        raise NotImplementedError

    def _refuse(self, delivery: Delivery) -> bool:
        """Turn it away if there is no room. A window counts jobs, and these may be larger than the last were."""
        raise NotImplementedError


class AdaptiveWindow(Window):
    """A window that follows the duration of the jobs."""

    _changed = 0.0
    _received_then = 0
    _received_last = 0
    _worked = -math.inf
    _mover: Mover | None = None
    _plain_share = 1.0  # Of the latest jobs, those that needed a thread and did not go to the database.

    @property
    def is_moving(self) -> bool:
        return self._plain_share < 0.05

    def move_with(self, mover: Mover | None) -> None:
        if mover is not None:
            self._mover = mover
            self._plain_share = 0.0 if set(map(mover.wants, self.queue.actors)) == {True} else 1.0

    def has_work(self, now: float) -> bool:
        """Within the last second. A glance would flicker, and each new window sends some jobs round again."""
        if self.consumer.held or self.received != self._received_last:
            self._received_last, self._worked = self.received, now
        return now - self._worked < 1

    def steer(self, now: float, duration: float, sharing: int) -> None:
        consumer, pool = self.consumer, self.pool
        if consumer.window and not consumer.settled:
            return
        wanted = window_for(pool.size, duration, self._size, sharing)
        if duration > 1:  # Whatever finds no free slot is better off with another worker.
            wanted = min(wanted, max(pool.free, 1))
        if self._mover is not None:
            widest = min(WIDEST, _MOST_BYTES / max(self._size, 1))
            wanted = max(wanted, int(min(wanted / max(self._plain_share, 1 / WIDEST), widest)))
        if not self.received:
            wanted = min(wanted, _FIRST_WINDOW)
        starved = pool.free > 0 and consumer.held < _MOST_HELD and consumer.full
        starved = starved and not self.budget.exceeds(0.125)  # More would only wait to be completed too.
        # Quick jobs are acked before a tick sees them, so a whole window used up also counts as busy.
        busy = consumer.held > 0 or self.received - self._received_then >= consumer.window
        usable = pool.free + len(pool.waiting) > 0 or self._plain_share < 0.5
        too_narrow = wanted >= 2 * consumer.window and busy and usable
        too_wide = consumer.window >= 2 * max(wanted, pool.size) and now - self._changed > 1
        if not consumer.window or starved or too_wide or (too_narrow and now - self._changed > 0.1):
            self._changed, self._received_then = now, self.received
            consumer.take(wanted)

    def stop(self) -> None:
        self.consumer.take(0)

    def _accept(self, job: Job) -> None:
        if self._mover is not None:
            moved = self._mover.wants(job.actor)
            self._plain_share += (1 - moved - self._plain_share) / 32
            if moved:
                self._mover.put(job)
                return
        self.pool = self.start(job)

    def _refuse(self, delivery: Delivery) -> bool:
        if full := self.budget.exceeds(1):
            self.stop()
            delivery.release()
        return full


class FixedWindow(Window):
    """The window of a partition or a private queue, whose jobs stay unacked until they are finished.

    A cancel would let the next consumer in while we still hold earlier jobs. So the window is changed or given
    up only by handing everything back, at a moment when none of its jobs runs.
    """

    ordering: OrderedJobs
    _opened = 0.0
    _fitted = math.inf  # How many jobs there was room for, when it last overflowed.

    def steer(self, wanted: bool, mine: bool, share: float, take_back: Callable[[OrderedJobs], None]) -> None:
        """`mine` is false if another process should have it, and `share` is its part of the budget."""
        consumer, ordering, now = self.consumer, self.ordering, time.monotonic()
        widest = max(_PARTITION_WINDOW, WIDEST // max(self.queue.partitions, 1))
        fitting = max(int(min(widest, share / max(self._size, 1))), 1)
        if not consumer.window:
            if wanted and mine:
                consumer.take(int(min(fitting, self._fitted)))
                self._opened, self._fitted = now, math.inf
            return
        overdue = now - self._executor.broker.settings.longest_hold
        stale = bool(consumer.held) and (ordering.oldest() or math.inf) < overdue
        narrow = fitting >= 4 * consumer.window and now - self._opened > _WIDEN_AFTER
        # Nothing can go back while a job runs. Behind a long one, the other keys go on meanwhile.
        due = (stale or narrow or not mine) and not ordering.runs_since(overdue)
        if not wanted or consumer.revoked:
            ordering.closing = True
        ordering.pause(due)
        if due or ordering.closing:
            take_back(ordering)
        if (due or ordering.closing or self._overflowed) and ordering.close_if_idle():
            consumer.leave()
            ordering.reopen()
            self._overflowed = False

    def _accept(self, job: Job) -> None:
        if job.delivery.live:
            self.ordering.add(job)

    def _refuse(self, delivery: Delivery) -> bool:
        """It and all after it are forgotten. They stay unacked, and go back in order with the rest."""
        if not self._overflowed and self.budget.exceeds(1) and (held := len(self.ordering.jobs())):
            self._overflowed, self._fitted = True, held
        return self._overflowed
