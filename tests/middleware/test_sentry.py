"""The real SDK, with a transport that writes each envelope item to the ledger."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import sentry_sdk

from support import wait_until

HAS_PII_OPTION = sentry_sdk.VERSION.startswith("2.")

MONITORING = """
    import json, logging, os
    import ledger, sentry_sdk
    from sentry_sdk.integrations.dramatiq import DramatiqIntegration
    from sentry_sdk.integrations.logging import LoggingIntegration

    class Capture(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            for item in envelope.items:
                ledger.record("sentry", type=item.type, payload=json.loads(item.get_bytes()))

    sentry_sdk.init(
        dsn="http://key@127.0.0.1/1",
        transport=Capture,
        traces_sample_rate=1,
        release="1",
        auto_enabling_integrations=False,
        integrations=[DramatiqIntegration(), LoggingIntegration(event_level=logging.WARNING)],
        **json.loads(os.environ["OPTIONS"]),
    )
"""
TASKS = """
    import monitoring
    import asyncio, logging, os, time
    import dramatiq, jobs, ledger, sentry_sdk

    soon = dict(max_retries=2, min_backoff=10, max_backoff=20)

    @jobs.actor(**soon)
    def fails(card):
        sentry_sdk.set_tag("card_length", str(len(card)))
        raise ValueError("declined")

    @jobs.actor(**soon)
    async def fails_async(number):
        sentry_sdk.set_tag("number", str(number))
        await asyncio.sleep(0.05)
        raise KeyError(number)

    limited = []

    @jobs.actor(**soon)
    def recovers():
        if not limited:
            limited.append(1)
            raise dramatiq.RateLimitExceeded("later")
        if jobs.current().attempt < 3:
            raise [jobs.Retry(), OSError()][jobs.current().attempt - 1]
        ledger.record("recovered")

    @jobs.actor(throws=LookupError)
    def expected():
        ledger.record("expected")
        raise LookupError

    @jobs.actor(max_retries=0, time_limit="200ms")
    def hangs():
        while True:
            time.sleep(0.01)

    @jobs.actor
    def rejects():
        raise jobs.Reject("no such order")
"""
SEND = """
    import sentry_sdk, tasks, jobs, ledger
    begin = getattr(sentry_sdk, "start_transaction", sentry_sdk.start_span)
    with begin(name="POST /orders") as request:
        message = tasks.fails.send("4111-" + "1111")
        ledger.record("sent", trace=request.trace_id, span=request.span_id, id=message.message_id)
"""


def options(pii):
    return json.dumps({"send_default_pii": pii} if HAS_PII_OPTION else {"data_collection": {"queues": pii}})


def items(app, kind):
    return [record["payload"] for record in app.records("sentry", type=kind)]


def spans(app):
    """SDK 2 sends transactions, and SDK 3 batches of spans."""
    old = [each["contexts"]["trace"] | {"name": each["transaction"]} for each in items(app, "transaction")]
    return old + [span for batch in items(app, "span") for span in batch["items"]]


@pytest.fixture(scope="module")
def run(module_app):
    """Everything that one worker reports between its start and its exit."""
    app = module_app
    app.env["OPTIONS"] = options(pii=False)
    app.write(MONITORING, "monitoring")
    app.write(TASKS)
    worker = app.worker()
    app.run(SEND + "    for actor in tasks.recovers, tasks.expected, tasks.hangs, tasks.rejects: actor.send()\n"
            "    for number in range(3): tasks.fails_async.send(number)")  # fmt: skip
    app.publish_raw("default", b"not a job")
    app.wait_for("recovered")
    worker.wait_for_log("Dead as", 8)
    assert worker.stop() == 0
    events = items(app, "event")
    return SimpleNamespace(
        app=app,
        events=events,
        sent=app.records("sent")[0],
        of=lambda actor: [event for event in events if event.get("tags", {}).get("job.actor", "") == actor],
    )


def test_a_final_failure_is_one_event_with_actor_id_and_attempt(run):
    (event,) = run.of("fails")
    assert event["exception"]["values"][-1]["value"] == "declined"
    assert event["tags"] == {
        "job.actor": "fails",
        "job.id": run.sent["id"],
        "job.attempt": "3",
        "job.queue": "default",
        "job.reason": "error",
        "card_length": "9",
    }


def test_retries_deferrals_the_log_and_sentrys_own_integration_add_no_event(run):
    actors = sorted(event.get("tags", {}).get("job.actor", "") for event in run.events)
    assert actors == ["", "fails", *["fails_async"] * 3, "hangs", "rejects"]


def test_other_deaths_are_reported_with_their_reason(run):
    reasons = {actor: run.of(actor)[0]["tags"]["job.reason"] for actor in ("", "hangs", "rejects")}
    assert reasons == {"": "malformed", "hangs": "timeout", "rejects": "rejected"}


def test_async_jobs_that_overlap_keep_their_own_scopes(run):
    pairs = {
        (each["tags"]["number"], each["exception"]["values"][-1]["value"]) for each in run.of("fails_async")
    }
    assert pairs == {("0", "0"), ("1", "1"), ("2", "2")}


def test_every_attempt_and_the_event_continue_the_requests_trace(run):
    attempts = [span for span in spans(run.app) if span["name"] == "fails"]
    assert [(span["trace_id"], span["parent_span_id"]) for span in attempts] == [
        (run.sent["trace"], run.sent["span"])
    ] * 3
    assert all(span["status"] != "ok" for span in attempts)
    trace = run.of("fails")[0]["contexts"]["trace"]
    assert trace["trace_id"] == run.sent["trace"] and trace["span_id"] in {
        span["span_id"] for span in attempts
    }


def test_without_pii_no_argument_leaves_the_worker(run):
    assert "4111-1111" not in json.dumps(run.app.records("sentry"))


def test_with_pii_the_event_has_the_arguments_and_cron_actors_check_in(app):
    app.env["OPTIONS"] = options(pii=True)
    app.write(MONITORING, "monitoring")
    app.write(
        TASKS
        + """
    @jobs.actor(cron="* * * * * *", timezone="Europe/Paris", actor_name="Shop.report", **soon)
    def report():
        if jobs.current().attempt == 1:
            raise OSError

    @jobs.actor(every="1s", max_retries=0)
    def broken():
        raise OSError
    """
    )
    app.worker()
    app.run(SEND)
    event = wait_until(
        lambda: next((e for e in items(app, "event") if e["tags"]["job.actor"] == "fails"), None)
    )
    assert event["contexts"]["job"]["args"] == ["4111-1111"]
    for slug, status in [("shop-report", "ok"), ("broken", "error")]:

        def mine(slug=slug):
            return [each for each in items(app, "check_in") if each["monitor_slug"] == slug]

        end = wait_until(lambda: next((each for each in mine() if each["status"] != "in_progress"), None))
        assert [each["status"] for each in mine() if each["check_in_id"] == end["check_in_id"]] == [
            "in_progress",
            status,
        ]
        assert end["monitor_config"] == {
            "schedule": {"type": "crontab", "value": "* * * * *"}
            if status == "ok"
            else {"type": "interval", "value": 1, "unit": "minute"},
            "timezone": "Europe/Paris" if status == "ok" else "UTC",
            "checkin_margin": 15,
            "max_runtime": 25,
        }


def test_the_docs_say_truly_whether_arguments_are_sent_by_default(app):
    app.env["OPTIONS"] = "{}"
    app.write(MONITORING, "monitoring")
    app.write(TASKS)
    app.worker()
    app.run(SEND)
    (event,) = wait_until(lambda: items(app, "event"))
    page = (Path(__file__).parents[2] / "docs/sentry-and-tracing.md").read_text()
    said = re.search(rf"^\| {sentry_sdk.VERSION[0]} \| \W*(Yes|No)", page, re.MULTILINE)[1]
    assert said == ("Yes" if "4111-1111" in json.dumps(event) else "No")


@pytest.mark.slow
def test_each_environment_has_its_own_check_in_which_outlasts_a_wait_and_a_late_retry(app):
    app.write(MONITORING, "monitoring")
    app.write("""
        import monitoring
        import jobs

        @jobs.actor(cron="0 0 29 2 *", max_age="3h", time_limit="5m")
        def report():
            raise jobs.Retry(delay="1h")
    """)
    tick = app.run(
        "import tasks; print(tasks.report.message().encode().decode())", env={"OPTIONS": "{}"}
    ).stdout
    for count, environment in [(2, "staging"), (4, "production")]:
        worker = app.worker(env={"OPTIONS": json.dumps({"environment": environment})})
        app.publish_raw("default", tick)
        app.wait_for("sentry", count, type="check_in")
        assert worker.stop() == 0

    check_ins = items(app, "check_in")
    ids = [each["check_in_id"] for each in check_ins]
    assert ids[0] == ids[1] != ids[2] == ids[3]
    assert [
        (each["status"], each["monitor_config"]["checkin_margin"], each["monitor_config"]["max_runtime"])
        for each in check_ins
    ] == [("in_progress", 180, 185), ("in_progress", 180, 245)] * 2
