"""Today's worker and relay carry on where a release stopped."""

import pytest

import jobs
from support import wait_until
from support.projects import backlog


@pytest.fixture(scope="module", autouse=True)
def tasks(stored):
    worker = stored.worker(wait=False)
    relay = stored.start_cli("relay", "--database", "sqlite:///shop.sqlite3")
    tasks = stored.load()
    worker.wait_for_log("Worker ready")
    relay.wait_for_log("Relay ready")
    return tasks


def ran(app, name):
    __tracebackhide__ = True
    (record,) = app.wait_for("ran", name=name)
    return record


def wait_for_state(id, state):
    __tracebackhide__ = True
    wait_until(lambda: jobs.lookup(id).state == state, message=lambda: f"{jobs.lookup(id)} is not {state}")


@pytest.mark.parametrize(
    "name",
    [
        "queued é", "urgent", "delayed", "quarantined", "behind a breaker", "waits for its turn", "unique",
        "tracked", "event", "delayed event", "outbox", "outbox urgent", "outbox delayed", "outbox event",
        "outbox delayed event",
    ],
)  # fmt: skip
def test_what_was_waiting_runs(stored, name):
    assert ran(stored, name)["attempt"] == 1


@pytest.mark.parametrize("name", ["retried", "retried event", "held"])
def test_a_retry_keeps_its_count(stored, name):
    assert ran(stored, name)["attempt"] == 2
    assert stored.records("failed", name=name) == []


@pytest.mark.parametrize(
    ("account", "names"),
    [
        ("ada", ["held", "behind the held one", "last in line"]),
        ("bob", ["payment 1", "payment 2"]),
        ("eve", ["outbox ordered 1", "outbox ordered 2"]),
    ],
)
def test_order_is_kept(stored, account, names):
    assert [each["name"] for each in stored.wait_for("ran", len(names), account=account)] == names


def test_values_come_back_as_they_went(stored):
    assert ran(stored, "typed")["order"] == (
        "Order(id=UUID('00000000-0000-0000-0000-000000000007'), total=Decimal('19.90'), "
        "at=datetime.datetime(2020, 1, 2, 0, 0, tzinfo=datetime.timezone.utc), note=b'\\xff')"
    )
    assert ran(stored, "event")["attributes"] == {"region": "US"}


def test_pipelines_batches_and_fan_outs_finish(stored):
    assert ran(stored, "pipeline")["value"] == 8
    assert ran(stored, "item")
    report = ran(stored, "fan-out")
    assert (report["results"], report["dead"]) == ([2, None, 6], [[1, "error"]])


def test_cron_runs_the_last_tick_and_goes_on(stored):
    last = int(stored.keys["stored:cron:schedule:tick"]["value"]["last"])
    assert len(stored.wait_for("tick", tick=last)) == 1
    assert wait_until(lambda: [each for each in stored.records("tick") if each["tick"] > last])


@pytest.mark.parametrize("name", ["dead", "dead event"])
def test_a_dead_letter_is_replayed(stored, name):
    assert jobs.dead.replay(stored.ids[name]).count == 1
    assert ran(stored, name)["attempt"] == 1


def test_used_idempotency_keys_stay_used(stored, tasks):
    wait_for_state(tasks.once.send("second of its key", "used").message_id, "skipped")
    wait_for_state(stored.ids["with a used key"], "skipped")
    assert stored.records("ran", name="with a used key") == []


@pytest.mark.parametrize("actor", ["hourly", "one_at_a_time", "leased", "long_breaker"])
def test_a_guard_still_holds_back_its_key_and_no_other(stored, tasks, actor):
    wait_for_state(getattr(tasks, actor).send(f"{actor} held", "used").message_id, "delayed")
    wait_for_state(getattr(tasks, actor).send(f"{actor} free", "other").message_id, "done")
    assert stored.records(name=f"{actor} held") == []


def test_the_inbox_remembers(stored, tasks):
    tasks.credit.send("second credit", "used")
    tasks.credit.send("other credit", "other")
    assert (ran(stored, "second credit")["first"], ran(stored, "other credit")["first"]) == (False, True)


def test_a_cancel_and_a_pause_hold(stored):
    ran(stored, "pipeline")  # It was queued behind the cancelled job.
    assert stored.records("ran", name="cancelled") == []
    assert jobs.lookup(stored.ids["cancelled"]).state == "cancelled"
    assert (stored.depth("paused"), stored.records("ran", name="paused")) == (1, [])
    jobs.resume("paused")
    assert ran(stored, "paused")


def test_the_outbox_empties_and_nothing_new_dies(stored):
    wait_until(lambda: backlog(f"sqlite:///{stored.directory}/shop.sqlite3") == 0)
    ran(stored, "last in line")
    letters = stored.messages["stored.default:dead"] + stored.messages["stored.group:billing:dead"]
    before = "".join(each["body"] for each in letters)
    assert [letter for letter in jobs.dead.search() if letter.id not in before] == []
    assert stored.depth(":parked") == 0
