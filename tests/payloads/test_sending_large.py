"""`payload_url`, as a sender sees it."""

import asyncio
import json
import os
from pathlib import Path

import pytest

import jobs
from jobs.app import runtime
from jobs.backends.outgoing import OutgoingEvent
from jobs.testing import Harness
from support.payloads import TASKS, text


@pytest.fixture
def forget():
    yield
    runtime.reset()


@pytest.mark.parametrize(
    "url", ["/var/payloads", "file://payloads", "s3://", "s3://key:hunter2@bucket", "s3://bucket?key=hunter2"]
)
def test_a_wrong_url_is_refused_and_not_quoted(forget, url):
    with pytest.raises(jobs.ConfigError, match="JOBS_PAYLOAD_URL") as refused:
        jobs.configure(payload_url=url)
    assert "hunter2" not in str(refused.value)


def test_without_the_setting_the_error_names_it(forget):
    with Harness():
        with pytest.raises(jobs.InvalidJob, match="8 MiB.*payload_url"):
            jobs.send("work", [text()])
        with pytest.raises(jobs.InvalidJob, match="8 MiB.*payload_url"):
            jobs.publish("files.made", text())


def test_the_limit_is_the_one_that_the_backend_states_for_the_message(app, store, monkeypatch):
    def largest_body(self, message):
        return 180_000 if isinstance(message, OutgoingEvent) else 700_000

    monkeypatch.setattr(type(app.configure().backend), "largest_body", largest_body)
    jobs.send("work", ["x" * 200_000])
    assert store.bodies() == []
    jobs.send("work", ["x" * 700_000])
    jobs.publish("files.made", "x" * 200_000)
    assert len(store.bodies()) == 2
    app.configure(payload_url="")
    with pytest.raises(jobs.InvalidJob, match="limit is 700,000.*payload_url"):
        jobs.send("work", ["x" * 700_000])
    with Harness(), pytest.raises(jobs.InvalidJob, match="limit is 180,000.*payload_url"):
        jobs.publish("files.made", "x" * 200_000)


def test_the_test_kit_runs_any_size_and_never_reaches_the_store(forget, store):
    store.go_down()
    data, seen = text(), []

    @jobs.actor
    def work(given: str):
        seen.append(given == data)

    with Harness(twice=True) as harness:
        work.send(data)
        harness.drain()
        assert seen == [True, True]
        assert harness.sent(work)[0].args[0] == data
        jobs.configure().flush("default")


def test_a_send_that_fails_leaves_no_file(app, store, proxy):
    app.write(TASKS)
    (way := proxy(app.broker_url)).refuse()
    tasks = app.load(broker_url=way.url, send_timeout="100ms")
    with pytest.raises(jobs.BrokerUnavailable):
        tasks.work.send("a", text())
    with pytest.raises(jobs.BrokerUnavailable):
        asyncio.run(tasks.work.asend("b", text()))
    assert store.files() == []


def test_while_the_store_is_down_only_large_sends_fail(app, store):
    app.write(TASKS)
    tasks = app.load()
    store.go_down()
    with pytest.raises(jobs.BrokerUnavailable, match="payload store") as refused:
        tasks.work.send("large", text())
    assert [message.args[0] for message in refused.value.messages] == ["large"]
    tasks.work.send("small", "x")
    assert app.depth() == 1
    assert not store.path.exists()


@pytest.mark.slow
def test_a_purge_removes_the_payloads_of_ready_jobs_alone(app, store):
    app.write(TASKS)
    tasks = app.load()
    tasks.work.with_options(delay="1h").send("delayed", text())
    delayed = store.files()
    tasks.work.send("ready", text())
    tasks.work.with_options(priority=-1).send("urgent", text())
    tasks.work.send("small", "x")
    broker = jobs.configure()
    assert broker.purge(broker.work_queue("default")) == 3
    assert store.files() == delayed


@pytest.mark.long
def test_a_job_that_a_full_queue_turns_away_keeps_its_payload_until_it_is_discarded(app, store):
    app.write(TASKS + 'jobs.queue("default", max_length=1, when_full="drop_oldest")')
    tasks, data = app.load(), text()
    first = tasks.work.send("first", data)
    tasks.work.send("second", "x")
    letter = jobs.dead.get(first.message_id)
    assert (letter.reason, letter.args[1] == data) == ("overflow", True)
    assert jobs.dead.discard(first.message_id).count == 1
    assert store.files() == []


@pytest.mark.long
def test_the_store_and_the_broker_hold_only_what_is_encrypted(app, store):
    app.write(TASKS)
    app.load(encryption_keys="k" * 43 + "=").work.send("private", "private" * 1_300_000)
    with app.channel() as channel:
        message = channel.basic_get("test.default")[2]
    (payload,) = (Path(each).read_bytes() for each in store.files())
    assert message.startswith(b"jobs:payload:") and payload.startswith(b"jobs:fernet:")
    assert b"private" not in message + payload


@pytest.mark.long
@pytest.mark.parametrize("store", ["folder", "s3"], indirect=True)
def test_the_doctor_tries_the_store(app, store):
    def findings(**env):
        found = json.loads(app.cli("doctor", "--json", env=env).stdout)
        return [each["code"] for each in found if "payload" in each["code"]]

    assert findings() == store.files() == []
    assert findings(JOBS_PAYLOAD_URL=os.environ["JOBS_PAYLOAD_URL"].replace("bucket-", "no-") + "/no") == [
        "payloads"
    ]
    app.configure()
    jobs.send("work", [text()])
    assert findings(JOBS_DEAD_RETENTION="1ms") == ["old_payloads"]
    store.go_down()
    assert findings() == ["payloads"]


@pytest.mark.long
@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_a_forked_process_can_send(app, store):
    app.run("""
        import os, jobs
        jobs.send("work", ["x" * 9_000_000])
        if not (child := os.fork()):
            jobs.send("work", ["y" * 9_000_000])
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)
    assert len(store.bodies()) == app.depth() == 2
