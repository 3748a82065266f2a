"""Sagas, while workers, RabbitMQ and PostgreSQL are killed and Redis is flushed."""

import json
import shutil
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from random import Random

import psycopg

import jobs
from benchmarks.faults.breakages import deal
from benchmarks.held.breaking import Victims
from benchmarks.held.rig import Rig
from benchmarks.publishing import table
from benchmarks.workflows import checker
from benchmarks.workflows.checker import STEPS, Line, Record, Recorded
from benchmarks.workflows.runs import PROCESSES, open_runs
from support import wait_until
from support.app import App

TASKS = f"""
import random, secrets, time
import jobs, ledger

def execute(saga, name, given):
    attempt, token = jobs.current().attempt, secrets.token_hex(4)
    line = dict(saga=saga, name=name, attempt=attempt, token=token, given=given)
    ledger.record("start", **line)
    dice = random.Random(f"{{saga}} {{name}}")
    time.sleep(dice.uniform(0, 0.1))
    if dice.random() < 0.05 and attempt == 1:
        raise ConnectionError("This one needs a retry.")
    ledger.record("end", **line)
    return token

@jobs.actor(min_backoff="100ms", max_backoff="1s")
def do(saga: int, step: int, given: str | None, fails: bool) -> str:
    token = execute(saga, f"do {{step}}", given)
    if fails:
        raise jobs.Reject("This saga fails here.")
    return token

@jobs.actor(queue_name="undoing", min_backoff="100ms", max_backoff="1s")
def undo(saga: int, step: int, given: str):
    execute(saga, f"undo {{step}}", given)

@jobs.workflow
def saga(flow, number: int, failing_step: int | None) -> list[str]:
    tokens = [None]
    for step in range({STEPS}):
        tokens.append(flow.run(do, number, step, tokens[-1], step == failing_step))
        flow.undo_with(undo, number, step, tokens[-1])
    return tokens[1:]
"""
FAULTS = ("kill-process", "kill-worker", "kill-rabbitmq", "kill-postgresql", "flush-redis")
WAVE = 50  # Sagas that start before each fault.


@dataclass
class Verdict:
    sagas: int
    seed: int
    seconds: float
    in_flight: dict[str, list[int]]  # For each kind of fault, the open runs whenever it came.
    executions: int
    repeats: int
    broken: dict[str, list[int]]
    kept_in: str | None = None

    @property
    def passed(self) -> bool:
        return not any(self.broken.values())

    def __str__(self) -> str:
        faults = [[name, len(runs), f"{min(runs)} to {max(runs)}"] for name, runs in self.in_flight.items()]
        parts = [
            f"Seed {self.seed}: {self.sagas:,} sagas and {sum(row[1] for row in faults)} faults, in "
            f"{self.seconds:.0f} s. The run {'passed' if self.passed else 'FAILED'}. Of {self.executions:,} "
            f"executions of steps and compensations, {self.repeats:,} repeated one that was not yet recorded.",
            table(checker.PROMISES, [map(len, self.broken.values())]),
            table(["Fault", "Times", "Runs in flight"], sorted(faults)),
            *(f"{promise}: the sagas {sagas[:20]}" for promise, sagas in self.broken.items() if sagas),
        ]
        return "\n\n".join(parts)


def run(rig: Rig, count: int, seed: int, patience: float = 300) -> Verdict:
    """Each fault comes part of the way through a wave, and the next wave does not wait for those before it."""
    dice, in_flight = Random(seed), defaultdict(list)
    waves = [range(first, min(first + WAVE, count)) for first in range(0, count, WAVE)]
    plan = list(islice(deal(FAULTS, dice), len(waves)))
    with rig.app(TASKS) as app, ThreadPoolExecutor(WAVE) as pool:
        saga, victims = app.load().saga, Victims(rig, app, dice, *PROCESSES)
        time.sleep(2)  # RabbitMQ forgets a younger queue when it is killed.
        began = time.monotonic()

        def start(number: int) -> None:
            saga.with_options(id=number).start(number, checker.failing_step(number))

        for wave, fault in zip(waves, plan, strict=True):
            list(pool.map(start, wave))
            _await_progress(app, wave, dice.uniform(0.1, 0.7), patience)
            in_flight[fault].append(open_runs(app))
            getattr(victims, fault.replace("-", "_"))()
        with suppress(AssertionError):
            wait_until(lambda: not open_runs(app), patience, interval=0.5)
        seconds = time.monotonic() - began
        for worker in victims.workers:
            wait_until(
                lambda: not app.depth() + app.depth("undoing"), patience
            )  # Late copies get their turn.
            worker.stop()

        ledger, records = [Line(*map(each.get, Line._fields)) for each in app.records()], _records(app)
        executions, broken = (
            sum(line.event == "start" for line in ledger),
            checker.check(count, ledger, records),
        )
        verdict = Verdict(count, seed, seconds, in_flight, executions, checker.repeats(ledger), broken)
        if not verdict.passed:
            (app.directory / "records.json").write_text(json.dumps(records))
            verdict.kept_in = tempfile.mkdtemp(prefix="jobs-sagas-")
            shutil.copytree(app.directory, verdict.kept_in, dirs_exist_ok=True)
        return verdict


def _await_progress(app: App, wave: range, share: float, patience: float) -> None:
    def started() -> int:
        return sum(each["saga"] in wave for each in app.records() if each["event"] == "start")

    wait_until(
        lambda: started() >= share * len(wave) * STEPS, patience, "The sagas have stalled.", interval=0.05
    )


def _records(app: App) -> dict[int, Record]:
    steps = defaultdict(dict)
    with psycopg.connect(app.env["JOBS_DATABASE_URL"]) as connection:
        states = connection.execute("SELECT id, state FROM jobs_runs").fetchall()
        for id, name, ended_at, result in connection.execute(
            "SELECT id, name || ' ' || (arguments::json ->> 'step'), ended_at, result::json FROM jobs_steps "
            "JOIN jobs_runs ON run = number WHERE ended_at IS NOT NULL AND position > 0"
        ):
            steps[id][name] = Recorded(ended_at, result)
    return {
        int(id): Record(state, jobs.workflow_run(id).result("0s") if state == "done" else None, steps[id])
        for id, state in states
    }
