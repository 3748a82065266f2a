"""A job answers for the tasks that it starts."""

import pytest

from support import wait_until
from support.letters import dead_letters

TASKS = """
import asyncio, pathlib, time
import jobs, ledger

async def fetch():
    pathlib.Path("blocked").touch()
    time.sleep(3600)

@jobs.actor(time_limit="3s", max_retries=0)
async def blocks():
    await asyncio.gather(fetch())

@jobs.actor(time_limit="2s", max_retries=0)
async def bystander():
    ledger.record("started")
    await asyncio.sleep(0 if pathlib.Path("blocked").exists() else 1.5)
    ledger.record("bystander")
"""


@pytest.mark.slow
def test_the_job_whose_subtask_blocks_the_loop_is_the_one_that_times_out(app):
    app.write(TASKS)
    tasks = app.load()
    app.worker()
    tasks.bystander.send()
    app.wait_for("started")
    blocker = tasks.blocks.send()
    wait_until(lambda: app.records("bystander") or app.depth("default:dead") > 1)
    assert [letter["id"] for letter in dead_letters(app)] == [blocker.message_id]
