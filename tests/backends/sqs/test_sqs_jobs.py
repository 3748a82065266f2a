"""Jobs on SQS: visibility, stops, delays, order, tenants and dead letters."""

import json
import time

import pytest

import jobs
from jobs import inspection
from jobs.app.runtime import get_broker
from jobs.backends.outgoing import OutgoingLetter
from jobs.core.dead_letter import Story
from jobs.core.queues import queue_named
from support import wait_until
from support.sqs import attributes

pytestmark = pytest.mark.slow
DAY = 86400

TASKS = """
import os, time
import jobs, ledger

@jobs.actor
def work(number: int = 0):
    ledger.record("done", number=number)

@jobs.actor
def held(number: int):
    ledger.record("started", number=number)
    while not os.path.exists("go"):
        time.sleep(0.02)
    ledger.record("done", number=number)

@jobs.actor(max_retries=0)
def fragile(text: str):
    if not os.path.exists("go"):
        raise KeyError(text)
    ledger.record("mended", text=text)

@jobs.actor(queue_name="ledger", order_by="{key}", min_backoff="50ms", max_backoff="100ms")
def post(key: str, number: int):
    if number % 5 == 1 and jobs.current().attempt < 3:
        raise jobs.Retry()
    ledger.record("posted", key=key, number=number)
"""


def test_a_job_that_outlasts_three_visibility_timeouts_runs_once(app):
    app.env["JOBS_BROKER_URL"] = "sqs://eu-west-1?visibility_timeout=10s&wait_time=1s"
    app.write(TASKS)
    app.worker("--processes", "2", "--queues", "default")
    app.load().held.send(1)
    (started,) = app.wait_for("started")
    wait_until(lambda: time.time() > started["time"] + 31, 60, interval=0.5)
    (app.directory / "go").touch()
    wait_until(app.is_empty, interval=0.2)
    assert [record["event"] for record in app.records()] == ["started", "done"]


def test_a_stop_hands_back_what_has_not_started(app):
    app.env["JOBS_BROKER_URL"] = "sqs://eu-west-1?visibility_timeout=1h&wait_time=1s"
    app.write(TASKS)
    tasks = app.load()
    with jobs.bulk():
        for number in range(30):
            tasks.held.send(number)
    worker = app.worker("--threads", "2", "--grace", "1s", "--queues", "default")
    app.wait_for("started", 2)
    assert worker.stop() == 0
    assert (app.count(), app.count(kind="NotVisible")) == (30, 0)


def test_a_backlog_is_sent_and_deleted_in_batches(app, aws_proxy):
    app.write(TASKS)
    tasks = app.load(send_timeout="60s")
    with jobs.bulk():
        for number in range(300):
            tasks.work.send(number)
    app.worker("--queues", "default")
    app.wait_for("done", 300, 120)
    wait_until(app.is_empty)
    # Polls and counts grow with the time that it takes, so the benchmark has the whole figure.
    assert max(aws_proxy.requests["sqs:SendMessage"], aws_proxy.requests["sqs:DeleteMessage"]) <= 100


