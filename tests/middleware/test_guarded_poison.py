"""A guard that makes a killer wait between its crashes must not hide it from the fence."""

import pytest

from support import wait_until
from support.letters import dead_letters

TASKS = """
import os
import jobs, ledger

@jobs.actor(idempotency_key="{order}", idempotency_lease="6s")
def charge(order):
    ledger.record("crash")
    os._exit(1)
"""


@pytest.mark.slow
def test_a_killer_that_waits_for_its_own_lease_is_dead_after_five_crashes(app):
    app.write(TASKS)
    tasks = app.load()
    app.worker()
    tasks.charge.send(1)
    wait_until(lambda: len(app.records("crash")) > 5 or app.depth("default:dead"), 100, interval=0.5)
    assert len(app.records("crash")) == 5
    assert [letter["reason"] for letter in dead_letters(app)] == ["crash"]
