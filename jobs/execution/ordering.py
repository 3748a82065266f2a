"""Ordering within a partition: one job at a time for each key, and held unacked while they wait."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from jobs.core.background import Later
from jobs.core.job import Job
from jobs.execution.executor import Executor


def order_key_of(job: Job) -> str:
    return "" if job.queue.partitions == 1 else job.options.get("order_key", job.delivery.key)


class OrderedJobs:
    """Each key has a line, whose first job is either started or held. Any thread may call it."""

    def __init__(
        self, executor: Executor, start: Callable[[Job], object], later: Later, *, ordered: bool = True
    ) -> None:
        self.closing = False  # Nothing more starts, and the owner is to hand back what is left.
        self._executor = executor
        self._start = start
        self._later = later
        self._ordered = ordered
        self._lock = threading.Lock()
        self._lines: dict[object, deque[Job]] = {}
        self._started: set[Job] = set()
        self._paused = False
        self._parked: dict[object, None] = {}  # The keys whose first job starts when the pause ends.

    def close_if_idle(self) -> bool:
        """True if no job is started. Then none will be."""
        with self._lock:
            self.closing |= not self._started
            return not self._started

    def oldest(self) -> float | None:
        """When the job that has been here longest was received."""
        with self._lock:
            return min((line[0].received for line in self._lines.values()), default=None)

    def runs_since(self, moment: float) -> bool:
        """Whether a job that started before then is still running."""
        return any(0 < job.started < moment for job in self._started.copy())

    def jobs(self) -> list[Job]:
        with self._lock:
            return [job for line in self._lines.values() for job in line]

    def pause(self, paused: bool) -> None:
        """Start nothing for now. Unlike closing, it can be undone."""
        with self._lock:
            self._paused = paused
            if not paused:
                parked, self._parked = self._parked, {}
                for key in parked:
                    self._advance(key)

    def park(self, job: Job) -> None:
        """It was started, and has been taken back before it began."""
        with self._lock:
            self._started.discard(job)
            self._parked[job.state["line"]] = None

    def add(self, job: Job) -> None:
        job.ordering = self
        job.state["line"] = key = self._key(job)
        with self._lock:
            line = self._lines.setdefault(key, deque())
            line.append(job)
            if len(line) == 1 or not (line[0] in self._started or line[0].delivery.live):
                self._advance(key)

    def finish(self, job: Job) -> None:
        with self._lock:
            self._started.discard(job)
            self._lines[job.state["line"]].popleft()
            self._advance(job.state["line"])

    def hold(self, job: Job, seconds: float | None) -> None:
        """Start it again after `seconds`. With None, it and all behind it go back to the broker."""
        if not job.delivery.live:
            self.finish(job)
            return
        state = job.state.get("retry_state")
        again = None if seconds is None else self._executor.receive(job.queue, job.delivery, state)
        with self._lock:
            self.closing |= again is None
            self._started.discard(job)
            if again is not None:  # A fresh one waits, so that the failed attempt's frames are let go.
                again.ordering, again.received = self, job.received
                again.state |= {"line": job.state["line"], "held": True}
                self._lines[job.state["line"]][0] = again
        if again is not None:
            self._later(seconds or 0, partial(self._resume, again))

    def reopen(self) -> None:
        """Everything has gone back to the broker."""
        with self._lock:
            self._lines.clear()
            self._parked.clear()
            self.closing = self._paused = False

    def _key(self, job: Job) -> object:
        return order_key_of(job) if self._ordered else job

    def _resume(self, held: Job) -> None:
        with self._lock:
            if (line := self._lines.get(held.state["line"])) and line[0] is held:
                self._advance(held.state["line"])

    def _advance(self, key: object) -> None:
        line = self._lines[key]
        self._parked.pop(key, None)
        while line and not line[0].delivery.live:  # The broker sends these again, in order.
            line.popleft()
        if not line:
            del self._lines[key]
        elif self.closing or self._paused:
            self._parked[key] = None
        else:
            self._started.add(line[0])
            self._start(line[0])