def test_delays_of_any_length_are_never_early_and_never_redriven(app, aws_proxy):
    hidden = []
    aws_proxy.rule = lambda r: hidden.append(r.params) if r.action == "sqs:ChangeMessageVisibility" else None
    app.write(TASKS)
    tasks, began = app.load(), time.time()
    tasks.work.with_options(delay="1500ms").send(1)
    tasks.work.with_options(delay="20m").send(2)
    tasks.work.with_options(delay="20d").send(3)
    assert app.count(":delayed", "Delayed") == 2

    def arrive(number, seconds):
        """What the queue of delays gives out once a message has spent its 15 minutes there."""
        note = {
            "due": began + seconds,
            "to": {"queue": "default", "partitions": 0, "priority": 0, "order_key": None},
        }
        body, said = tasks.work.message(number).encode().decode(), attributes({"jobs": json.dumps(note)})
        app.sqs.send_message(QueueUrl=app.url(":delayed"), MessageBody=body, MessageAttributes=said)

    for number, seconds in {4: 3, 5: 800, 6: 1200, 7: 20 * DAY}.items():
        arrive(number, seconds)
    app.worker("--queues", "default")
    ran = {record["number"]: record["time"] - began for record in app.wait_for("done", 2)}
    assert ran[1] >= 1.5 and ran[4] >= 3
    wait_until(lambda: inspection.snapshot().delayed == 5)
    wait_until(lambda: (app.count(kind="Delayed"), app.count(":delayed", "Delayed")) == (1, 3))
    wait_until(lambda: hidden)
    assert [entry["VisibilityTimeout"] for each in hidden for entry in each["Entries"]].count(11 * 3600) == 1
    found = app.sqs.get_queue_attributes(QueueUrl=app.url(":delayed"), AttributeNames=["All"])["Attributes"]
    assert "RedrivePolicy" not in found and len(app.records("done")) == 2


def test_a_delayed_message_is_copied_before_its_retention_ends(app, monkeypatch):
    backend, real = app.configure().backend, time.time
    backend.provision([])
    note = {"due": real() + 20 * DAY, "to": {"queue": "a", "partitions": 0, "priority": 0, "order_key": None}}
    said = attributes({"jobs": json.dumps(note)})
    app.sqs.send_message(QueueUrl=app.url(":delayed"), MessageBody="x", MessageAttributes=said)
    monkeypatch.setattr(time, "time", lambda: real() + 1.1 * DAY)
    backend.maintain()
    wait_until(lambda: (app.count(":delayed", "Delayed"), app.count(":delayed", "NotVisible")) == (1, 0))


def test_order_holds_through_retries_and_a_kill(app):
    app.write(TASKS)
    post, keys = app.load(send_timeout="60s").post, ["a", "ü ber", "k" * 300]
    with jobs.bulk():
        for number in range(25):
            for key in keys:
                post.send(key, number)
    first = app.worker("--queues", "ledger")
    app.wait_for("posted", 10)
    first.kill()
    app.worker("--queues", "ledger")
    wait_until(lambda: app.is_empty("ledger:ordered"), 90, interval=0.2)
    for key in keys:
        numbers = [record["number"] for record in app.records("posted", key=key)]
        assert list(dict.fromkeys(numbers)) == list(range(25))


def test_a_tenant_is_a_message_group_without_a_database(app):
    app.write("""
        import jobs, ledger

        @jobs.actor(fair_by="{tenant}", min_backoff="10m", max_backoff="10m")
        def report(tenant: str):
            ledger.record("tried")
            raise jobs.Retry()
    """)
    app.load().report.send("acme")
    assert [each["Attributes"]["MessageGroupId"] for each in app.peek("default")] == ["acme"]
    app.worker()
    app.wait_for("tried")


def test_a_letter_keeps_its_reason_and_can_be_replayed_or_discarded(app):
    app.write(TASKS)
    tasks = app.load()
    app.worker("--queues", "default")
    kept, dropped = tasks.fragile.send("odd \uffff"), tasks.fragile.send("other")
    app.publish_raw("default", "not a job")
    wait_until(lambda: jobs.dead.counts()["default"] == 3)
    assert "KeyError" in jobs.dead.get(kept.message_id).error
    assert [each.body for each in jobs.dead.search(reason="malformed")] == [b"not a job"]
    (app.directory / "go").touch()
    assert (jobs.dead.discard(dropped.message_id).count, jobs.dead.replay(kept.message_id).count) == (1, 1)
    assert app.wait_for("mended")[0]["text"] == "odd \uffff"
    assert jobs.dead.counts()["default"] == 1


