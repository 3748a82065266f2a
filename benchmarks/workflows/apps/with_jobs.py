import asyncio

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
async def start(count: int) -> None:
    await asyncio.gather(*(five.astart(False) for _ in range(count)))
