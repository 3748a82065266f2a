"""Held jobs of every kind, while workers, PostgreSQL and Redis are killed and Redis is flushed."""

import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import jobs
from benchmarks.held.breaking import Victims
from benchmarks.held.rig import Rig, held, send_all
from jobs.database import lines
from support import wait_until

TASKS = """
import time
import jobs, ledger

def run(kind, key, number):
    time.sleep(0.004)
    ledger.record("ran", kind=kind, key=key, number=number)

@jobs.actor(fair_by="{key}")
def fair(key, number):
    run("fair", key, number)

@jobs.actor(concurrency=jobs.Concurrency(2, per="{key}", lease="3s"))
def narrow(key, number):
    run("narrow", key, number)

@jobs.actor(rate_limit=jobs.Rate("100/s", per="{key}"))
def rated(key, number):
    run("rated", key, number)

@jobs.actor(order_by="{key}")
def ordered(key, number):
    run("ordered", key, number)
"""
KINDS = ("fair", "narrow", "rated", "ordered")
KEYS = 25


@dataclass
class Verdict:
    faults: int
    lost: int
    repeated: int
    out_of_order: int
    left_behind: int


def run(rig: Rig, count: int, seed: int, patience: float = 900) -> Verdict:
    """Every job is held before the first fault. Each kind of fault comes once in every five."""
    dice, each_kind = random.Random(seed), count // len(KINDS)
    with rig.app(TASKS) as app:
        tasks = app.load()
        victims = Victims(rig, app, dice)
        for key in range(KEYS):
            jobs.pause("default", key=key)
        for worker in victims.workers:
            worker.wait_for_log(f"'{KEYS - 1}' of the queue default is paused")
        for kind in KINDS:
            send_all(getattr(tasks, kind), [(number % KEYS, number) for number in range(each_kind)])
        wait_until(lambda: held() >= each_kind * len(KINDS), patience)
        for key in range(KEYS):
            jobs.resume("default", key=key)

        faults = [
            victims.kill_process,
            victims.kill_worker,
            victims.flush_redis,
            victims.kill_redis,
            victims.kill_postgresql,
        ]
        plan = [fault for _ in range(max(count // 25_000, 1)) for fault in dice.sample(faults, len(faults))]
        for index, fault in enumerate(plan, start=1):
            app.wait_for("ran", int(count * 0.8 * (index - dice.random()) / len(plan)), patience)
            fault()
        database = jobs.configure().database
        with suppress(AssertionError):
            wait_until(lambda: not any(lines.read(database)), patience, interval=0.5)
        left, records = sum(1 for _ in lines.read(database)), app.records("ran")
    first_runs = dict.fromkeys((each["kind"], each["key"], each["number"]) for each in records)
    orders = defaultdict(list)
    for kind, key, number in first_runs:
        orders[key] += [number] * (kind == "ordered")
    return Verdict(
        faults=len(plan),
        lost=each_kind * len(KINDS) - len(first_runs),
        repeated=len(records) - len(first_runs),
        out_of_order=sum(numbers != sorted(numbers) for numbers in orders.values()),
        left_behind=left,
    )


def faults(rig: Rig, size: float) -> list[list[str]]:
    count, seed = int(100_000 * size), random.randrange(1000)
    verdict = run(rig, count, seed)
    found = (
        f"{verdict.lost} lost, {verdict.left_behind} stranded, {verdict.out_of_order} keys out of order, "
        f"{verdict.repeated:,} repeated"
    )
    return [[f"{count:,} held jobs through {verdict.faults} faults, with seed {seed}", found]]