def test_the_redrive_takes_what_nobody_finishes_and_spares_what_is_handed_back(app, monkeypatch):
    monkeypatch.setattr("jobs.backends.sqs.layout.MOST_RECEIVES", 4)
    monkeypatch.setattr("jobs.backends.sqs.delivery._COPY_AFTER", 2)
    app.write(TASKS)
    sent, broker = app.load().work.send(), get_broker()
    for _ in range(8):
        with broker.backend.take(queue_named("default"), 1) as taken:
            (delivery,) = taken
            delivery.release()
            wait_until(lambda: (app.count(), app.count(kind="NotVisible")) == (1, 0))
    wait_until(lambda: not app.peek("default"))
    (letter,) = jobs.dead.search()
    assert "SQS's redrive" in letter.error and sent.message_id.encode() in letter.body


def test_letters_outlast_fourteen_days_in_the_database(app):
    app.write(TASKS)
    app.env["JOBS_DEAD_RETENTION"] = "90d"
    assert "set JOBS_DATABASE_URL" in app.cli("declare", "tasks").stderr
    app.env["JOBS_DATABASE_URL"] = f"sqlite:///{app.directory}/jobs.db"
    work, letters = app.load().work, []
    for days in (1, 8, 9, 91):
        message = work.message(days)
        story = Story(
            id=message.message_id, queue="default", reason="error", died_at=time.time() - days * DAY
        )
        letters.append(OutgoingLetter.of(queue_named("default"), story, message.encode(), 90 * DAY))
    assert not any(get_broker().backend.store(letters, 30))
    app.worker("--queues", "default")
    wait_until(lambda: (app.count("default:dead"), app.count("default:dead", "NotVisible")) == (1, 0))
    assert jobs.dead.counts()["default"] == 3
    assert [list(letter.args) for letter in jobs.dead.search()] == [[1], [8], [9]]
    assert jobs.dead.replay(all=True).count == 3
    assert {record["number"] for record in app.wait_for("done", 3)} == {1, 8, 9}
    assert jobs.dead.counts()["default"] == 0


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        ('actor(time_limit="13h")', "SQS takes a job back after 12 hours"),
        ('subscriber("a", group="g", ordered=True, partitions=1)', "partitions=1 cannot work"),
    ],
)
def test_what_sqs_cannot_do_is_refused_when_declared(app, declaration, cause):
    app.write(f"import jobs\n@jobs.{declaration}\ndef f(event): ...")
    app.load()
    with pytest.raises(jobs.ConfigError, match=cause):
        get_broker().backend.declare(get_broker().served())


def test_the_largest_body_still_fits_as_a_dead_letter_and_a_larger_one_names_payload_url(app):
    app.write(TASKS)
    fragile = app.load().fragile
    with pytest.raises(jobs.InvalidJob, match="limit is 655,360.*payload_url"):
        fragile.send("x" * 640 * 1024)
    with pytest.raises(jobs.InvalidJob, match="limit is 184,320.*payload_url"):
        jobs.publish("a", "x" * 180 * 1024)
    fragile.send(text := "\uffff" + "x" * 639 * 1024)
    app.worker("--queues", "default")
    wait_until(lambda: app.depth("default:dead"))
    (stored,) = app.peek("default:dead")
    assert len(stored["Body"]) < 2**20 - 100_000
    assert [(letter.reason, letter.args[0]) for letter in jobs.dead.search()] == [("error", text)]


def test_an_autoscaler_without_workers_passes_long_delays_on_and_sees_no_partitions(app):
    app.write(TASKS)
    app.load().post.send("k", 0)
    assert [queue.partitions for queue in inspection.snapshot().queues] == [[]]
    app.cli("pause", "ledger", check=True)
    get_broker().backend.provision([queue_named("other")])
    note = {
        "due": time.time() + 600,
        "to": {"queue": "other", "partitions": 0, "priority": 0, "order_key": None},
    }
    said = attributes({"jobs": json.dumps(note)})
    app.sqs.send_message(QueueUrl=app.url(":delayed"), MessageBody="x", MessageAttributes=said)
    app.start_cli("autoscale", "tasks", "--target", "local", "--min", "0", "--max", "1")
    wait_until(lambda: app.count("other", "Delayed"), 60)
