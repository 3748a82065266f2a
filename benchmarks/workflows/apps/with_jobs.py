from concurrent.futures import ThreadPoolExecutor

import ledger

import jobs


@jobs.actor
def step(number: int, noted: bool) -> int:
    if noted:
        ledger.record("step")
    return number + 1


@jobs.workflow
def five(flow, note_all: bool) -> int:
    number = 0
    for index in range(5):
        number = flow.run(step, number, note_all or index == 4)
    return number


@jobs.actor
def start(count: int) -> None:
    with ThreadPoolExecutor(64) as pool:
        list(pool.map(five.start, [False] * count))
