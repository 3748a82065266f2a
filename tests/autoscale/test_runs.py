"""A start or a signal is only a row, and must still wake a pool that is empty."""

import pytest

import jobs
from jobs.autoscale.ticks import WithTicks
from jobs.database.tables import runs
from jobs.monitoring import queues
from support import wait_until

TASKS = """
    import jobs

    @jobs.workflow(queue_name="orders")
    def order(flow):
        flow.wait_for("approval", timeout="3d")
"""


@pytest.mark.slow
def test_a_worker_is_started_for_a_run_and_let_go_while_it_waits(app, postgres_url):
    app.env["JOBS_DATABASE_URL"] = postgres_url
    app.write(TASKS)
    tasks = app.load()
    autoscaler = app.start_cli("autoscale", "tasks", "--target=local", "--interval=200ms", "--cooldown=2s")
    autoscaler.wait_for_log("Keeping 0 workers")
    run = tasks.order.start()
    wait_until(lambda: run.state == "waiting", 60)
    autoscaler.wait_for_log("Scaled from 1 to 0")
    jobs.signal(run.id, "approval")
    assert run.result("60s") is None


def test_a_stopped_run_is_not_late_and_gets_a_worker_once_an_hour(database_app):
    database_app.write(TASKS)
    order = database_app.load().order
    broker = order.actor.broker
    order.start()

    def after(seconds, state):
        with broker.database.transaction() as connection:
            connection.execute(runs.update().values(state=state, wake_at=runs.c.started_at - seconds))
        (lag,) = [each.samples[0].value for each in queues.read() if each.name == "jobs_runs_lag_seconds"]
        return [(each.name, each.ready) for each in WithTicks(broker, None, 1)().queues], lag >= seconds

    assert after(60, "running") == ([("orders", 1)], True)
    assert after(60, "stopped") == ([], False)
    assert after(3600, "stopped") == ([("orders", 1)], False)
