"""Once a second, each worker process tells Redis that it lives, what it runs and what it has finished."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from contextlib import suppress

from jobs.core.counters import ActorCounts
from jobs.core.errors import RedisUnavailable
from jobs.core.logs import OutageLog
from jobs.core.status import Worker
from jobs.inspection.statistics import Increments
from jobs.redis import heartbeats
from jobs.redis.store import Store
from jobs.worker.protocol import Report

log = logging.getLogger("jobs.worker")


class Heartbeat:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._ended = False
        self._counted: dict[tuple[str, str], ActorCounts] = {}
        self._unsent: Increments | None = None
        self._sequence = 0
        self._outage = OutageLog(
            log, "Plain jobs run, while cron and guarded jobs wait. %s", "Redis is back."
        )

    def beat(self, report: Report, trouble: str | None) -> None:
        """`trouble` is an outage that jobs have met."""
        with self._lock:
            if self._ended:
                return
            try:
                self._beat(report, report.worker)
            except RedisUnavailable as error:
                self._outage.note(error)
            else:
                self._outage.note(trouble)

    def end(self, report: Report) -> None:
        self._ended = True
        with self._lock, suppress(RedisUnavailable):
            self._beat(report, None)

    def _beat(self, report: Report, worker: Worker | None) -> None:
        """Counts that met an outage go again under their old number, as they may have arrived."""
        if self._unsent is not None:
            heartbeats.beat(self._store, report.worker.id, worker, self._sequence, *self._unsent)
        self._unsent, self._sequence = Increments(Counter(), Counter()), self._sequence + 1
        for counted in report.counters:
            key = counted.queue, counted.actor
            if counted != (before := self._counted.get(key) or ActorCounts(*key)):
                self._unsent.add(before, counted)
                self._counted[key] = counted
        heartbeats.beat(self._store, report.worker.id, worker, self._sequence, *self._unsent)
        self._unsent = None
