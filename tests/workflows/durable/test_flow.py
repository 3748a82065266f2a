"""Long waits, limits and mistakes, on the test kit's clock. None of this starts a server."""

import functools
import logging
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime, timedelta

import pytest
from cryptography.fernet import Fernet

import jobs
from jobs.database import steps
from jobs.workflows.pruning import prune


def failure_of(function, *args):
    with pytest.raises(jobs.RunFailed) as raised:
        jobs.workflow(function).start(*args).result()
    return str(raised.value)


def test_a_three_day_wait_takes_no_time(harness, echo):
    @jobs.workflow
    def approve(flow):
        try:
            return flow.run(echo, flow.wait_for("approval", timeout="3d"))
        except jobs.WaitTimeout:
            return "late"

    began, early, late = harness.now, approve.start(), approve.start()
    harness.run_for("71h")
    assert (early.state, late.state) == ("waiting", "waiting")
    jobs.signal(early.id, "approval", "yes")
    assert (early.result(), late.result()) == ("yes", "late")
    assert harness.now - began == timedelta(days=3)


def test_a_signal_counts_by_when_it_was_sent_and_not_by_when_a_worker_looks(harness):
    @jobs.workflow
    def listen(flow):
        try:
            return flow.wait_for("go", timeout="1h")
        except jobs.WaitTimeout:
            return ["late", flow.wait_for("go")]

    early, late = listen.start(), listen.start()
    harness.drain()
    jobs.signal(early.id, "go", 1)
    harness.advance("2h")
    jobs.signal(late.id, "go", 2)
    assert (early.result(), late.result()) == (1, ["late", 2])


def test_a_sleep_takes_a_duration_or_a_moment(harness):
    @jobs.workflow
    def nap(flow) -> timedelta:
        began = flow.now()
        flow.sleep("100ms")
        flow.sleep(timedelta(milliseconds=200))
        flow.sleep(began)
        first = flow.now() - began
        flow.sleep(began + timedelta(days=400))
        return flow.now() - began + first

    assert nap.start().result() == timedelta(days=400, milliseconds=300)


def test_a_step_takes_options_and_guards(harness, echo, seen):
    @jobs.actor(rate_limit="1/h")
    def limited() -> float:
        return harness.now.timestamp()

    @jobs.workflow
    def guarded(flow):
        flow.run(echo.with_options(delay="1d"), 1)
        return flow.all([limited.message(), limited.message()])

    run = guarded.start()
    harness.run_for("23h")
    assert seen == []
    first, second = run.result()
    assert abs(second - first) >= 3600


def test_a_step_that_a_guard_skips_still_ends(harness, seen):
    @jobs.actor(idempotency_key="{n}")
    def once(n):
        seen.append(jobs.current().idempotency_key)

    @jobs.actor(unique="{n}")
    def alone(n) -> int:
        return n

    @jobs.actor(idempotency_key="{n}")
    def typed(n) -> int:
        return n

    @jobs.workflow
    def repeats(flow):
        flow.run(once, 1), flow.run(once, 1), flow.run(typed, 1)
        alike = flow.all([alone.message(1), alone.message(1), typed.message(1)], return_exceptions=True)
        return [getattr(each, "reason", each) for each in alike]

    assert repeats.start().result() == [1, 1, "duplicate"]
    assert len(seen) == 1 and "1" in seen[0]


def test_a_step_delivered_twice_runs_once(harness, echo, seen):
    run = jobs.workflow(name="twice")(lambda flow: [flow.run(echo, 1), flow.run(echo, 2)]).start()
    harness.run_all(twice=True)
    assert (run.result(), seen) == ([1, 2], [1, 2])


def test_all_keeps_the_order_and_can_return_failures(harness, echo):
    @jobs.workflow
    def mixed(flow):
        same = echo.message(7)
        results = flow.all([same, echo.message("bad"), same], return_exceptions=True)
        return [flow.all([]), [type(each).__name__ for each in results]]

    assert mixed.start().result() == [[], ["int", "StepFailed", "int"]]


def test_neither_except_nor_finally_can_go_on_past_a_wait(harness, echo, seen):
    @jobs.workflow
    def stubborn(flow):
        try:
            flow.sleep("1h")
        except Exception:
            flow.run(echo, "except")
        finally:
            flow.run(echo, "finally")

    run = stubborn.start()
    harness.drain()
    assert seen == []
    run.result()
    assert seen == ["finally"]


