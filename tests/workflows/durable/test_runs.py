"""What a workflow does, on real workers, with each database."""

import asyncio
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import jobs
from support import wait_until

TASKS = """
    import os, time, uuid
    from dataclasses import dataclass
    from decimal import Decimal
    import jobs, ledger

    @dataclass
    class Payment:
        tag: str
        amount: Decimal

    def note(tag, name):
        ledger.record("step", tag=tag, name=name, key=jobs.current().idempotency_key)
        while os.path.exists(f"hold-{tag}-{name}"):
            time.sleep(0.01)
        if os.path.exists(f"break-{tag}-{name}"):
            raise ValueError(f"{name} is broken")

    @jobs.actor(max_retries=0)
    def do(tag: str, name: str) -> str:
        note(tag, name)
        return name

    @jobs.actor(queue_name="payments")
    async def charge(tag: str, amount: Decimal) -> Payment:
        note(tag, "charge")
        return Payment(tag, amount)

    @jobs.actor(queue_name="payments", max_retries=0)
    def refund(payment: Payment):
        note(payment.tag, "refund")

    @jobs.actor(max_retries=5, min_backoff="10ms", max_backoff="10ms")
    def flaky(tag: str) -> int:
        note(tag, "flaky")
        if jobs.current().attempt < 3:
            raise ConnectionError
        return jobs.current().attempt

    @jobs.workflow
    def order(flow: jobs.Flow, tag: str, amount: Decimal) -> Payment:
        payment = flow.run(charge, tag, amount)
        assert isinstance(payment.amount, Decimal)
        flow.undo_with(refund, payment)
        flow.run(do, tag, "reserve")
        flow.undo_with(do, tag, "release")
        parcels = flow.wait_for("approval", timeout="3d")
        flow.all([do.message(tag, name) for name in parcels])
        flow.run(do, tag, "ship")
        return payment

    @jobs.workflow
    def patient(flow, tag):
        return flow.run(flaky, tag)

    @jobs.workflow
    def forgiving(flow, tag):
        try:
            return flow.run(do, tag, "first")
        except jobs.StepFailed as failure:
            return [failure.step, failure.reason, failure.error, flow.run(do, tag, "second")]

    @jobs.workflow
    def timed(flow):
        began = flow.now()
        flow.sleep("300ms")
        try:
            flow.wait_for("never", timeout="200ms")
        except jobs.WaitTimeout:
            return (flow.now() - began).total_seconds()

    @jobs.workflow
    def chancy(flow, tag):
        values = [flow.now().isoformat(), flow.random(), str(flow.uuid())]
        flow.run(do, tag, repr(values))
        flow.sleep("1ms")
        return repr(values)

    @jobs.workflow
    def listening(flow, count):
        return [flow.wait_for("word") for _ in range(count)]

    @jobs.workflow
    def child(flow, tag, name) -> str:
        flow.run(do, tag, f"{name}-begin")
        flow.undo_with(do, tag, f"{name}-undo")
        return flow.run(do, tag, name)

    @jobs.workflow
    def parent(flow, tag):
        return [flow.run(child, tag, "a"), *flow.all([child.message(tag, name) for name in "bc"])]

    @jobs.workflow
    def guardian(flow, tag):
        flow.run(order.with_options(id=f"{tag}-child"), tag, Decimal(1))

    @jobs.workflow
    def counting(flow, tag, left):
        flow.run(do, tag, str(left))
        return flow.continue_as_new(tag, left - 1) if left else "end"

    @jobs.actor
    def launch(tag):
        patient.with_options(id=tag).start(tag)
"""


@pytest.fixture(scope="module")
def tasks(module_database_app):
    module_database_app.write(TASKS)
    module_database_app.worker("--processes", "2")
    return module_database_app.load()


class Case:
    """The steps of one test's runs, which it can hold or break."""

    def __init__(self, app):
        self.app, self.tag = app, uuid.uuid4().hex

    def steps(self):
        return [each["name"] for each in self.app.records("step", tag=self.tag)]

    def set(self, what, name):
        (path := self.app.directory / f"{what}-{self.tag}-{name}").touch()
        return path.unlink

    def begun(self, name):
        self.app.wait_for("step", tag=self.tag, name=name)


@pytest.fixture
def case(module_database_app, tasks):
    return Case(module_database_app)


def reaches(run, state):
    wait_until(lambda: run.state == state, message=lambda: f"It is {run.state}.")


def approved(tasks, case, parcels=()):
    run = tasks.order.start(case.tag, Decimal("19.90"))
    jobs.signal(run.id, "approval", list(parcels))
    return run


def test_a_run_waits_for_its_signal_and_gives_a_typed_result(tasks, case):
    run = tasks.order.start(case.tag, Decimal("19.90"))
    reaches(run, "waiting")
    assert case.steps() == ["charge", "reserve"]
    with pytest.raises(jobs.WaitTimeout, match="waiting"):
        run.result(timeout="10ms")
    jobs.signal(run.id, "approval", ["x", "y"])
    assert jobs.workflow_run(run.id).result(timeout="30s") == tasks.Payment(case.tag, Decimal("19.90"))
    assert sorted(case.steps()[2:4]) == ["x", "y"] and case.steps()[4:] == ["ship"]
    assert run.state == "done" and not run.cancel()
    with pytest.raises(jobs.Error, match="has ended"):
        jobs.signal(run.id, "approval")


