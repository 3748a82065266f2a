"""The order in which turns are dealt. It takes one process, as of two each starts its share at its own pace."""

import pytest

import jobs
from jobs.database import lines
from support import wait_until

TASKS = """
    import os, time
    import jobs, ledger

    @jobs.actor(fair_by="{tenant}")
    def fair(tenant: str):
        ledger.record("blocking" if tenant == "blocker" else "crowd", tenant=tenant)
        while not os.path.exists("go"):
            time.sleep(0.01)
"""


@pytest.mark.slow
def test_weights_hold_in_the_middle_of_a_round_among_keys_that_arrive_together(database_app):
    app = database_app
    app.write(TASKS)
    worker, fair = app.worker("--threads", "1"), app.load().fair
    fair.send("blocker")
    app.wait_for("blocking")
    for key in range(200):
        jobs.set_weight("default", key=f"heavy{key}", weight=3)
    jobs.pause("default", key="witness")  # The worker has seen the weights once it obeys a later change.
    worker.wait_for_log("'witness' of the queue default is paused")
    with jobs.bulk():
        for tenant in [f"{kind}{key}" for kind in ("heavy", "light") for key in range(200)] * 7:
            fair.send(tenant)
    wait_until(lambda: [each.held for each in lines.backlogs(fair.broker.database).values()] == [2800], 60)
    (app.directory / "go").touch()
    first = [each["tenant"] for each in app.wait_for("crowd", 1200, timeout=60)][:1200]
    heavy = sum(tenant.startswith("heavy") for tenant in first)
    assert 850 <= heavy <= 950  # In step, they would have 1,000.
