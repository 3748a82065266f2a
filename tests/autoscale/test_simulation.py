"""The default policy keeps its lead in the seeded simulation, and the simulation itself is sound."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def importable_benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def test_waits_and_worker_time_match_a_case_worked_by_hand():
    from benchmarks.autoscale.cluster import simulate
    from benchmarks.autoscale.traces import Trace

    # One worker takes 8 jobs at 0 s and 8 at 40 s. A second, asked for at 1 s, takes 8 at 21 s.
    trace = Trace("batch", 100, [0.0] * 24, [40.0] * 24, opening_load=1)
    result = simulate(trace, lambda states: 2 if states[-1].at < 30 else 1)
    assert (result.late, result.worker_seconds) == (8, 100 + 60)


def test_the_hpa_model_doubles_every_sync_and_holds_for_five_minutes():
    from benchmarks.autoscale.cluster import State
    from benchmarks.autoscale.keda import settings

    hpa = dict(settings())["KEDA QueueLength over AMQP, 10"]()
    states, count, changes = [], 1, {}
    for at in range(1, 500):
        states.append(State(at, count, count, 200 if at <= 60 else 0, 0, 0, 0))
        if (wanted := hpa(states)) != count:
            changes[at] = count = wanted
    assert changes == {15: 4, 30: 8, 45: 16, 60: 20, 375: 1}


@pytest.mark.long
@pytest.mark.timeout(600)
def test_few_jobs_are_late_on_a_fifth_less_worker_time_than_keda():
    command = [sys.executable, "-m", "benchmarks.autoscale", "--seeds=1"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    late, cost = re.search(r"all four: (\S+)% of our jobs are late. Worker time is (\S+)%", report).groups()
    assert float(late) < 0.5 and float(cost) <= -20, report
