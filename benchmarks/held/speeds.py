"""How soon, how fairly and how fast held jobs run. Each function gives rows of a table."""

import itertools
import re
import statistics
import sys
import time
from collections import Counter

import jobs
from benchmarks.held.rig import Rig, held, send_all
from benchmarks.publishing import number
from jobs.core.limits import WEIGHT, Limit, Limits
from jobs.core.lines import Gate, deal, line_id
from jobs.database import holding, limits
from jobs.database.taking import Round
from support import wait_until

TASKS = """
import itertools, time
import jobs, ledger

counted = itertools.count(1)

@jobs.actor(fair_by="{tenant}")
def work(tenant):
    ledger.record("quiet") if tenant == "quiet" else time.sleep(0.02)

@jobs.actor(fair_by="{tenant}")
def note(tenant):
    ledger.record("note", tenant=tenant)

@jobs.actor(fair_by="{tenant}")
def nothing(tenant):
    if next(counted) % 100 == 0:
        ledger.record("hundred")

@jobs.actor(concurrency=2)
def narrow(number):
    began = time.time()
    time.sleep(0.02)
    ledger.record("narrow", number=number, began=began)
"""
DRAMATIQ = """
import itertools, os
import dramatiq, ledger
from dramatiq.brokers.rabbitmq import RabbitmqBroker

dramatiq.set_broker(RabbitmqBroker(url=os.environ["JOBS_BROKER_URL"]))
counted = itertools.count(1)

@dramatiq.actor(queue_name="rival")
def nothing(tenant):
    if next(counted) % 100 == 0:
        ledger.record("hundred")
"""
PROCESSES = ("--processes", "2")


def quiet(rig: Rig, size: float) -> list[list[str]]:
    """The noisy tenant's jobs take 20 ms, and keep every thread busy."""
    burst, backlog = int(20_000 * size), int(100_000 * size)
    with rig.app(TASKS) as app:
        tasks = app.load()
        app.worker(*PROCESSES)

        def wait_of_quiet() -> float:
            sent, count = time.time(), len(app.records("quiet"))
            tasks.work.send("quiet")
            return app.wait_for("quiet", count + 1, timeout=300)[-1]["time"] - sent

        send_all(tasks.work, [["noisy"]] * burst)
        after_burst = wait_of_quiet()
        send_all(tasks.work, [["noisy"]] * backlog)
        after_backlog = wait_of_quiet()
        wait_until(_is_shrinking, 300)
        waits = [wait_of_quiet() for _ in range(20)]
        return [
            [f"A quiet tenant's start, just after a burst of {burst:,}", f"{number(after_burst)} s"],
            [f"The same just after a burst of {backlog:,}", f"{number(after_backlog)} s"],
            [f"The same behind {held():,} held jobs, the slowest of 20", f"{number(max(waits))} s"],
        ]


def weights(rig: Rig, size: float) -> list[list[str]]:
    """Half of the keys have a weight of 3. All have jobs left when the count ends."""
    keys = int(10_000 * size)
    with rig.app(TASKS) as app:
        tasks, database = app.load(), jobs.configure().database
        limits.write(database, [Limit(WEIGHT, "default", str(key), "3") for key in range(1, keys, 2)])
        known = Limits()
        known.update(limits.in_force(database))
        for turn in range(12):
            bodies = {key: tasks.note.message(str(key)).encode() for key in range(keys)}
            holding.hold(database, [_arrival(key, turn, body) for key, body in bodies.items()], known)
        app.worker(*PROCESSES)
        counts = Counter(int(each["tenant"]) % 2 for each in app.wait_for("note", 5 * keys, 300)[: 5 * keys])
        return [
            [
                f"Weights of 3 and 1 among {keys:,} keys, in the first {5 * keys:,} jobs",
                f"{counts[1] / counts[0]:.2f} to 1",
            ]
        ]


