"""What waiting, wide and long runs cost. Each function gives a table."""

import statistics
import time
from collections.abc import Iterable
from itertools import pairwise

import psutil
import psycopg

import jobs
from benchmarks.held.rig import Rig
from benchmarks.publishing import number, spread, table
from benchmarks.workflows.runs import PROCESSES, ask
from jobs.database import runs
from support import wait_until
from support.app import App

TASKS = """
import jobs

@jobs.actor
def echo(number: int) -> int:
    return number

@jobs.workflow
def sleeper(flow):
    flow.sleep("3d")

@jobs.workflow
def wide(flow, count: int) -> float:
    began = flow.now()
    assert flow.all([echo.message(each) for each in range(count)]) == list(range(count))
    return (flow.now() - began).total_seconds()

@jobs.workflow
def long(flow, count: int) -> float:
    began = flow.now()
    for each in range(count):
        assert flow.run(echo, each) == each
    return (flow.now() - began).total_seconds()
"""
COUNTING = ["shared_preload_libraries=pg_stat_statements"]  # What `idle` needs of PostgreSQL.
_WINDOWS = 9


def idle(rig: Rig, size: float) -> str:
    """Idle workers with no run, and with 100,000 that sleep."""
    count, seconds = int(100_000 * size), max(10 * size, 0.2)
    with rig.app(TASKS) as app:
        sleeper, worker = app.load().sleeper, app.worker(*PROCESSES)
        sleeper.start().cancel()  # So that the workers have imported and connected all that they need.
        rows = [[0, *_idle_load(rig, app, worker.pid, seconds)]]
        body, database = sleeper.message().encode(), jobs.configure().database
        for first in range(0, count, 1000):
            ids = range(first, min(first + 1000, count))
            runs.create(database, [runs.Start(str(id), "sleeper", "default", body, None) for id in ids])
        asleep = "SELECT count(*) FROM jobs_runs WHERE state = 'waiting'"
        wait_until(lambda: ask(app, asleep) == count, 900, interval=1)
        rows.append([f"{count:,}", *_idle_load(rig, app, worker.pid, seconds)])
    costs = ["Workers' CPU, ms a second", "PostgreSQL's CPU", "Statements a second", "Pages read a second"]
    return table(["Sleeping runs", *costs], rows)


def wide(rig: Rig, size: float) -> str:
    """One `flow.all` of 100, 1,000 and 10,000 steps."""
    return _timed(rig, "wide", "Steps in one `flow.all`", {100: 9, 1000: 5, 10_000: 3}, size)


def loop(rig: Rig, size: float) -> str:
    """A loop of 10, 100 and 1,000 steps."""
    return _timed(rig, "long", "Steps in a loop", {10: 31, 100: 5, 1000: 3}, size)


def _timed(rig: Rig, name: str, title: str, repeats: dict[int, int], size: float) -> str:
    """One run at a time, which reads the clock itself before its first step and after its last."""
    costs = {}
    with rig.app(TASKS) as app:
        workflow = getattr(app.load(), name)
        app.worker(*PROCESSES)
        workflow.start(100).result("5m")
        for steps, times in repeats.items():
            count = max(int(steps * size), 1)
            costs[count] = (
                statistics.median(workflow.start(count).result("10m") for _ in range(times)) / count
            )
    base = costs[min(costs)]
    return table(
        [title, "Seconds", "A step, in ms", "Against the first row"],
        [
            [f"{count:,}", number(cost * count), number(cost * 1000), f"{cost / base:.2f}x"]
            for count, cost in costs.items()
        ],
    )


def _idle_load(rig: Rig, app: App, worker: int, seconds: float) -> list[str]:
    """The vacuum and the checkpoint that earlier writes call for come first."""
    totals = (
        "SELECT sum(calls)::float, sum(shared_blks_hit + shared_blks_read)::float FROM pg_stat_statements"
    )
    with psycopg.connect(app.env["JOBS_DATABASE_URL"], autocommit=True) as connection:
        for statement in (
            "CREATE EXTENSION IF NOT EXISTS pg_stat_statements",
            "VACUUM ANALYZE",
            "CHECKPOINT",
        ):
            connection.execute(statement)
        time.sleep(2)

        def counters() -> Iterable[float]:
            return _cpu_ms(worker), _cpu_ms(rig.postgres.pid), *connection.execute(totals).fetchone()

        readings = [counters()]
        for _ in range(_WINDOWS):
            time.sleep(seconds)
            readings.append(counters())
    return [
        spread([(after - before) / seconds for before, after in pairwise(column)])
        for column in zip(*readings, strict=True)
    ]


def _cpu_ms(pid: int) -> float:
    """Of a process and its children, living or not."""
    parent = psutil.Process(pid)
    return 1000 * sum(sum(each.cpu_times()[:4]) for each in (parent, *parent.children(recursive=True)))