def test_a_decorated_workflow_works_and_no_run_sees_anothers_variables(harness, echo):
    tenant = ContextVar("tenant", default=None)

    def logged(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    @jobs.workflow
    @logged
    def scoped(flow, name: str):
        before = tenant.get()
        tenant.set(name)
        return [before, flow.run(echo, name), flow.replaying]

    assert [run.result() for run in map(scoped.start, "ab")] == [[None, "a", False], [None, "b", False]]


def test_an_ended_run_is_deleted_after_its_retention(harness, echo):
    brief = jobs.workflow(name="brief", retention="1d")(lambda flow: flow.wait_for("go"))
    ended, waiting = brief.start(), brief.start()
    jobs.signal(ended.id, "go")
    jobs.signal("never started", "go")
    states = []
    for duration in ("23h", "2h", "7d"):
        harness.run_for(duration)
        prune(echo.broker.database)
        states.append([ended.state, waiting.state, jobs.workflow_run("never started").state])
    assert states == [
        ["done", "waiting", "pending"],
        ["unknown", "waiting", "pending"],
        ["unknown", "waiting", "unknown"],
    ]


def test_private_data_is_in_neither_the_database_nor_the_errors(harness, caplog):
    jobs.configure(encryption_keys=Fernet.generate_key().decode())

    @jobs.actor(sensitive=["card"], max_retries=0)
    def charge(card):
        raise ValueError(f"{card} is declined")

    @jobs.actor
    def fetch():
        return "private result"

    @jobs.workflow(sensitive=["password"])
    def pay(flow, password):
        try:
            flow.run(fetch), flow.wait_for("go"), flow.run(charge, "4111-1111")
        except jobs.StepFailed as failure:
            raise ValueError(f"private error, {password}, 4111-1111") from failure

    jobs.signal((run := pay.start("hunter22")).id, "go", "private signal")
    with caplog.at_level(logging.INFO), pytest.raises(jobs.RunFailed, match="private error") as raised:
        run.result()
    with fetch.broker.database.transaction() as connection:
        stored = [connection.exec_driver_sql(f"SELECT * FROM jobs_{t}").all() for t in ("runs", "steps")]
    stored = repr([[tuple(row) for row in rows] for rows in stored])
    assert "private" not in stored
    assert not [each for each in ("hunter22", "4111-") if each in f"{stored} {raised.value} {caplog.text}"]


def test_past_the_limit_of_steps_the_function_is_told_what_to_do(harness, echo, seen):
    def wide(flow):
        flow.all(echo.message(n) for n in range(20_001))

    assert "limit of 20,000 steps" in failure_of(wide) and seen == []


def test_a_result_that_cannot_be_kept_fails_its_step(harness):
    @jobs.actor
    def odd(kind) -> str:
        return {"large": "x" * 2**20, "object": object(), "mistyped": [1]}[kind]

    @jobs.workflow
    def collect(flow):
        ends = flow.all(
            [odd.message(kind) for kind in ("large", "object", "mistyped")], return_exceptions=True
        )
        return [f"{each.reason}: {each.error}" for each in ends]

    large, unknown, mistyped = collect.start().result()
    assert large.startswith("result: ") and "limit is 1,048,576" in large
    assert "cannot be kept" in unknown and "does not fit str" in mistyped


def test_a_signal_that_cannot_be_kept_is_refused(harness):
    for arguments, text in [
        (("id", "go", "x" * 2**20), "limit is 1,048,576"),
        (("id", "go", object()), "cannot be kept"),
        (("id", " "), "cannot name a signal"),
        (("a\0b", "go"), "cannot name a run"),
        ((None, "go"), "cannot name a run"),
    ]:
        with pytest.raises(jobs.InvalidJob, match=text):
            jobs.signal(*arguments)
    assert jobs.workflow_run("id").state == "unknown"


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda flow, echo: echo.send(1), "cannot send. Use flow.run"),
        (lambda flow, echo: jobs.publish("a.b", 1), "cannot send"),
        (lambda flow, echo: jobs.signal("other", "go"), "Do that in a step"),
        (lambda flow, echo: flow.run(print), "takes an actor or a workflow"),
        (lambda flow, echo: flow.run(echo.message(1)), "takes an actor or a workflow"),
        (lambda flow, echo: flow.run(echo), "value"),
        (lambda flow, echo: flow.run(echo, object()), "value"),
        (lambda flow, echo: flow.all([echo]), "takes a list of messages"),
        (lambda flow, echo: flow.sleep(5), "Add a unit"),
        (lambda flow, echo: flow.sleep(datetime(2030, 1, 1)), "must have a time zone"),
        (lambda flow, echo: flow.continue_as_new(1), "mistaken"),
    ],
)
def test_a_mistake_in_the_function_fails_the_run_with_its_cause(harness, echo, seen, mistake, text):
    def mistaken(flow):
        mistake(flow, echo)

    assert text in failure_of(mistaken) and seen == []


