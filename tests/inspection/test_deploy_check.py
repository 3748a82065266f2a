"""`jobsctl check`: the old code has sent the jobs, and the new code is checked against them."""

import json

import pytest
from cryptography.fernet import Fernet

import jobs
from jobs.core import envelope, retry_state
from jobs.database import lines
from jobs.inspection.deploy_check import Check
from support import wait_until

OLD = """
    import jobs, ledger

    @jobs.actor
    def charge(order: int, card: str = ""):
        ledger.record("charged", order=order, attempt=jobs.current().attempt)

    @jobs.actor
    def removed(): ...

    @jobs.actor
    def retyped(amount: str): ...

    @jobs.actor
    def kept(*values): ...

    @jobs.actor(queue_name="retired")
    def moved(): ...

    @jobs.actor(queue_name="ordered", order_by="{key}")
    def ordered(key: str): ...

    jobs.queue("ordered", partitions=1)

    @jobs.subscriber("orders.*", group="audit")
    def audit(event): ...
"""
NEW = """
    import jobs

    @jobs.actor
    def charge(order: int, currency: str, card: str = ""): ...

    @jobs.actor
    def retyped(amount: int): ...

    @jobs.actor
    def kept(*values): ...

    @jobs.actor
    def moved(): ...

    @jobs.subscriber("orders.paid", group="audit")
    def audit(event): ...
"""
HELD = """
    import jobs

    @jobs.actor(fair_by="{tenant}")
    def deliver(tenant: str): ...
"""


def check(broker, queues=()):
    return Check(broker, queues).run()


def test_it_names_what_the_new_code_cannot_run_and_what_it_did_not_see(app):
    app.write(OLD)
    app.write(NEW, "new")
    old = app.load()
    old.charge.broker.backend.declare(old.charge.broker.served())
    first, *_ = [old.charge.send(order, card="4242-secret") for order in range(3)]
    old.charge.with_options(priority=-1).send(3)
    old.removed.send(), old.retyped.send("ten"), old.kept.send(), old.moved.send(), old.ordered.send("a")
    (old.kept.message() | old.removed.message()).run()
    old.charge.with_options(delay="1h").send(9)
    jobs.publish("orders.paid", {}), jobs.publish("orders.lost", {})

    done = app.cli("check", "new")
    assert done.returncode == 1, done.stderr
    for text in [
        "4 jobs (4 ready) of charge in default would fail.",
        "missing a required argument: 'currency'",
        f"the job {first.message_id}, charge(int, card=str)",
        "Why: There is no actor 'removed'.",
        "argument 'amount' does not fit int",
        "A later step of its pipeline fails. There is no actor 'removed'.",
        "No actor uses the queue 'retired'",
        "The group has no subscriber of orders.lost.",
        "Checked 11 jobs (11 ready): 9 would fail.",
        "Not seen: 1 job in the partitions of ordered.",
        "Not seen: 1 job delayed",
    ]:
        assert text in done.stdout
    assert "secret" not in done.stdout + done.stderr

    wait_until(lambda: (app.depth(), app.depth("default:urgent"), app.depth("retired")) == (7, 1, 1))
    assert check(old.charge.broker).problems == []


def test_it_judges_as_a_worker_would_and_quotes_no_value(app):
    app.write("""
        from typing import Literal
        import jobs

        @jobs.actor
        def charge(card: Literal["visa"]): ...

        jobs.queue("vip")
    """)
    charge = app.load(encryption_keys=Fernet.generate_key()).charge
    retry = {retry_state.HEADER: retry_state.pack(charge.message("visa"), {})}
    app.configure(encryption_keys=Fernet.generate_key())
    charge.with_options(queue_name="vip").send("visa")
    charge.with_options(on_dead="gone").send("visa")
    charge.broker.enqueue(charge.message().copy(args=("4242-secret",)))
    app.publish_raw("default", charge.message("visa").encode(), headers=retry)
    problems = check(charge.broker).problems
    assert [(each.queue, each.kind) for each in problems] == [
        ("default", kind) for kind in ("actor", "arguments", "malformed")
    ]
    assert "on_dead" in problems[0].why and "not in encryption_keys" in problems[2].why
    assert "argument 'card' does not fit" in problems[1].why and "secret" not in repr(problems)


@pytest.mark.slow
def test_its_options(app):
    app.write(OLD)
    app.write(NEW, "new")
    old = app.load()
    old.kept.send(), old.moved.send(), old.kept.with_options(delay="1h").send()
    app.publish_raw("retired", "not a job")
    assert app.cli("check", "new", "--queues", "default").returncode == 0
    assert app.cli("check", "tasks", "--queues", "default", "--strict").returncode == 1
    assert "Did you mean 'retired'?" in app.cli("check", "new", "--queues", "retird").stderr
    report = json.loads(app.cli("check", "new", "--queues", "retired", "--json").stdout)
    assert [(each["kind"], each["counts"]) for each in report["problems"]] == [
        ("queue", {"ready": 1}),
        ("malformed", {"ready": 1}),
    ]
    assert report["unseen"] == [{"what": "delayed", "count": 1, "queue": None}]


@pytest.mark.slow
def test_a_long_queue_keeps_its_order(app):
    app.write(OLD)
    old, count = app.load(), 12_000
    broker = old.charge.broker
    with jobs.bulk():
        for order in range(count):
            old.charge.send(order)
    assert check(broker, ["default"]).checked == {"ready": count}
    wait_until(lambda: app.depth() == count)
    with broker.backend.take(broker.queues["default"], count) as deliveries:
        assert [envelope.decode(each.body).args[0] for each in deliveries] == list(range(count))


@pytest.mark.slow
def test_no_number_of_checks_changes_a_jobs_fate(app):
    app.write(OLD)
    old = app.load()
    for order in range(5):
        old.charge.send(order)
    for _ in range(22):  # RabbitMQ's own default is to give up after twenty deliveries.
        assert check(old.charge.broker, ["default"]).checked == {"ready": 5}
        wait_until(lambda: app.depth() == 5)
    app.worker("--threads", "1", "--queues", "default")
    assert [(run["order"], run["attempt"]) for run in app.wait_for("charged", 5)] == [
        (n, 1) for n in range(5)
    ]


@pytest.mark.slow
def test_it_reads_held_jobs_and_schedules(database_app):
    app = database_app
    app.write(HELD)
    app.write(HELD.replace("tenant: str", "tenant: str, url: str"), "new")
    deliver = app.load().deliver
    jobs.pause("default", key="acme")
    worker = app.worker()
    deliver.send("acme"), deliver.send("acme")
    jobs.schedule("nightly", deliver.message("acme"), every="3650d")
    wait_until(lambda: len(list(lines.read(deliver.broker.database))) == 2)
    worker.stop()
    done = app.cli("check", "new")
    assert done.returncode == 1 and "3 jobs (2 held, 1 scheduled) of deliver in default" in done.stdout
    report = check(deliver.broker)
    assert (report.checked, report.problems) == ({"held": 2, "scheduled": 1}, [])
