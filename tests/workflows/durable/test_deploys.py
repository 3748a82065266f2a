"""Runs that meet changed code."""

import pytest

import jobs
from support import wait_until


@pytest.fixture
def shop(harness):
    """A workflow whose body is `shop.code`, which a test replaces as a deploy would."""

    class Shop:
        seen = []

        @jobs.actor
        def charge(amount: int):
            Shop.seen.append("charge")

        @jobs.actor
        def check():
            Shop.seen.append("check")

        @jobs.actor
        def refund():
            Shop.seen.append("refund")

        @jobs.workflow
        def order(flow):
            return Shop.code(flow)

        def code(flow, amount=5):
            flow.run(Shop.charge, amount)
            flow.undo_with(Shop.refund)
            return flow.wait_for("approval")

    Shop.first = Shop.code
    return Shop


def stopped(harness, shop, code):
    run = shop.order.start()
    harness.drain()
    shop.code = code
    jobs.signal(run.id, "approval", "yes")
    harness.run_all()
    assert (run.state, shop.seen) == ("stopped", ["charge"])
    return run


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda shop, flow: flow.run(shop.check), "step 1 .* the step charge, but the code has the step check"),
        (lambda shop, flow: shop.first(flow, 6), "step charge, but the code gives it another 'amount'"),
        (lambda shop, flow: [flow.run(shop.charge, 5), flow.sleep("1s")], "step 2 .* refund, but the code has a sleep"),
        (lambda shop, flow: flow.run(shop.charge, 5), "step 2 .* but before that the code returns"),
        (lambda shop, flow: 1 / 0, "step 1 .* but before that the code raises ZeroDivisionError"),
    ],
)  # fmt: skip
def test_a_run_stops_at_the_step_that_differs_and_goes_on_once_the_code_fits(harness, shop, change, why):
    run = stopped(harness, shop, lambda flow: change(shop, flow))
    with pytest.raises(jobs.WaitTimeout, match=why):
        run.result("0s")
    shop.code = shop.first
    assert (run.result("1m"), shop.seen) == ("yes", ["charge"])


def test_a_stopped_run_can_be_cancelled_which_undoes_what_is_on_record(harness, shop):
    run = stopped(harness, shop, lambda flow: None)
    run.cancel()
    harness.drain()
    assert (run.state, shop.seen) == ("cancelled", ["charge", "refund"])


def test_old_runs_take_the_old_branch_of_a_patch_and_new_runs_the_new_one(harness, shop):
    def patched(flow):
        if flow.patched("check first"):
            flow.run(shop.check)
        return [shop.first(flow), flow.patched("check first")]

    old = shop.order.start()
    harness.drain()
    shop.code = patched
    new = shop.order.start()
    harness.drain()
    for run in (old, new):
        jobs.signal(run.id, "approval", 1)
    assert (old.result(), new.result(), shop.seen) == ([1, False], [1, True], ["charge", "check", "charge"])


def test_steps_may_be_added_after_where_a_run_stands(harness, shop):
    run = shop.order.start()
    harness.drain()
    shop.code = lambda flow: [shop.first(flow), flow.run(shop.check)]
    jobs.signal(run.id, "approval")
    run.result()
    assert shop.seen == ["charge", "check"]


def test_a_sets_order_a_keyword_or_a_new_parameter_is_no_change(harness, shop):
    @jobs.actor
    def pack(items: set[int], note: str = ""): ...

    assert [*{0, 8}] != [*{8, 0}]
    shop.code = lambda flow: [flow.run(pack, {0, 8}), flow.sleep("1h")]
    run = shop.order.start()
    harness.drain()
    shop.code = lambda flow: [flow.run(pack, items={8, 0}, note="new"), flow.sleep("1h")]
    assert run.result() == [None, None]


VERSION = """
    import time
    import jobs, ledger

    @jobs.actor({step})
    def charge():
        ledger.record("charge")

    @jobs.workflow({workflow})
    def order(flow):
        flow.run(charge)
        return flow.wait_for("approval")

    @jobs.workflow
    def hanging(flow):
        while True:
            time.sleep(0.01)
"""


@pytest.mark.slow
def test_a_renamed_step_stops_a_run_until_a_deploy_gives_the_old_name(app, postgres_url):
    def deploy(step, workflow):
        app.write(VERSION.format(step=step, workflow=workflow))
        return app.worker()

    app.env["JOBS_DATABASE_URL"] = postgres_url
    worker = deploy("", "")
    tasks = app.load()
    run = tasks.order.start()
    wait_until(lambda: run.state == "waiting")
    worker.stop()
    renamed = 'name="purchase", aliases=["order"]'
    worker = deploy('actor_name="bill"', renamed)
    jobs.signal(run.id, "approval", "yes")
    worker.wait_for_log("the record has the step charge, but the code has the step bill")
    worker.stop()
    worker = deploy('actor_name="bill", aliases=["charge"]', renamed)
    assert run.result("30s") == "yes" and len(app.records("charge")) == 1

    hanging, healthy = tasks.hanging.start(), tasks.order.start()
    jobs.signal(healthy.id, "approval", "too")
    worker.wait_for_log("Move slow work into a step")
    assert (healthy.result("30s"), hanging.state) == ("too", "stopped")


@pytest.mark.parametrize(
    "poison",
    [
        pytest.param("os._exit(1)", marks=pytest.mark.slow),
        pytest.param("re.match('(a+)+$', 'a' * 99 + '!')", marks=pytest.mark.long),
    ],
)
def test_a_function_that_ends_or_freezes_its_process_stops_only_its_own_run(app, postgres_url, poison):
    app.env["JOBS_DATABASE_URL"] = postgres_url
    app.write(f"""
        import os, re
        import jobs

        @jobs.actor
        def step():
            return "done"

        @jobs.workflow
        def order(flow):
            result = flow.run(step)
            if os.path.exists(flow.id):
                {poison}
            return result
    """)
    (bad := app.directory / "bad").touch()
    app.worker()
    order = app.load().order
    run = order.with_options(id="bad").start()
    wait_until(lambda: run.state == "stopped", 100)
    with pytest.raises(jobs.WaitTimeout, match="keeps ending or freezing its process"):
        run.result("0s")
    assert order.start().result("30s") == "done"
    bad.unlink()
    run.retry()
    assert run.result("30s") == "done"


@pytest.mark.slow
def test_a_workflow_without_a_database_is_refused(app):
    app.write(VERSION.format(step="", workflow=""))
    for command in ("declare", "worker"):
        refused = app.cli(command, "tasks")
        assert refused.returncode and "order is a workflow. This needs a database" in refused.stderr
    with pytest.raises(jobs.ConfigError, match="JOBS_DATABASE_URL"):
        app.load().order.start()
