"""One hook hears of every dead letter."""

import importlib

import dramatiq
import pytest

import jobs
from jobs.testing import Harness

TASKS = """
    import os, time
    import dramatiq, jobs, ledger

    @jobs.actor(queue_name="alerts")
    def alert(job: jobs.DeadJob):
        ledger.record("told", id=job.id, reason=job.reason, actor=job.actor, args=job.args)

    @jobs.actor(max_retries=0, time_limit="200ms")
    def die(how: str):
        if how == "crash":
            os._exit(1)
        while how == "timeout":
            time.sleep(0.01)
        raise jobs.Reject() if how == "rejected" else ValueError(how)

    class DieOnce(dramatiq.Middleware):
        def before_enqueue(self, broker, message, delay):
            if message.actor_name == "alert" and os.path.exists("die-once"):
                os.remove("die-once")
                os._exit(1)

    jobs.configure(on_dead=alert, unknown_actor_wait="1ms", middleware=[DieOnce()])
"""


@pytest.fixture
def harness():
    with Harness() as harness:
        yield harness
    importlib.import_module("jobs.app.runtime").reset()


@pytest.fixture
def told(harness):
    heard = []

    @jobs.actor(queue_name="alerts")
    def alert(job: jobs.DeadJob):
        heard.append(job)

    return heard


def fails(name="fail", **options):
    def fail(*args, **kwargs):
        raise ValueError("no")

    return jobs.actor(fail, actor_name=name, **{"max_retries": 0, **options})


def test_a_worker_tells_of_each_reason(app):
    app.write(TASKS)
    app.worker()
    die = app.load().die
    sent = {how: die.send(how) for how in ("error", "rejected", "timeout")}
    sent["expired"] = die.send_with_options(args=("late",), max_age=1, delay=10)
    sent["schema"] = die.broker.enqueue(die.message("x").copy(args=(1, 2)))
    sent["unknown_actor"] = jobs.send("nobody")
    app.publish_raw("default", b"not a job")
    told = {each["reason"]: each for each in app.wait_for("told", 7)}
    assert {reason: told[reason]["id"] for reason in sent} == {k: v.message_id for k, v in sent.items()}
    assert (told["error"]["actor"], told["error"]["args"]) == ("die", ["error"])
    assert (told["malformed"]["actor"], told["malformed"]["args"]) == (None, None)


@pytest.mark.slow
def test_a_job_that_crashes_is_told_of_and_a_crash_loses_no_call(app):
    app.write(TASKS)
    app.worker()
    die = app.load().die
    (app.directory / "die-once").touch()
    app.wait_for("told", id=die.send("error").message_id, timeout=60)
    assert not (app.directory / "die-once").exists()
    app.wait_for("told", id=die.send("crash").message_id, reason="crash", timeout=60)


def test_it_is_called_once_after_the_last_attempt(harness, told):
    message = fails(on_dead="alert", max_retries=2).send(1, size=2)
    harness.run_all()
    (job,) = told
    assert (job.id, job.queue, job.actor, job.attempts) == (message.message_id, "default", "fail", 3)
    assert (job.reason, job.error, job.args, job.kwargs) == ("error", "ValueError: no", [1], {"size": 2})
    assert "raise ValueError" in job.traceback


def test_a_sender_tells_of_overflow(harness, told):
    jobs.queue("default", max_length=1, when_full="drop_oldest")
    fail = fails(on_dead="alert")
    first, _ = fail.send(), fail.send()
    harness.drain(queues="alerts")
    assert [(job.id, job.reason) for job in told] == [(first.message_id, "overflow")]


def test_a_jobs_own_hook_takes_the_place_of_its_actors(harness):
    names = []
    for name in ("actor", "job"):
        jobs.actor(lambda job, name=name: names.append(name), actor_name=name)
    own = fails("own", on_dead="actor")
    own.send()
    own.send_with_options(on_dead="job")
    harness.run_all()
    assert names == ["actor", "job"]


def test_arguments_that_no_longer_fit_are_left_out(harness, told):
    fails(on_dead="alert").send("x" * (8 * 2**20 - 300))
    harness.run_all()
    assert [(job.reason, job.args) for job in told] == [("error", None)]


@pytest.mark.parametrize("how", ["raises", "sends", "pipes", "fans out"])
def test_it_cannot_loop(harness, how):
    fail, calls = fails(on_dead="alert"), []
    succeed = jobs.actor(lambda: None, actor_name="succeed")

    @jobs.actor(max_retries=1, on_dead="alert")
    def alert(job):
        calls.append(job["id"])
        if how == "sends":
            fail.send()
        elif how == "pipes":
            dramatiq.pipeline([succeed.message(), fail.message()]).run()
        elif how == "fans out":
            jobs.fan_out([succeed.message()], then=fail)
        else:
            raise ValueError("nor this")

    first = fail.send()
    assert harness.run_all().dead == 2
    assert set(calls) == {first.message_id}


def test_a_hook_whose_job_cannot_be_sent_is_dead_itself(harness):
    jobs.actor(lambda job: None, actor_name="alert", idempotency_key="{job[missing]}")
    fails(on_dead="alert").send()
    harness.run_all()
    assert sorted(letter.actor for letter in jobs.dead.search()) == ["alert", "fail"]


def test_a_hook_is_an_actor_or_its_name(harness):
    with pytest.raises(jobs.ConfigError, match="on_dead takes an actor or its name"):
        fails(on_dead=print)
    with pytest.raises(jobs.ConfigError, match="on_dead takes an actor or its name"):
        jobs.configure(on_dead=print)
