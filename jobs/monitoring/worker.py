"""One worker's metrics and health, from what its processes report to their parent."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from jobs.app.runtime import get_broker
from jobs.app.servers import Servers
from jobs.core.counters import BUCKETS, ActorCounts
from jobs.core.status import Worker
from jobs.monitoring.queues import QueueMetrics
from jobs.monitoring.server import listen

if TYPE_CHECKING:
    from jobs.worker.protocol import Report
    from jobs.worker.supervisor import Child, Supervisor

STUCK_AFTER = 10.0
_BOUNDS = [*map(floatToGoString, BUCKETS), "+Inf"]
# Prometheus cannot see the first increase of a series that starts above zero.
_FROM_ZERO = {"done:": 0, "retried:error": 0, "dead:error": 0}

Labels = tuple[str, ...]


def serve(address: str, supervisor: Supervisor) -> None:
    """Serve from the parent process, which outlives any crash of a job."""
    metrics, checks = WorkerMetrics(), Checks(supervisor)
    supervisor.on_report = metrics.take
    supervisor.on_exit = lambda child: metrics.retire(child, planned=child.replaced or supervisor.stopping)
    queues = QueueMetrics(lambda: _configure(supervisor))
    listen(address, [metrics, queues], health=checks.health, ready=checks.ready)


def _configure(supervisor: Supervisor) -> bool:
    """The parent imports none of the application, so its settings come from a child. False until they have."""
    broker = get_broker()
    if supervisor.settings is not None and not broker.configured:
        broker.use(Servers.real(supervisor.settings))
        broker.configured = True
    return broker.configured


@dataclass
class _Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * len(_BOUNDS))
    seconds: float = 0.0

    def add(self, counts: list[int], seconds: float) -> None:
        self.counts = [a + b for a, b in zip(self.counts, counts, strict=True)]
        self.seconds += seconds


class _Totals:
    def __init__(self) -> None:
        self.outcomes = Counter[Labels]()
        self.runs = defaultdict[Labels, _Histogram](_Histogram)
        self.waits = defaultdict[Labels, _Histogram](_Histogram)
        self.cpu_seconds = 0.0

    def advance(self, before: Report | None, now: Report) -> None:
        """Add what a process has done since its last report."""
        self.cpu_seconds += max(now.cpu_seconds - (before.cpu_seconds if before else 0), 0)
        earlier = {(own.queue, own.actor): own for own in before.counters} if before else {}
        for own in now.counters:
            labels = own.queue, own.actor
            last = earlier.get(labels) or ActorCounts(*labels)
            for key, count in (_FROM_ZERO | own.outcomes).items():
                outcome, _, reason = key.partition(":")
                self.outcomes[*labels, outcome, reason] += count - last.outcomes.get(key, 0)
            self.runs[labels].add(_minus(own.run, last.run), own.run_seconds - last.run_seconds)
            self.waits[labels[:1]].add(_minus(own.wait, last.wait), own.wait_seconds - last.wait_seconds)


def _minus(now: list[int], before: list[int]) -> list[int]:
    return [a - b for a, b in zip(now, before, strict=True)]


class WorkerMetrics(Collector):
    """Counters only ever get differences added, so they never fall. Gauges are sums over the live processes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals = _Totals()
        self._live: dict[int, Report] = {}
        self._exits: Counter[Labels] = Counter({("crash",): 0, ("planned",): 0})

    def take(self, report: Report) -> None:
        with self._lock:
            self._totals.advance(self._live.get(report.worker.pid), report)
            self._live[report.worker.pid] = report

    def retire(self, child: Child, *, planned: bool) -> None:
        with self._lock:
            self._live.pop(child.pid, None)
            self._exits["planned" if planned else "crash",] += child.fork is None

    def collect(self) -> list[Metric]:
        with self._lock:
            return [*self._counters(), *_gauges([each.worker for each in self._live.values()])]

    def _counters(self) -> Iterator[Metric]:
        totals = self._totals
        by_outcome = ["queue", "actor", "outcome", "reason"]
        yield _counter("jobs_outcomes", "Deliveries, by what became of them.", by_outcome, totals.outcomes)
        yield _histogram("jobs_run_seconds", "How long attempts ran.", ["queue", "actor"], totals.runs)
        yield _histogram("jobs_wait_seconds", "Time from being due to starting.", ["queue"], totals.waits)
        yield _counter("jobs_worker_process_exits", "Processes that ended.", ["reason"], self._exits)
        yield CounterMetricFamily("jobs_worker_cpu_seconds", "CPU time of the processes.", totals.cpu_seconds)


def _counter(name: str, meaning: str, labels: list[str], values: Counter[Labels]) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _histogram(name: str, meaning: str, labels: list[str], values: dict[Labels, _Histogram]) -> Metric:
    family = HistogramMetricFamily(name, meaning, labels=labels)
    for key, each in values.items():
        family.add_metric(key, list(zip(_BOUNDS, accumulate(each.counts), strict=True)), each.seconds)
    return family


def _gauges(live: list[Worker]) -> Iterable[Metric]:
    gauges = [
        ("processes", "Processes that are running.", len(live)),
        ("threads", "Threads for jobs.", sum(each.threads for each in live)),
        ("busy_threads", "Threads that are running a job.", sum(each.busy for each in live)),
        ("tasks", "Async jobs that may run at once.", sum(each.tasks for each in live)),
        ("busy_tasks", "Async jobs that are running.", sum(each.busy_tasks for each in live)),
        ("memory_bytes", "Resident memory of the processes.", sum(each.memory for each in live)),
    ]
    return [GaugeMetricFamily(f"jobs_worker_{name}", meaning, value) for name, meaning, value in gauges]


class Checks:
    """Health is what a restart would mend. Readiness is whether jobs are being taken."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def health(self) -> str | None:
        now = time.monotonic()
        if now - self._supervisor.ticked > STUCK_AFTER:
            return "The parent process is stuck."
        for child, report in self._serving():
            if now - child.heard > STUCK_AFTER:
                return f"Process {child.pid} has been silent for {now - child.heard:.0f} s."
            if not report.turning:
                return f"The I/O loop of process {child.pid} is stuck."
        return None

    def ready(self) -> str | None:
        if self._supervisor.stopping:
            return "The worker is draining."
        reports = [report for child, report in self._serving() if child.ready]
        if not reports:
            return "No process is taking jobs yet."
        if not any(report.worker.connected for report in reports):
            name = get_broker().backend.name if _configure(self._supervisor) else "the broker"
            return f"The connection to {name} is down."
        return self.health()

    def _serving(self) -> list[tuple[Child, Report]]:
        """A draining process is left out, so that no probe cuts its jobs short."""
        return [
            (child, report)
            for child in list(self._supervisor.children)
            if (report := child.report) is not None and not child.retiring and not report.worker.draining
        ]
