"""One DBOS process. It does each order that appears in the ledger's folder, and its arguments are a set-up."""

import asyncio
import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ledger
from dbos import DBOS

INDEX, STYLE, AT_ONCE, POLL = int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), float(sys.argv[4])
QUEUED = STYLE.startswith("queued")
DBOS(
    config={
        "name": "rival",
        "system_database_url": os.environ["JOBS_DATABASE_URL"],
        "executor_id": str(INDEX),
        "log_level": "WARNING",
        "db_engine_kwargs": {"pool_pre_ping": False},
    }
)


def work(number: int, noted: bool) -> int:
    if noted:
        ledger.record("step")
    return number + 1


@DBOS.step()
def step(number: int, noted: bool) -> int:
    return work(number, noted)


@DBOS.step()
async def async_step(number: int, noted: bool) -> int:
    return work(number, noted)


@DBOS.workflow()
def queued_step(number: int, noted: bool) -> int:
    """A queue holds workflows. One with no step inside it is recorded once, and so is its cheapest job."""
    return work(number, noted)


def through_queue(number: int, noted: bool) -> int:
    handle = DBOS.enqueue_workflow("steps", queued_step, number, noted)
    DBOS.wake_queue("steps")
    return handle.get_result(polling_interval_sec=POLL)


async def async_through_queue(number: int, noted: bool) -> int:
    handle = await DBOS.enqueue_workflow_async("steps", queued_step, number, noted)
    DBOS.wake_queue("steps")
    return await handle.get_result(polling_interval_sec=POLL)


@DBOS.workflow()
def five(note_all: bool) -> int:
    number = 0
    for index in range(5):
        number = (through_queue if QUEUED else step)(number, note_all or index == 4)
    return number


@DBOS.workflow()
async def async_five(note_all: bool) -> int:
    number = 0
    for index in range(5):
        number = await (async_through_queue if QUEUED else async_step)(number, note_all or index == 4)
    return number


async def run_tasks(count: int, note_all: bool, at_once: int) -> None:
    room = asyncio.Semaphore(at_once)

    async def run() -> None:
        async with room:
            await async_five(note_all)

    await asyncio.gather(*(run() for _ in range(count)))


def run_threads(count: int, note_all: bool, at_once: int) -> None:
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(five, [note_all] * count))


DBOS.launch()
if QUEUED:
    DBOS.register_queue("steps", polling_interval_sec=POLL)
ledger.record("ready")
with asyncio.Runner() as runner:
    for number in itertools.count():
        while not (order := Path(f"order-{number}")).exists():
            time.sleep(0.005)
        how, count = order.read_text().split()
        plan = (
            (int(count) // 2, False, AT_ONCE) if how == "together" else (int(count) * (INDEX == 0), True, 1)
        )
        runner.run(run_tasks(*plan)) if STYLE.endswith("async") else run_threads(*plan)
