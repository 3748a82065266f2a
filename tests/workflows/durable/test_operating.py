"""Retrying and cancelling runs in awkward places, on the test kit's clock."""

import dramatiq
import pytest

import jobs


@pytest.fixture
def broken():
    return {"bad"}


@pytest.fixture
def do(harness, seen, broken):
    @jobs.actor(max_retries=0)
    def do(what: str) -> str:
        if what in broken:
            raise ValueError(what)
        seen.append(what)
        return what

    return do


def test_retrying_a_parallel_call_repeats_only_its_failures_and_revives_a_child(harness, echo, seen):
    broken = [True]

    @jobs.actor(max_retries=0)
    def fragile():
        assert not broken

    @jobs.workflow
    def child(flow):
        return [flow.run(echo, "in the child"), flow.run(fragile)]

    @jobs.workflow
    def parent(flow):
        return flow.all([echo.message(1), fragile.message(), child.message()])

    run = parent.start()
    harness.run_all()
    assert run.state == "failed"
    broken.clear()
    run.retry()
    assert (run.result(), seen) == ([1, None, ["in the child", None]], [1, "in the child"])


def test_replaying_a_steps_dead_letter_points_to_its_run(harness, echo, seen):
    run = jobs.workflow(name="doomed")(lambda flow: flow.run(echo, "bad")).start()
    harness.run_all()
    (letter,) = jobs.dead.search()
    jobs.dead.replay(letter.id)
    harness.run_all()
    (letter,) = jobs.dead.search()
    assert f"jobsctl workflows retry {run.id}" in letter.error and seen == ["bad"]


def test_a_step_whose_job_was_purged_is_sent_again_by_a_retry(harness, echo):
    @jobs.actor(queue_name="elsewhere")
    def far():
        return "far"

    run = jobs.workflow(name="purged")(lambda flow: flow.run(far)).start()
    harness.drain(queues="default")
    assert far.broker.backend.purge(far.broker.queues["elsewhere"]) == 1
    harness.run_for("1m")
    assert run.state == "running"
    run.retry()
    assert run.result() == "far"


def test_a_cancel_stops_a_step_that_has_not_begun_or_waits_for_a_retry(harness, echo, seen):
    @jobs.actor(min_backoff="1h")
    def failing():
        seen.append("failing")
        raise ConnectionError

    @jobs.workflow
    def slow(flow):
        flow.undo_with(echo, "undo")
        flow.all([failing.message(), echo.with_options(delay="1h").message("never")])

    run = slow.start()
    harness.drain()
    run.cancel()
    harness.drain()
    assert run.state == "cancelled"
    harness.run_all()
    assert seen == ["failing", "undo"]


def test_a_retry_does_not_repeat_steps_that_are_done(harness, do, seen, broken):
    @jobs.workflow
    def payout(flow):
        results = flow.all([do.message("bad"), do.message("a")], return_exceptions=True)
        for each in results:
            if isinstance(each, str):
                flow.run(do, f"pay {each}")
        for each in results:
            if isinstance(each, Exception):
                raise each

    run = payout.start()
    harness.run_all()
    broken.clear()
    run.retry()
    run.result()
    assert seen == ["a", "pay a", "bad", "pay bad"]


def test_a_forced_retry_does_not_double_a_compensation(harness, do, seen):
    @jobs.workflow
    def trip(flow):
        results = flow.all([do.message("hotel"), do.message("bad")], return_exceptions=True)
        for each in results:
            if isinstance(each, str):
                flow.undo_with(do, f"refund {each}")
        for each in results:
            if isinstance(each, Exception):
                raise each

    run = trip.start()
    harness.run_all()
    run.retry(force=True)
    harness.run_all()
    assert seen == ["hotel", "refund hotel"]


def test_force_reaches_a_compensated_child(harness, do, seen, broken):
    @jobs.workflow
    def child(flow):
        flow.undo_with(do, "undo")
        return flow.run(do, "bad")

    run = jobs.workflow(name="parent")(lambda flow: flow.run(child)).start()
    harness.run_all()
    broken.clear()
    run.retry(force=True)
    harness.run_all()
    assert run.state == "done"


def test_a_step_cancelled_by_its_job_id_can_be_retried(harness, do, seen):
    run = jobs.workflow(name="w")(lambda flow: flow.run(do.with_options(delay="1m"), "x")).start()
    harness.drain()
    jobs.cancel(harness.sent(do)[0].id)
    harness.run_all()
    assert run.state == "failed"
    harness.run_for("10m")
    run.retry()
    harness.run_all()
    assert run.state == "done"


