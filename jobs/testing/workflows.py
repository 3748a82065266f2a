"""Workflows for the harness: the real advancer, on the test's thread and a SQLite file of its own."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from jobs.app.broker import Broker
from jobs.core.queues import WorkQueue
from jobs.testing.clock import Clock, instant
from jobs.workflows.durable.replay import replay_here
from jobs.workflows.durable.starting import Starter, starters

if TYPE_CHECKING:
    from jobs.workflows.durable.advancer import Advancer


class InlineWorkflows:
    """A test that starts no run pays nothing for it."""

    def __init__(self, broker: Broker, clock: Clock) -> None:
        self._broker, self._clock = broker, clock
        self._served: list[Starter] = []
        self._advancer: Advancer | None = None

    def work(self, queues: list[WorkQueue]) -> bool:
        """Advance the runs that are due. False if there are none."""
        self._served = starters(queues) if self._broker.servers.has_opened_database else []
        if self._served and self._advancer is None:
            from jobs.workflows.durable.advancer import Advancer

            self._advancer = Advancer(self._broker, lambda: self._served, self._clock.later, replay_here)
        return self._advancer is not None and bool(self._served) and self._advancer.work()

    def next_due(self) -> float:
        if self._advancer is None or not self._served:
            return math.inf
        from jobs.database import runs

        moment = runs.next_wake(self._broker.database, self._advancer.names())
        if moment is None:
            return math.inf
        return moment if instant(moment) >= moment else moment + 1e-6
