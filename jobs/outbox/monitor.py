"""The relay's metrics."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from jobs.outbox.relay import Relay


class RelayMetrics(Collector):
    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily(
            "jobs_outbox_relayed", "Rows that this relay published", self._relay.relayed
        )
        yield CounterMetricFamily(
            "jobs_outbox_dropped", "Rows that gave way to an equal job or a full queue", self._relay.dropped
        )
        if (backlog := self._relay.backlog) is not None:  # What cannot be read is absent, and never zero.
            yield GaugeMetricFamily("jobs_outbox_backlog", "Rows not yet published", backlog.rows)
            yield GaugeMetricFamily("jobs_outbox_unsendable", "Rows that were refused", backlog.unsendable)
            yield GaugeMetricFamily(
                "jobs_outbox_oldest_age_seconds", "The oldest row's age", backlog.oldest_age
            )
