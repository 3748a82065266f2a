"""A callback runs only when it should, and never vanishes."""

import importlib

import dramatiq
import pytest
from compatibility.release import RELEASES

import jobs
from jobs.testing import Harness

LIMIT = 8 * 2**20


@pytest.fixture
def harness():
    with Harness() as harness:
        yield harness
    importlib.import_module("jobs.app.runtime").reset()


@pytest.fixture
def broken():
    return {2}


@pytest.fixture
def member(harness, broken):
    @jobs.actor(max_retries=0)
    def member(n: int, padding=None):
        if n in broken:
            raise ValueError("no " * 100)
        return padding

    return member


@pytest.fixture
def calls(harness):
    return []


@pytest.fixture
def callback(calls):
    @jobs.actor
    def callback(name, report: jobs.FanOutReport):
        calls.append((name[:10], report.failed, len(report.dead)))

    return callback


def nested(levels):
    value = 1
    for _ in range(levels):
        value = [value]
    return value


def filling(message, spare):
    """Text that leaves `spare` bytes to the limit, in place of a message's empty text."""
    return "x" * (LIMIT - len(message.encode()) - spare)


@pytest.mark.parametrize(("numbers", "called"), [([0, 1], "good"), ([0, 1, 2], "bad"), ([], "good")])
def test_on_success_and_on_failure_exclude_each_other(harness, member, callback, calls, numbers, called):
    either = {"on_success": callback.message("good"), "on_failure": callback.message("bad")}
    jobs.fan_out([member.message(n) for n in numbers], **either)
    harness.run_all(twice=True)
    assert [name for name, *_ in calls] == [called]


def test_on_success_waits_for_the_replay_of_a_dead_member(harness, member, callback, calls, broken, caplog):
    jobs.fan_out([member.message(n) for n in (0, 2, 1)], on_success=callback.message("good"))
    harness.run_all()
    assert calls == []
    assert "has 1 failed members, so its on_success is not sent" in caplog.text
    broken.clear()
    jobs.dead.replay(actor="member")
    harness.run_all()
    assert calls == [("good", 0, 0)]


def test_an_attempt_that_the_applications_own_retries_repeats_is_no_success(harness, callback, calls):
    class Own(dramatiq.middleware.Retries):
        def after_process_message(self, *args, **kwargs):
            super().after_process_message(*args, **kwargs)

    jobs.configure(middleware=[Own(max_retries=1)])
    fail = jobs.actor(lambda: 1 / 0, actor_name="fail")
    jobs.fan_out([fail.message()], on_success=callback.message("good"), on_failure=callback.message("bad"))
    harness.run_all()
    assert calls == [("bad", 1, 1)]


def test_then_goes_with_neither(member, callback):
    with pytest.raises(jobs.InvalidJob, match="then= runs in either case"):
        jobs.fan_out([member.message(0)], then=callback.message("a"), on_success=callback.message("b"))


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES, ids=str)
@pytest.mark.rabbitmq
def test_an_old_worker_leaves_the_choice_to_a_new_one(app, release, tmp_path_factory):
    app.write("""
        import jobs, ledger

        @jobs.actor(max_retries=0)
        def member(n: int):
            1 / n

        @jobs.actor
        def callback(name: str):
            ledger.record("called", name=name)
    """)
    old = app.worker(env=release.unpack(tmp_path_factory.mktemp("release")))
    tasks = app.load()
    for n in (0, 1):
        either = {name: tasks.callback.message(f"{name} {n}") for name in ("on_success", "on_failure")}
        jobs.fan_out([tasks.member.message(n)], **either)
    old.wait_for_log("This worker has no such actor")
    assert (old.stop(), app.records("called")) == (0, [])
    app.worker()
    assert sorted(each["name"] for each in app.wait_for("called", 2)) == ["on_failure 0", "on_success 1"]


def test_a_callback_with_no_room_for_its_report_is_refused(harness, member, callback):
    with pytest.raises(jobs.InvalidJob, match="the limit is 8,388,608"):
        jobs.fan_out([member.message(0)], then=callback.message(filling(callback.message(""), 100)))
    assert harness.sent() == []


def test_a_report_lists_as_many_dead_members_as_fit(harness, member, callback, calls):
    jobs.fan_out([member.message(2)] * 4, then=callback.message(filling(callback.message(""), 1200)))
    harness.run_all()
    assert calls == [("x" * 10, 4, 2)]


@pytest.mark.parametrize("n", [0, 2])
def test_a_callback_that_a_middleware_pushes_over_the_limit_is_dead(harness, member, callback, n):
    class Pad(dramatiq.Middleware):
        def before_enqueue(self, broker, message, delay):
            message.options["padding"] = "x" * 1000

    jobs.configure(middleware=[Pad()])
    sent = jobs.fan_out([member.message(n)], then=callback.message(filling(callback.message(""), 500)))
    harness.run_all()
    (letter,) = jobs.dead.search(actor="callback")
    assert "The callback could not be sent" in letter.error and "the limit is" in letter.error
    assert sent.progress().failed == (n == 2)


@pytest.mark.parametrize("limit", ["size", "nesting"])
@pytest.mark.parametrize(
    ("option", "n", "dead"),
    [("on_success", 0, "member"), ("on_failure", 2, "callback"), ("on_retry_exhausted", 2, "callback")],
)
def test_a_jobs_callback_that_is_over_a_limit_leaves_a_letter(
    harness, member, callback, limit, option, n, dead
):
    padding = nested(64) if limit == "nesting" else filling(member.message(n, ""), 60)
    member.send_with_options(args=(n, padding), **{option: callback})
    harness.run_all()
    (letter,) = jobs.dead.search(actor=dead)
    assert "callback: " in letter.error and "the limit" in letter.error


@pytest.mark.parametrize("option", ["on_failure", "on_retry_exhausted"])
def test_a_callback_of_an_actor_that_the_worker_lacks_leaves_a_letter(harness, member, option):
    sent = member.send_with_options(args=(2,), **{option: "nobody"})
    harness.run_all()
    (letter,) = jobs.dead.search(actor="nobody")
    assert "ActorNotFound" in letter.error
    assert letter.args[0]["message_id"] == sent.message_id


@pytest.mark.parametrize("result", [nested(70), "x" * LIMIT], ids=["nesting", "size"])
def test_a_step_whose_result_the_next_cannot_take_is_dead(harness, member, result):
    first = jobs.actor(lambda: result, actor_name="first", max_retries=0)
    (first.message() | member.message(0)).run()
    harness.run_all()
    (letter,) = jobs.dead.search()
    assert letter.actor == "first" and "the limit" in letter.error
