"""Finding the line of a large job, whose keys are in its payload. It has a thread, so small jobs never wait."""

from __future__ import annotations

import random
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace

from jobs.core import background
from jobs.core.errors import InvalidJob
from jobs.core.job import Job
from jobs.core.outcomes import Defer
from jobs.execution.executor import Executor
from jobs.execution.ordering import order_key_of
from jobs.middleware.holding import Holding
from jobs.payloads.files import StoreUnavailable

LINE = "held_line"  # Where a job's state has it.
_REST = 1.0
_PUT_OFF = 5.0


class LargeJobs:
    """An ordered job also passes through here while an earlier one of its key does."""

    def __init__(
        self, executor: Executor, found: Callable[[Job], object], put_off: Callable[[Job, Defer], object]
    ) -> None:
        self._broker, self._found, self._put_off = executor.broker, found, put_off
        self._holding: Holding = executor.broker.find(Holding)
        self._lock = threading.Lock()
        self._waiting: deque[Job] = deque()
        self._keys = Counter[tuple[str, str] | None]()
        self._arrived = threading.Event()
        self._thread = background.Periodic("large-jobs", self._work, lambda: _REST if self._down else 0)
        self._down = self._started = False

    def take(self, job: Job) -> bool:
        """False if the job need not come this way."""
        if job.reference is None and not self._keys:
            return False
        with self._lock:
            key = _key(job)
            if not (self._must_read(job) or (key and key in self._keys)):
                return False
            self._keys[key] += 1
            self._waiting.append(job)
            if not self._started:
                self._started = bool(self._thread.start())
        self._arrived.set()
        return True

    def _must_read(self, job: Job) -> bool:
        return job.reference is not None and self._holding.has_keys(job)

    def _work(self) -> None:
        """In an outage the ordered jobs stay here, and the others wait in the broker."""
        self._arrived.wait(0 if self._down else None)
        self._arrived.clear()
        self._down, stuck = False, set()
        for job in self._waiting.copy():
            unread = job.delivery.live and self._must_read(job) and not self._find_line(job)
            if job.ordering is not None and (unread or _key(job) in stuck):
                stuck.add(_key(job))
                continue
            if unread:
                self._put_off(job, Defer(_PUT_OFF * random.uniform(0.5, 1.5), "payload"))
            else:
                self._found(job)
            with self._lock:
                self._waiting.remove(job)
                self._keys -= Counter([_key(job)])

    def _find_line(self, job: Job) -> bool:
        """False if the store is down. The job itself stays small."""
        if self._down:
            return False
        try:
            whole = job.queue.decode(self._broker.payloads.read(job.delivery.body), {})
        except StoreUnavailable:
            self._down = True
            return False
        except InvalidJob:  # It shows when the job runs.
            return True
        if whole is not None:
            message = replace(job.message, args=whole.args, kwargs=whole.kwargs)
            order_key = None if job.ordering is None else order_key_of(job)
            job.state[LINE] = self._holding.line_of(
                Job(message, job.delivery, job.queue, job.plan), order_key
            )
        return True


def _key(job: Job) -> tuple[str, str] | None:
    return None if job.ordering is None else (job.queue.name, order_key_of(job))