def test_replaying_the_letter_of_a_step_that_never_began_is_refused(harness, seen):
    @jobs.actor(queue_name="far", max_age="1m")
    def late():
        seen.append("late")

    run = jobs.workflow(name="w")(lambda flow: flow.run(late)).start()
    harness.run_for("1h", queues="default")
    harness.run_all()
    (letter,) = jobs.dead.search()
    jobs.dead.replay(letter.id)
    harness.run_all()
    assert (run.state, seen) == ("failed", [])
    assert [f"workflows retry {run.id}" in each.error for each in jobs.dead.search()] == [True]


def test_a_cancel_undoes_the_members_of_an_all_that_are_done(harness, do, seen):
    @jobs.workflow
    def trip(flow):
        for each in flow.all(
            [do.message("hotel"), do.with_options(delay="1h").message("car")], return_exceptions=True
        ):
            if not isinstance(each, jobs.StepFailed):
                flow.undo_with(do, f"refund {each}")

    run = trip.start()
    harness.drain()
    run.cancel()
    harness.run_all()
    assert seen == ["hotel", "refund hotel"]


def test_no_step_starts_after_a_cancel(harness, seen):
    @jobs.actor(queue_name="far")
    def ship():
        seen.append("ship")

    run = jobs.workflow(name="w")(lambda flow: flow.run(ship)).start()
    harness.drain(queues="default")
    assert run.cancel()
    harness.run_for("1h", queues="far")
    assert seen == []


def test_cancelling_a_parent_whose_child_is_queued_delays_no_other_run(harness, do, seen):
    child = jobs.workflow(name="child", queue_name="far")(lambda flow: None)
    parent = jobs.workflow(name="parent")(lambda flow: flow.run(child)).start()
    harness.drain(queues="default")
    parent.cancel()
    harness.advance("1ms")
    jobs.workflow(name="other")(lambda flow: flow.run(do, "other")).start()
    harness.run_for("5s", queues="default")
    assert (parent.state, seen) == ("cancelled", ["other"])


def test_a_cancel_that_meets_other_code_skips_no_compensation(harness, seen):
    amount = [5]

    @jobs.actor(queue_name="far")
    def charge(n):
        seen.append("charge")

    @jobs.actor
    def refund():
        seen.append("refund")

    @jobs.workflow
    def w(flow):
        flow.run(charge, amount[0])
        flow.undo_with(refund)
        flow.wait_for("x")

    run = w.start()
    harness.drain(queues="default")
    harness.drain(queues="far")
    assert run.state == "running" and run.cancel()
    amount[0] = 6  # One worker of a rolling deploy.
    harness.drain()
    amount[0] = 5
    assert run.state == "stopped"
    harness.run_for("1m")
    assert (run.state, seen) == ("cancelled", ["charge", "refund"])


def test_a_step_that_waits_for_a_limit_of_its_own_is_cancelled(harness):
    @jobs.actor
    def poll():
        raise dramatiq.RateLimitExceeded("busy")

    run = jobs.workflow(name="w")(lambda flow: flow.run(poll)).start()
    harness.run_for("5s")
    run.cancel()
    harness.run_for("1m")
    assert run.state == "cancelled"


def test_a_cancel_just_after_a_retry_reaches_the_child(harness, do, broken):
    child = jobs.workflow(name="child")(lambda flow: [flow.run(do, "bad"), flow.wait_for("never")])
    run = jobs.workflow(name="parent")(lambda flow: flow.run(child.with_options(id="child"))).start()
    harness.run_all()
    broken.clear()
    run.retry()
    run.cancel()
    harness.run_all()
    assert (run.state, jobs.workflow_run("child").state) == ("cancelled", "cancelled")


def test_a_retry_forgets_a_timeout_or_a_refusal(harness, do):
    argument = [7]
    run = jobs.workflow(name="w")(
        lambda flow: [flow.wait_for("go", timeout="1h"), flow.run(do, *argument)]
    ).start()
    with pytest.raises(jobs.RunFailed, match="did not come in time"):
        run.result()
    run.retry()
    jobs.signal(run.id, "go", 1)
    with pytest.raises(jobs.RunFailed, match="argument 'what'"):
        run.result()
    argument[0] = "seven"
    run.retry()
    assert run.result() == [1, "seven"]
