"""A run crashes before and after each of its writes and sends in turn, and always ends the same."""

import itertools
import math
import random
import textwrap
from types import ModuleType, SimpleNamespace

import pytest

import jobs
from jobs.testing.inline import InlineWorker
from jobs.testing.workflows import InlineWorkflows
from support import wait_until

TASKS = """
    import re
    import jobs, ledger, sqlalchemy as sa
    from contextlib import contextmanager

    @jobs.actor(max_retries=0)
    def do(id, name):
        ledger.record("step", id=id, name=name)
        if name == "bad":
            raise ValueError
        return name

    @jobs.actor(min_backoff="10ms", max_backoff="10ms")
    def flaky(id):
        if jobs.current().attempt == 1:
            raise ConnectionError
        ledger.record("step", id=id, name="flaky")

    @jobs.workflow
    def child(flow, id):
        return flow.run(do, id, "in the child")

    @jobs.workflow
    def saga(flow, plan, results):
        id = flow.id
        calls = {
            "step": lambda: flow.run(do, id, "step"),
            "all": lambda: flow.all([do.message(id, "left"), do.message(id, "right")]),
            "retry": lambda: flow.run(flaky, id),
            "child": lambda: flow.run(child, id),
            "sleep": lambda: flow.sleep("10ms"),
            "signal": lambda: flow.wait_for("go"),
            "bad": lambda: flow.run(do, id, "bad"),
        }
        for position, name in enumerate(plan):
            if name == "continue":
                flow.continue_as_new(plan[position + 1 :], results)
            results.append(calls[name]())
            if name in ("step", "child") and "bad" in plan:
                flow.undo_with(do, id, f"undo {name}")
        return results

    def before_and_after_each_write_and_send(broker, point):
        database, backend = broker.database, broker.backend
        transaction, send = database.transaction, backend.send

        @contextmanager
        def watched(**options):
            statements = []
            with transaction(**options) as connection:
                sa.event.listen(connection, "before_cursor_execute", lambda *args: statements.append(args[2]))
                yield connection
                if wrote := any(re.match("(INSERT INTO|UPDATE) jobs_(runs|steps)", each) for each in statements):
                    point()
            if wrote:
                point()

        def sending(message, confirmed, timeout):
            point()
            send(message, lambda answer: (point(), confirmed(answer)), timeout)

        database.transaction, backend.send = watched, sending
"""
# Each point adds a byte to a file that all processes share. A short lease makes a lost send quick to repeat.
IN_A_WORKER = """
    import os, pathlib, signal
    import dramatiq, ledger, tasks
    from jobs.workflows.durable import advancing

    def point():
        with open("points", "ab", buffering=0) as points:
            points.write(b".")
            if points.tell() == int(pathlib.Path("fatal").read_text() or 0):
                ledger.record("crash")
                os.kill(os.getpid(), signal.SIGKILL)

    advancing.LEASE = 2.0
    tasks.before_and_after_each_write_and_send(dramatiq.get_broker(), point)
"""
STEPS = {
    "step": ["step"],
    "all": ["left", "right"],
    "retry": ["flaky"],
    "child": ["in the child"],
    "bad": ["bad"],
}
RESULTS = {"step": "step", "all": ["left", "right"], "child": "in the child", "signal": 7}


def plan_for(seed):
    plan = ["step", "all", "retry", "child", "sleep", "signal"]
    random.Random(seed).shuffle(plan)
    return [*plan, "bad"] if seed % 2 else [*plan[:3], "continue", *plan[3:]]


def start(tasks, seed, number):
    run = tasks.saga.with_options(id=f"{seed}-{number}").start(plan_for(seed), [])
    jobs.signal(run.id, "go", 7)
    return run


def check(run, plan, ran):
    """Only a step whose end was not yet on record may run again, so never after one that follows it."""
    expected = [STEPS[name] for name in plan if name in STEPS]
    if "bad" in plan:
        assert run.state == "failed"
        expected += [[f"undo {name}"] for name in reversed(plan) if name in ("step", "child")]
    else:
        assert run.result("0s") == [RESULTS.get(name) for name in plan if name != "continue"]
    stage = {name: number for number, names in enumerate(expected) for name in names}
    assert set(ran) == set(stage) and ran == sorted(ran, key=stage.get), ran


class Crash(BaseException):
    pass


@pytest.mark.parametrize(
    "seed", [pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.long)]
)
def test_in_the_test_kit(harness, seed):
    ran, taken, left = [], [], [0]
    tasks = load_in_this_process(ran)
    broker, backend = tasks.do.broker, harness._backend

    def point():
        """From the crash until the restart, nothing is written or sent."""
        left[0] -= 1
        if left[0] <= 0:
            raise Crash

    def restart():
        harness._clock._timers.clear()
        harness._worker = InlineWorker(broker, backend, harness._clock)
        harness._workflows = InlineWorkflows(broker, harness._clock)
        for delivery in filter(None, taken):
            delivery.release()

    take = backend.next_delivery
    backend.next_delivery = lambda queues: taken.append(take(queues)) or taken[-1]
    tasks.before_and_after_each_write_and_send(broker, point)
    for fatal in itertools.count(1):
        left[0] = math.inf
        run = start(tasks, seed, fatal)
        ran.clear(), taken.clear()
        left[0] = fatal
        try:
            harness.run_all()
        except Crash:
            left[0] = math.inf
            restart()
            harness.run_all()
        check(run, plan_for(seed), ran)
        assert len(ran) <= len(set(ran)) + 1
        if left[0] != math.inf:  # It had fewer points.
            break
    assert fatal > 50


def load_in_this_process(ran):
    tasks = ModuleType("tasks")
    tasks.ledger = SimpleNamespace(record=lambda event, id, name: ran.append(name))
    exec(textwrap.dedent(TASKS).replace("ledger, ", ""), vars(tasks))
    return tasks


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("seed", [1, 2])
def test_in_real_workers_on_postgresql(app, postgres_url, seed):
    app.env["JOBS_DATABASE_URL"] = postgres_url
    app.write(TASKS)
    app.write(IN_A_WORKER, "crashing")
    points, fatal_point = app.directory / "points", app.directory / "fatal"
    fatal_point.write_text("")
    tasks = app.load()
    app.worker("--processes", "2", modules=["crashing"])
    for fatal in itertools.count(1):
        points.write_text(""), fatal_point.write_text(str(fatal))
        run = start(tasks, seed, fatal)
        wait_until(lambda run=run: run.state in ("done", "failed"), 120)
        fatal_point.write_text("")
        if len(app.records("crash")) < fatal - 5:  # Runs differ a little in how their writes are grouped.
            break
    for number in range(1, fatal + 1):
        ran = [each["name"] for each in app.records("step", id=f"{seed}-{number}")]
        check(jobs.workflow_run(f"{seed}-{number}"), plan_for(seed), ran)
    print(f"{len(app.records('crash'))} crashes")
    assert len(app.records("crash")) > 50
