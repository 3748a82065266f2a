"""What the page shows of a snapshot: each queue's pattern and state, the rates, and the totals."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from jobs.core.queues import BROADCAST, GROUP
from jobs.inspection import QueueStatus, Snapshot, Worker

BACKED_UP_SECONDS = 10
_FEW_JOBS = 10
_RATES = ("produced_rate", "delivered_rate", "error_rate")

Row = dict[str, Any]


def kind_of(queue: str) -> str:
    return "group" if queue.startswith(GROUP) else "broadcast" if queue.startswith(BROADCAST) else "direct"


def state_of(queue: QueueStatus) -> str:
    if queue.paused:
        return "paused"
    if not queue.ready:
        return "flowing" if queue.running or queue.delivered_rate else "idle"
    if not queue.consumers and not queue.workers:
        return "unserved"
    waits_long = (queue.wait or 0) >= BACKED_UP_SECONDS
    drains_slowly = queue.ready >= max((queue.delivered_rate or 0) * BACKED_UP_SECONDS, _FEW_JOBS)
    return "backed_up" if waits_long or drains_slowly else "flowing"


def delivered(queue: QueueStatus) -> int | None:
    return None if queue.outcomes is None else queue.outcomes["done"] + queue.outcomes["dead"]


def queue_rows(snapshot: Snapshot, earlier: Snapshot, patterns: Mapping[str, list[str]]) -> list[Row]:
    before = {queue.name: queue.outcomes for queue in earlier.queues}

    def row(queue: QueueStatus) -> Row:
        return msgspec.structs.asdict(queue) | {
            "kind": kind_of(queue.name),
            "state": state_of(queue),
            "patterns": patterns.get(queue.name, []),
            "delivered": delivered(queue),
            "dead_rate": _rate(
                "dead", queue.outcomes or {}, before.get(queue.name), snapshot.at - earlier.at
            ),
        }

    return [row(queue) for queue in sorted(snapshot.queues, key=lambda queue: queue.name)]


def unknown(row: Row) -> Row:
    """A queue while RabbitMQ cannot be reached: its name is still known, and its figures are not."""
    kept = {name: row[name] for name in ("name", "kind", "patterns", "paused")}
    return dict.fromkeys(row) | kept | {"state": "unknown", "partitions": [], "hot_partitions": []}


def worker_rows(workers: Sequence[Worker], earlier: Sequence[Worker]) -> list[Row]:
    before = {worker.id: worker for worker in earlier}

    def row(worker: Worker) -> Row:
        then = before.get(worker.id)
        finished, span = (
            (then.finished, worker.seen_at - then.seen_at)
            if then
            else ({}, worker.seen_at - worker.started_at)
        )
        rates = {queue: _rate(queue, worker.finished, finished, span) for queue in worker.finished}
        return msgspec.structs.asdict(worker) | {"rates": rates, "rate": sum(rates.values())}

    return [row(worker) for worker in sorted(workers, key=lambda worker: (worker.host, worker.pid))]


def totals(rows: Sequence[Row], snapshot: Snapshot | None) -> Row:
    names = ("ready", "running", "prefetched", "dead", "delivered", *_RATES)
    if snapshot is None:
        return dict.fromkeys((*names, "delayed", "produced"))
    sums = {name: _sum(row[name] for row in rows) for name in names}
    # Senders never touch Redis. But every job is somewhere, so what was produced is the sum of all places.
    places = [sums[name] for name in ("delivered", "ready", "running", "prefetched")]
    produced = None if None in places else _sum([*places, snapshot.delayed, snapshot.parked])
    return sums | {"delayed": snapshot.delayed, "produced": produced}


def _sum(values: Iterable[float | None]) -> float | None:
    """Unknown only if there are values, and all are."""
    given = list(values)
    known = [value for value in given if value is not None]
    return None if given and not known else sum(known)


def _rate(key: str, now: Mapping[str, int], before: Mapping[str, int] | None, span: float) -> float:
    if before is None or span <= 0:
        return 0.0
    return max(now.get(key, 0) - before.get(key, 0), 0) / span
