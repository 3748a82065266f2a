"""`ordered=True`: one event at a time for each key, in the order published."""

import json
import random
from collections import defaultdict

import pytest

import jobs
from support import wait_until

TASKS = """
    import os, time
    import jobs, ledger

    @jobs.subscriber(
        "payments.*", group="ledger", ordered=True, partitions=int(os.environ.get("PARTITIONS", 3)),
        where={"test": [{"exists": False}], "currency": ["EUR"]}, min_backoff=20, max_backoff=20, max_retries=2,
    )
    def post(event):
        number, fails = event.body
        ledger.record("start", key=event.key, number=number)
        time.sleep(0.002)
        if jobs.current().attempt <= fails and not os.path.exists("mended"):
            raise jobs.Retry()
        ledger.record("end", key=event.key, number=number)
"""


@pytest.fixture(autouse=True)
def publisher(app):
    """It knows nothing of the group or of its partitions."""
    app.write(TASKS)
    app.configure()


def pay(key, number, fails=0, delay=None, **attributes):
    attributes = {"currency": "EUR"} | attributes
    return jobs.publish("payments.made", [number, fails], key=key, attributes=attributes, delay=delay)


def story(app, key):
    return [(record["event"], record["number"]) for record in app.records(key=key)]


@pytest.mark.slow
def test_a_key_waits_for_its_retries_and_goes_on_after_a_dead_event(app):
    app.worker()
    with jobs.bulk():
        for key in ("ada", None):
            pay(key, 0, fails=2)
            pay(key, -1, currency="USD")
            pay(key, -2, test=True)
            pay(key, 1)
        dying = pay("bob", 0, fails=9)
        pay("bob", 1)
    app.wait_for("end", 3, number=1)
    expected = [("start", 0)] * 3 + [("end", 0), ("start", 1), ("end", 1)]
    assert story(app, "ada") == story(app, None) == expected
    assert story(app, "bob") == [("start", 0)] * 3 + [("start", 1), ("end", 1)]

    (app.directory / "mended").touch()
    wait_until(lambda: jobs.dead.get(dying.id), interval=0.1)
    jobs.dead.replay(dying.id)
    app.wait_for("end", key="bob", number=0)

    pay("late", 0, delay="125ms")
    by_hand = {"version": 1, "id": "1", "topic": "payments.made", "timestamp": "2026-01-01T00:00:00Z"}
    by_hand |= {"key": "no slot", "body": [0, 0], "attributes": {"currency": "EUR"}}
    app.publish_raw("group:ledger", json.dumps(by_hand))
    for key in ("late", "no slot"):
        app.wait_for("end", key=key)

    refusal = app.cli("declare", "tasks", env={"PARTITIONS": 4}).stderr
    assert "has 3 partitions on the broker, and 4 here" in refusal


@pytest.mark.slow
def test_order_holds_while_events_fail_and_workers_are_killed(app):
    chance, total = random.Random(4), 2_000
    app.cli("declare", "tasks", check=True)
    with jobs.bulk():
        for index in range(total):
            pay(f"user {index % 10}", index // 10, fails=int(chance.random() < 0.05))

    def finished():
        return len({(record["key"], record["number"]) for record in app.records("end")})

    workers = [app.worker(wait=False), app.worker(wait=False)]
    app.wait_for("end", total // 4, timeout=60)
    workers[0].kill()
    app.worker(wait=False)
    app.wait_for("end", total // 2, timeout=60)
    workers[1].kill()
    wait_until(lambda: finished() == total, 90, interval=0.2)

    ended = defaultdict(set)
    for record in app.records():
        key, number = record["key"], record["number"]
        if record["event"] == "end":
            ended[key].add(number)
        else:
            assert number == 0 or number - 1 in ended[key], record
    assert len({record["pid"] for record in app.records()}) > 1
