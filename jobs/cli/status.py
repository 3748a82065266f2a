"""`jobsctl status`: the queues and the workers at a glance."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from jobs import inspection
from jobs.app import loader
from jobs.cli.terminal import console, echo_json, table
from jobs.core.durations import format_duration
from jobs.core.errors import BrokerUnavailable
from jobs.core.logs import printable
from jobs.core.text import plural
from jobs.inspection import QueueStatus, Snapshot, Worker, diagnosis

_REFRESH = 1.0


@click.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print JSON. With --watch, one line each time.")
@click.option("--watch", is_flag=True, help="Look again every second, until Ctrl-C.")
def command(as_json: bool, watch: bool) -> None:
    """Show the queues, the delayed jobs and the workers."""
    loader.load(discover=False)
    looks = _looks() if watch else iter([inspection.snapshot()])
    screen = console()
    with suppress(KeyboardInterrupt):
        if as_json:
            for look in looks:
                echo_json({"error": look} if isinstance(look, str) else look)
        elif watch and screen.is_terminal:
            with Live(console=screen, auto_refresh=False) as live:
                for look in looks:
                    live.update(_page(look), refresh=True)
        else:
            for look in looks:
                screen.print(_page(look), *([""] if watch else []))


def _looks() -> Iterator[Snapshot | str]:
    """Watching outlasts an outage."""
    while True:
        try:
            yield inspection.snapshot()
        except BrokerUnavailable as error:
            yield str(error)
        time.sleep(_REFRESH)


def _page(look: Snapshot | str) -> RenderableType:
    if isinstance(look, str):
        return Text(printable(look))
    queue_headers = ["Queue", ">Ready", ">Running", ">Dead", ">Wait", ">In/s", ">Out/s", ">Errors/s", "Notes"]
    worker_headers = ["Worker", ">Busy", ">Memory", ">Up", "Queues"]
    parts: list[RenderableType] = [
        table(queue_headers, map(_queue_row, look.queues)) if look.queues else "No queues yet.",
        f"\nDelayed jobs: {look.delayed:,}" + (f", and {look.parked:,} parked\n" if look.parked else "\n"),
    ]
    if look.database_error:
        parts.append(Text(printable(f"Held jobs and workflow runs are unknown. {look.database_error}\n")))
    parts += [Text(printable(f"{diagnosis.stuck(each).text}\n")) for each in look.stuck_runs or ()]
    if look.workers:
        parts.append(table(worker_headers, map(_worker_row, look.workers)))
    elif look.workers is None:
        parts.append(Text(printable(f"Workers, and figures shown as ?, are unknown. {look.redis_error}")))
    elif any(queue.consumers for queue in look.queues):
        parts.append("Workers are unknown: queues have consumers, but Redis has no heartbeat.")
    else:
        parts.append("No workers are running.")
    return Group(*parts)


def _queue_row(queue: QueueStatus) -> list[str]:
    counts = ["?" if n is None else f"{n:,}" for n in (queue.shown_ready, queue.running, queue.dead)]
    rates = [queue.produced_rate, queue.delivered_rate, queue.error_rate]
    return [
        queue.name,
        *counts,
        "?" if queue.shown_wait is None else format_duration(queue.shown_wait),
        *("?" if rate is None else f"{rate:,.{1 if 0 < rate < 10 else 0}f}" for rate in rates),
        ", ".join(_notes(queue)),
    ]


def _notes(queue: QueueStatus) -> Iterator[str]:
    if queue.paused:
        yield "paused"
    if queue.workers == 0:
        yield "no heartbeat" if queue.consumers else "no worker"
    if queue.prefetched:
        yield f"{queue.prefetched:,} prefetched"
    if queue.throttled:
        yield f"{queue.throttled:,} throttled"
    if queue.held:
        yield f"{queue.held:,} held"
    if queue.partitions:
        yield plural(len(queue.partitions), "partition")
    for index in queue.hot_partitions:
        yield f"hot partition {index} ({queue.partitions[index]:,} ready)"


def _worker_row(worker: Worker) -> list[str]:
    return [
        f"{worker.host}:{worker.pid}" + (" (draining)" if worker.draining else ""),
        f"{worker.busy}/{worker.threads}" + (f" + {worker.busy_tasks} async" if worker.busy_tasks else ""),
        f"{worker.memory / 2**20:,.0f} MB",
        format_duration(max(worker.seen_at - worker.started_at, 0)),
        ", ".join(worker.queues),
    ]
