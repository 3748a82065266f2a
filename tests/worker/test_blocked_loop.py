"""Async jobs that were about to start when another blocked the loop."""

import pytest

TASKS = """
import os, time
import jobs, ledger

@jobs.actor(max_retries=0)
async def holds_the_loop():
    ledger.record("holding")
    while not os.path.exists("open"):
        time.sleep(0.02)

@jobs.actor(time_limit="1s", max_retries=0)
async def blocks():
    time.sleep(3600)

@jobs.actor(max_retries=0)
async def good():
    ledger.record("good")
"""


@pytest.mark.slow
def test_they_go_back_when_the_blocker_is_given_up(app):
    app.write(TASKS)
    tasks = app.load()
    app.worker()
    tasks.holds_the_loop.send()  # So that the next two are taken up in one turn of the loop.
    app.wait_for("holding")
    tasks.blocks.send()
    tasks.good.send()
    app.depth()
    (app.directory / "open").touch()
    app.wait_for("good", timeout=25)
