"""One payload for all of an event's subscribers."""

import pytest

import jobs
from support import wait_until
from support.payloads import text

GROUPS = """
import os
import jobs, ledger

def note(name, event):
    ledger.record(name, size=len(event.body["data"]))

@jobs.subscriber("files.*", group="quick")
def quick(event: jobs.Event): note("quick", event)

@jobs.subscriber("files.*", group="late", max_retries=1, min_backoff="1ms", max_backoff="1ms")
def late(event: jobs.Event):
    assert os.path.exists("mended")
    note("late", event)

@jobs.subscriber("files.*", group="by_body", where_body={"tags": ["wanted"]})
def by_body(event: jobs.Event): note("by_body", event)

@jobs.subscriber("files.*", group="by_prefix", where={"region": [{"prefix": "us"}]})
def by_prefix(event: jobs.Event): note("by_prefix", event)

@jobs.subscriber("orders.*", group="elsewhere")
def elsewhere(event: jobs.Event): note("elsewhere", event)
"""


def publish(tag="wanted", **options):
    """Its tags are too long for a summary to have them."""
    body = {"data": text(), "tags": [tag, *map(str, range(2000))]}
    jobs.publish("files.made", body, attributes={"region": "eu"}, **options)
    return len(body["data"])


@pytest.mark.slow
def test_every_group_and_listener_gets_the_whole_event(app, store):
    """The dead letter of one group keeps the payload, however late the listener is."""
    app.write(GROUPS)
    app.configure()
    app.worker()
    heard = []
    with jobs.listen("files.*", lambda event: heard.append(len(event.body["data"]))):
        size = publish()
        assert wait_until(lambda: heard) == [size]
    (app.directory / "mended").touch()
    wait_until(lambda: app.records("late") or jobs.dead.replay(all=True).count)
    for group in ("quick", "late", "by_body"):
        app.wait_for(group, size=size)
    assert len(app.records()) == 3


@pytest.mark.long
@pytest.mark.parametrize("store", ["folder", "s3"], indirect=True)
def test_the_payload_stays_for_a_stopped_group_and_its_dead_letter_and_then_goes(app, store):
    app.write(GROUPS)
    app.cli("declare", "tasks", check=True)
    app.configure()
    app.worker("--queues", "quick,by_body,by_prefix,elsewhere")
    size = publish("unwanted")
    app.wait_for("quick", size=size)
    # This one has no other taker, so its going shows that the listeners' time is over for both.
    jobs.publish("orders.made", {"data": text()})
    app.wait_for("elsewhere")
    wait_until(lambda: len(store.bodies()) == 1, 90, interval=0.2)

    app.worker("--queues", "late").wait_for_log("Dead as error")
    assert jobs.dead.search()[0].topic == "files.made"
    (app.directory / "mended").touch()
    assert jobs.dead.replay(all=True).count == 1
    app.wait_for("late", size=size)
    store.wait_until_empty()
    assert [each["event"] for each in app.records()] == ["quick", "elsewhere", "late"]


@pytest.mark.long
def test_a_moved_event_takes_its_claim_along(app, store):
    subscriber = (
        "import jobs, ledger\n@jobs.subscriber('files.*', group='{}')\ndef hear(e): ledger.record('heard')"
    )
    app.write(subscriber.format("old"))
    app.cli("declare", "tasks", check=True)
    app.configure()
    publish()
    app.write(subscriber.format("new"))
    app.cli("declare", "tasks", check=True)
    app.cli("move", "group:old", "group:new", check=True)
    app.worker()
    app.wait_for("heard")
    store.wait_until_empty()


@pytest.mark.long
def test_a_delayed_event_reaches_each_process_of_a_broadcast(app, store):
    app.write("""
        import jobs, ledger

        @jobs.subscriber("files.*", broadcast=True)
        def hear(event: jobs.Event):
            ledger.record("heard", size=len(event.body["data"]))
    """)
    app.configure()
    app.worker(), app.worker()
    size = publish(delay="1s")
    assert len({each["pid"] for each in app.wait_for("heard", 2, size=size)}) == 2
