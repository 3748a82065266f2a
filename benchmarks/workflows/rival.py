"""Five-step workflows beside DBOS, with two processes each on the same PostgreSQL."""

import statistics
import sys
import time
from collections import defaultdict
from itertools import count as numbers
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

import jobs
from benchmarks.held.rig import Rig
from benchmarks.publishing import number, spread, table
from benchmarks.workflows.runs import PROCESSES, ask
from support import wait_until
from support.app import App

STEPS = 5


class Ours:
    source = "with_jobs.py"
    done = "SELECT count(*) FROM jobs_runs WHERE state = 'done'"

    def __init__(self, app: App, *flags: object) -> None:
        self._tasks = app.load()
        jobs.configure().database.upgrade()
        app.worker(*PROCESSES, *map(str, flags))

    def together(self, count: int) -> None:
        for _ in range(2):
            self._tasks.start.send(count // 2)

    def alone(self, count: int) -> None:
        for _ in range(count):
            self._tasks.five.start(True).result("1m")


class Theirs:
    source = "with_dbos.py"
    done = "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS' AND name LIKE '%five'"

    def __init__(self, app: App, style: str, at_once: int, poll: float = 1.0) -> None:
        self._directory, self._orders = app.directory, numbers()
        for index in range(2):
            app.start(sys.executable, "tasks.py", index, style, at_once, poll)
            app.wait_for("ready", index + 1, timeout=120)

    def together(self, count: int) -> None:
        self._order(f"together {count}")

    def alone(self, count: int) -> None:
        self._order(f"alone {count}")

    def _order(self, text: str) -> None:
        (draft := self._directory / "order").write_text(text)
        draft.rename(self._directory / f"order-{next(self._orders)}")


class SetUp(NamedTuple):
    framework: type[Ours | Theirs]
    settings: tuple[object, ...] = ()
    workflows: int = 2000  # Fewer for the slow ones, so that each trial takes about as long.


SET_UPS = {
    "jobs": SetUp(Ours, workflows=1000),
    **{f"jobs-threads-{n}": SetUp(Ours, ("--threads", n)) for n in (32, 64, 128)},
    **{f"dbos-threads-{n}": SetUp(Theirs, ("threads", n)) for n in (1, 2, 4, 8, 16, 64)},
    **{f"dbos-async-{n}": SetUp(Theirs, ("async", n)) for n in (4, 16, 64)},
    **{
        f"dbos-{style}-{n}-{ms}ms": SetUp(Theirs, (style, n, ms / 1000), 128)
        for style, n, ms in product(("queued-threads", "queued-async"), (4, 16, 64), (1, 10, 100))
    },
}
BEST = ("jobs", "jobs-threads-64", "dbos-threads-4", "dbos-queued-threads-16-10ms")


def race(rig: Rig, names: tuple[str, ...], size: float, rounds: int) -> str:
    """Each round takes every set-up in turn, with new processes and a new database."""
    rates, delays = defaultdict(list), defaultdict(list)
    for name in names * rounds:
        rate, gaps = _trial(rig, SET_UPS[name], size)
        rates[name].append(rate)
        delays[name] += gaps
    rows = [
        [
            f"`{name}`",
            spread(rates[name]),
            number(statistics.median(delays[name]) * 1000),
            number(statistics.quantiles(delays[name], n=100, method="inclusive")[-1] * 1000),
        ]
        for name in names
    ]
    return table(["Set-up", "Steps a second", "Between two steps, median in ms", "p99"], rows)


def _trial(rig: Rig, set_up: SetUp, size: float) -> tuple[float, list[float]]:
    many, few = max(round(set_up.workflows * size / 2), 1) * 2, max(int(30 * size), 2)
    with rig.app((Path(__file__).with_name("apps") / set_up.framework.source).read_text()) as app:
        framework = set_up.framework(app, *set_up.settings)

        def moments(start, count: int, noted: int) -> list[float]:
            """When the workflows were asked for, and when each step that is noted ran."""
            lines, ended, began = len(app.records("step")), ask(app, framework.done), time.time()
            start(count)
            found = app.wait_for("step", lines + count * noted, timeout=600)[lines:]
            wait_until(lambda: ask(app, framework.done) == ended + count, interval=0.1)
            return [began, *(each["time"] for each in found)]

        moments(framework.together, many // 20 * 2, 1)  # Warms it up.
        _, *steps = moments(framework.alone, few, STEPS)
        began, *lasts = moments(framework.together, many, 1)
    gaps = [later - earlier for index, (earlier, later) in enumerate(pairwise(steps), 1) if index % STEPS]
    return many * STEPS / (max(lasts) - began), gaps