def test_a_wrong_declaration_or_start_is_refused(harness):
    async def waits(flow): ...

    def needs(flow, n: int): ...

    for declare, text in [
        (lambda: jobs.workflow(waits), "plain def"),
        (lambda: jobs.workflow(name="none")(lambda: None), "first parameter"),
        (lambda: jobs.workflow(max_retries=3)(needs), "belong to the actors"),
        (lambda: jobs.workflow(retension="1d")(needs), "retention"),
        (lambda: jobs.workflow("name"), "takes a function"),
    ]:
        with pytest.raises(jobs.ConfigError, match=text):
            declare()
    declared = jobs.workflow(needs)
    for start in (declared.start, lambda: declared.start("seven"), lambda: declared.with_options(id="")):
        with pytest.raises(jobs.InvalidJob):
            start()


def test_an_endless_loop_ends_a_test_with_advice(harness):
    harness.limit = 5

    @jobs.workflow
    def forever(flow):
        flow.sleep("1d")
        flow.continue_as_new()

    forever.start()
    with pytest.raises(jobs.Error, match="looping for ever"):
        harness.run_all()


def test_a_refusal_that_the_function_catches_is_met_again_in_each_replay(harness, echo):
    @jobs.actor
    def count(n: int) -> int:
        return n

    @jobs.workflow
    def lenient(flow, given):
        def first_that_works(call, *choices):
            for choice in choices:
                with suppress(jobs.InvalidJob):
                    return call(choice)
            raise AssertionError

        first_that_works(flow.sleep, given, "1h")
        return [first_that_works(functools.partial(flow.run, count), given, 7), flow.run(echo, "end")]

    assert lenient.start("seven").result() == [7, "end"]


def test_an_id_that_another_workflow_has_is_refused(harness):
    fulfil, give_back = (jobs.workflow(name=name)(lambda flow: None) for name in ("fulfil", "give_back"))
    fulfil.with_options(id=7).start()
    with pytest.raises(jobs.InvalidJob, match="belongs to a run of fulfil"):
        give_back.with_options(id=7).start()
    give_back.actor.broker.enqueue(give_back.with_options(id=7).message())
    harness.drain()
    assert ["belongs to a run of fulfil" in letter.error for letter in jobs.dead.search()] == [True]


def test_a_childs_id_from_before_continuing_as_new_gives_no_stale_result(harness):
    bill = jobs.workflow(name="bill")(lambda flow: None)

    def subscription(flow):
        flow.run(bill.with_options(id="bill"))
        flow.continue_as_new()

    assert "belongs to another run" in failure_of(subscription)


def test_a_message_made_once_gives_each_run_its_own_key(harness, seen):
    @jobs.actor
    def notify():
        seen.append(jobs.current().idempotency_key)

    steps = [notify.message()]
    harness.advance("1s")
    w = jobs.workflow(name="w")(lambda flow: flow.all(steps))
    w.start().result(), w.start().result()
    assert len(set(seen)) == 2


def test_a_deadline_that_has_passed_is_no_error(harness):
    @jobs.workflow
    def w(flow):
        deadline = flow.now() + timedelta(hours=1)
        flow.sleep("2h")
        flow.sleep(deadline - flow.now())

    run = w.start()
    harness.run_all()
    assert run.state == "done"


def test_a_pending_runs_later_signal_is_kept_for_seven_days(harness):
    w = jobs.workflow(name="w")(lambda flow: flow.wait_for("b", timeout="1h"))
    jobs.signal("r", "a")
    harness.advance("6d")
    jobs.signal("r", "b", 1)
    harness.advance("2d")
    prune(w.actor.broker.database)
    assert w.with_options(id="r").start().result() == 1


@pytest.fixture
def rows_read(monkeypatch):
    """By each transaction, of the runs' records."""
    read, tails = [], steps.tails

    def counted(*args):
        read.append(sum(map(len, (found := tails(*args)).values())))
        return found

    monkeypatch.setattr(steps, "tails", counted)
    return read


def test_a_loop_reads_only_the_end_of_its_record(harness, echo, rows_read):
    @jobs.workflow
    def poll(flow):
        for _ in range(30):
            flow.run(echo, 1)
            flow.sleep("1m")

    poll.start().result()
    assert max(rows_read) < 15


@pytest.mark.slow
def test_long_records_that_come_due_together_are_read_a_few_at_a_time(harness, rows_read):
    long = jobs.workflow(name="long")(
        lambda flow: [flow.random() for _ in range(11_000)] and flow.sleep("1h")
    )
    runs = [long.start() for _ in range(3)]
    harness.run_all()
    assert [run.state for run in runs] == ["done"] * 3 and max(rows_read) < 23_000
