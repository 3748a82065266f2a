"""Ordered and plain jobs share a process's threads."""

import pytest

import jobs

TASKS = """
import time
import jobs, ledger

jobs.queue("ledger", partitions=2)

@jobs.actor(queue_name="ledger", order_by="{key}")
def post(key):
    time.sleep(0.1)
    ledger.record("post")

@jobs.actor
def plain():
    ledger.record("plain")
"""


@pytest.mark.slow
def test_an_ordered_backlog_does_not_starve_plain_queues(app):
    app.write(TASKS)
    tasks = app.load()
    app.worker("--threads", "2")
    with jobs.bulk():
        for index in range(2_000):
            tasks.post.send(index % 50)
    app.wait_for("post", 10)
    tasks.plain.send()
    app.wait_for("plain", timeout=20)
    assert len(app.records("post")) < 1_000