def test_signals_are_kept_in_order_even_from_before_the_start(tasks, case):
    jobs.signal(case.tag, "word", 1)
    jobs.signal(case.tag, "other", "unread")
    assert jobs.workflow_run(case.tag).state == "pending"
    run = tasks.listening.with_options(id=case.tag).start(3)
    jobs.signal(run.id, "word", {"n": 2})
    jobs.signal(run.id, "word")
    assert run.result("30s") == [1, {"n": 2}, None]


def test_starting_an_id_many_times_gives_one_run(tasks, case):
    async def start_all():
        named = tasks.forgiving.with_options(id=case.tag)
        return await asyncio.gather(*(named.astart(case.tag) for _ in range(10)))

    assert {run.result("30s") for run in asyncio.run(start_all())} == {"first"}
    assert tasks.forgiving.with_options(id=case.tag).start("another").result("0s") == "first"
    assert case.steps() == ["first"]


def test_a_step_keeps_its_retries_and_one_idempotency_key(tasks, case):
    tasks.launch.send(case.tag)
    assert jobs.workflow_run(case.tag).result("30s") == 3
    assert tasks.patient.start(case.tag).result("30s") == 3
    keys = [each["key"] for each in case.app.records("step", tag=case.tag)]
    assert keys == [keys[0]] * 3 + [keys[3]] * 3 and keys[0] != keys[3]


def test_a_dead_step_raises_in_the_function(tasks, case):
    case.set("break", "first")
    result = tasks.forgiving.start(case.tag).result("30s")
    assert result == ["do", "error", "ValueError: first is broken", "second"]


def test_sleeps_and_timeouts_last_their_time(tasks):
    assert tasks.timed.start().result("30s") >= 0.5


def test_the_time_random_numbers_and_ids_are_recorded(tasks, case):
    result = tasks.chancy.start(case.tag).result("30s")
    assert case.steps() == [result]
    assert abs((datetime.fromisoformat(result.split("'")[1]) - datetime.now(UTC)).total_seconds()) < 120
    assert tasks.chancy.start(case.tag).result("30s") != result


def test_a_failed_run_is_compensated_in_reverse_and_then_needs_force_to_be_retried(tasks, case):
    mend = case.set("break", "ship")
    run = approved(tasks, case)
    with pytest.raises(jobs.RunFailed, match="ship is broken"):
        run.result("30s")
    assert (run.state, case.steps()) == ("failed", ["charge", "reserve", "ship", "release", "refund"])
    with pytest.raises(jobs.Error, match="has been compensated"):
        run.retry()
    mend()
    run.retry(force=True)
    assert run.result("30s").tag == case.tag and case.steps()[5:] == ["ship"]


def test_a_retry_goes_on_from_the_step_whose_failure_led_to_the_runs(tasks, case):
    mend = case.set("break", "first")
    case.set("break", "second")
    reaches(run := tasks.forgiving.start(case.tag), "failed")
    mend()
    run.retry()
    assert run.result("30s") == "first" and case.steps() == ["first", "second", "first"]
    with pytest.raises(jobs.Error, match="nothing to retry"):
        run.retry()


def test_parallel_steps_all_end_before_one_failure_is_raised(tasks, case):
    case.set("break", "x")
    release = case.set("hold", "y")
    run = approved(tasks, case, "xy")
    case.begun("x"), case.begun("y")
    assert run.state == "running"
    release()
    reaches(run, "failed")
    assert case.steps()[4:] == ["release", "refund"]


@pytest.mark.parametrize(("action", "again"), [("retry", ["release"]), ("cancel", [])])
def test_a_failed_compensation_waits_to_be_retried_or_given_up(tasks, case, action, again):
    case.set("break", "ship")
    mend = case.set("break", "release")
    reaches(run := approved(tasks, case), "compensation_failed")
    assert case.steps() == ["charge", "reserve", "ship", "release"]
    mend()
    getattr(run, action)()
    reaches(run, "failed")
    assert case.steps()[4:] == [*again, "refund"]


def test_a_cancel_waits_for_the_step_that_has_begun_and_undoes_it(tasks, case):
    release = case.set("hold", "reserve")
    run = approved(tasks, case)
    case.begun("reserve")
    assert run.cancel() and run.state == "cancelling" and not run.cancel()
    release()
    with pytest.raises(jobs.RunFailed, match="cancelled"):
        run.result("30s")
    assert case.steps() == ["charge", "reserve", "release", "refund"]


def test_children_give_their_results(tasks, case):
    assert tasks.parent.start(case.tag).result("30s") == ["a", "b", "c"]
    assert sorted(case.steps()) == ["a", "a-begin", "b", "b-begin", "c", "c-begin"]


def test_a_failed_child_is_compensated_and_fails_its_parent(tasks, case):
    case.set("break", "a")
    with pytest.raises(jobs.RunFailed, match="a is broken"):
        tasks.parent.start(case.tag).result("30s")
    assert case.steps() == ["a-begin", "a", "a-undo"]


def test_a_cancel_reaches_the_children(tasks, case):
    run, child = tasks.guardian.start(case.tag), jobs.workflow_run(f"{case.tag}-child")
    reaches(child, "waiting")
    run.cancel()
    reaches(run, "cancelled")
    assert (child.state, case.steps()) == ("cancelled", ["charge", "reserve", "release", "refund"])


def test_a_loop_continues_as_a_new_run_under_the_same_id(tasks, case):
    assert tasks.counting.start(case.tag, 2).result("30s") == "end"
    assert case.steps() == ["2", "1", "0"]


def test_an_unknown_run_says_so(tasks):
    run = jobs.workflow_run("nobody")
    assert run.state == "unknown"
    for action in (run.cancel, run.retry, lambda: run.result("0s")):
        with pytest.raises(jobs.Error, match="nobody"):
            action()
