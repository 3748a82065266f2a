"""The one reading of RabbitMQ and Redis that every tab is served from."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from jobs import inspection
from jobs.app.runtime import get_broker
from jobs.autoscale import journal
from jobs.core.errors import Error, RedisUnavailable
from jobs.dashboard import figures
from jobs.dashboard.refresher import Refresher
from jobs.inspection import Snapshot
from jobs.middleware.cron import schedules
from jobs.redis.breakers import open_breakers

_WAIT = 0.25  # For a first reading. After that, the page gets the last one, with its age.
_RATE_SECONDS = 6
_BACKGROUND_SECONDS = 3
_PATTERN_SECONDS = 15
_TRENDS = ("produced_rate", "delivered", "ready", "delivered_rate")
_TREND_SECONDS = 90
_MOST_BREAKERS = 100
_EFFECTS = {
    "RabbitMQ": "Jobs cannot be sent or started, and stored ones are kept.",
    "Redis": "Plain jobs keep running and guarded ones wait. Workers, rates and charts are unknown.",
}


class Sampler:
    def __init__(self) -> None:
        self._live: dict[str, Any] = {"at": None, "outages": [], "queues": []}
        self._snapshot: Snapshot | None = None
        self._recent: deque[Snapshot] = deque()
        self._totals: deque[tuple[float, figures.Row]] = deque()
        self._background: dict[str, Any] = {}
        self._background_at = 0.0
        self._patterns: dict[str, list[str]] = {}
        self._patterns_due = 0.0
        self._subscribed: set[str] = set()
        self.refresher = Refresher("figures", self._refresh, patience=2)

    def live(self) -> dict[str, Any]:
        self.refresher.look(_WAIT)
        return self._live

    def snapshot(self) -> Snapshot | None:
        """None while RabbitMQ is down."""
        self.refresher.look(_WAIT)
        return self._snapshot

    def _refresh(self) -> None:
        try:
            snapshot = self._snapshot = inspection.snapshot()
        except Error as error:
            self._snapshot = None
            live = self._without_broker(str(error))
        else:
            live = self._from(snapshot)
        totals = figures.totals(live["queues"], self._snapshot)
        self._live = live | self._background | self._with_trends(totals) | {"at": time.time()}

    def _from(self, snapshot: Snapshot) -> dict[str, Any]:
        self._recent.append(snapshot)
        while len(self._recent) > 2 and self._recent[0].at < snapshot.at - _RATE_SECONDS:
            self._recent.popleft()
        earlier = self._recent[0]
        self._read_background(snapshot)
        workers = snapshot.workers and figures.worker_rows(snapshot.workers, earlier.workers or [])
        return {
            "outages": _outages(Redis=snapshot.redis_error),
            "queues": figures.queue_rows(snapshot, earlier, self._patterns_of(snapshot)),
            "workers": workers,
        }

    def _without_broker(self, error: str) -> dict[str, Any]:
        self._read_background(None)
        workers, redis_error = None, None
        try:
            running = inspection.workers()
            workers = figures.worker_rows(running, running)
        except RedisUnavailable as failure:
            redis_error = str(failure)
        queues = [figures.unknown(row) for row in self._live["queues"]]
        return {"outages": _outages(RabbitMQ=error, Redis=redis_error), "queues": queues, "workers": workers}

    def _read_background(self, snapshot: Snapshot | None) -> None:
        """What changes slowly. A part that cannot be read is unknown, and the outage is shown elsewhere."""
        if time.monotonic() < self._background_at + _BACKGROUND_SECONDS:
            return
        broker = get_broker()
        self._background = {
            "findings": snapshot and _attempt(lambda: inspection.diagnose(snapshot)),
            "breakers": _attempt(lambda: open_breakers(broker.store)[:_MOST_BREAKERS]),
            "schedules": _attempt(lambda: schedules(broker)),
            "decisions": _attempt(lambda: journal.recent(broker.store)),
        }
        self._background_at = time.monotonic()

    def _patterns_of(self, snapshot: Snapshot) -> dict[str, list[str]]:
        """The topics of each group and broadcast. They are slow to read."""
        subscribed = {queue.name for queue in snapshot.queues if figures.kind_of(queue.name) != "direct"}
        if subscribed and (subscribed != self._subscribed or time.monotonic() > self._patterns_due):
            with suppress(Error):
                self._patterns = {
                    name: sorted({topic for one in deploys[-1].interests for topic in one.patterns})
                    for name, deploys in get_broker().backend.deploys().items()
                }
                self._subscribed, self._patterns_due = subscribed, time.monotonic() + _PATTERN_SECONDS
        return self._patterns

    def _with_trends(self, totals: figures.Row) -> dict[str, Any]:
        now = time.monotonic()
        self._totals.append((now, totals))
        while self._totals[0][0] < now - _TREND_SECONDS:
            self._totals.popleft()
        if totals["produced"] is not None:
            # A job that a worker has taken is in no count until its next heartbeat. The counter must not dip.
            lately = [then["produced"] or 0 for at, then in self._totals if at > now - _RATE_SECONDS]
            totals = totals | {"produced": max(lately)}
        return {
            "totals": totals,
            "trends": {name: [then[name] for _, then in self._totals] for name in _TRENDS},
        }


def _attempt(read: Callable[[], object]) -> object:
    try:
        return read()
    except Error:
        return None


def _outages(**errors: str | None) -> list[dict[str, str]]:
    return [
        {"server": name, "effect": _EFFECTS[name], "error": error} for name, error in errors.items() if error
    ]