def taking(rig: Rig, size: float) -> list[list[str]]:
    """One transaction that takes one job, with 1,000 keys."""
    rows = []
    for count in (10_000, max(int(1_000_000 * size), 10_000)):
        with rig.app(TASKS) as app:
            body, database = app.load().note.message("0").encode(), jobs.configure().database
            holding.hold(database, [_arrival(key, 0, body) for key in range(1000)], Limits())
            with database.transaction() as connection:
                columns = "job_id, actor, body, headers, held_at, redelivered, line"
                connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
                connection.exec_driver_sql(
                    f"INSERT INTO jobs_held ({columns}, position) SELECT {columns}, n "
                    f"FROM generate_series(2, {count // 1000}) n, jobs_held"
                )
                connection.exec_driver_sql(f"UPDATE jobs_lines SET size = {count // 1000}")
            with database.transaction() as connection:
                connection.exec_driver_sql("SET LOCAL statement_timeout = 0; CHECKPOINT")
            times = [_time_one_take(database) for _ in range(500)]
            rows.append(
                [
                    f"Taking the next job among {count:,} held, the median of 500",
                    f"{number(statistics.median(times) * 1000)} ms",
                ]
            )
    return rows


def slots(rig: Rig, size: float) -> list[list[str]]:
    count = int(5_000 * size)
    with rig.app(TASKS) as app:
        tasks = app.load()
        app.worker(*PROCESSES)
        before = _publishes(rig)
        send_all(tasks.narrow, [[each] for each in range(count)])
        runs = sorted(app.wait_for("narrow", count, 600), key=lambda each: each["began"])
        busy = sum(each["time"] - each["began"] for each in runs) / 2 / (runs[-1]["time"] - runs[0]["began"])
        late = sum(later["number"] < earlier["number"] for earlier, later in itertools.pairwise(runs))
        return [
            [f"{count:,} jobs of 20 ms behind `concurrency=2`: the slots are busy", f"{busy:.1%}"],
            ["Of those, jobs that started just after a later one", str(late)],
            ["Publishes for each", f"{(_publishes(rig) - before) / count:.2f}"],
        ]


def drain(rig: Rig, size: float) -> list[list[str]]:
    """Each starts with all its jobs in the broker, so ours are written to the database within the time."""
    count, rows = int(30_000 * size), []
    for keys in (100, 10_000):
        with rig.app(TASKS) as app:
            send_all(app.load().nothing, [[str(each % keys)] for each in range(count)])
            app.worker(*PROCESSES, wait=False)
            rows.append([f"Fair no-op jobs of {keys:,} keys drained a second", _rate(app, count)])
    with rig.app(DRAMATIQ) as app:
        app.run(f"import tasks\nfor _ in range({count}): tasks.nothing.send('0')", timeout=300)
        app.start(sys.executable, "-m", "dramatiq", "tasks", *PROCESSES)
        return [*rows, ["Plain no-op jobs drained a second by default Dramatiq", _rate(app, count)]]


def _is_shrinking() -> bool:
    """True once a burst has arrived in the database, as jobs leave far more slowly than they come."""
    before = held()
    time.sleep(1)
    return held() < before


def _rate(app, count: int) -> str:
    marks = app.wait_for("hundred", count // 100 - 2, 300)
    return number(100 * (len(marks) - 1) / (marks[-1]["time"] - marks[0]["time"]))


def _arrival(key: int, position: int, body: bytes) -> holding.Arrival:
    return holding.Arrival(
        line_id(str(key)), position, "", "note", body, b"{}", None, "default", str(key), Gate().pack()
    )


def _time_one_take(database) -> float:
    began = time.perf_counter()
    with database.transaction(by_index=True) as connection:
        round = Round(connection, database.namespace, "benchmark")
        picks = deal(
            round.fronts("default", 1, [], []), 1, round.served("default"), lambda _: 1, lambda _: True
        )
        assert round.take("default", picks, ())
        round.finish()
    return time.perf_counter() - began


def _publishes(rig: Rig) -> int:
    counters = rig.rabbitmq.ctl("eval", "rabbit_global_counters:overview().")
    return sum(map(int, re.findall(r"messages_received_total\s*=>\s*(\d+)", counters)))
