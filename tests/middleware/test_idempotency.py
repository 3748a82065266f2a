"""One success per key, on a worker of two processes."""

import time
from uuid import uuid4

import pytest
import redis

import jobs
from support import wait_until

TASKS = """
    import asyncio, time, jobs, ledger

    @jobs.actor(idempotency_key="{key}", max_retries=0, idempotency_lease="2s")
    def charge(key: str | None, tag: str = "", seconds: float = 0, fail: bool = False):
        ledger.record("started", key=key, tag=tag)
        time.sleep(seconds)
        ledger.record("failed" if fail else "charged", key=key, tag=tag, attempt=jobs.current().attempt)
        assert not fail

    @jobs.actor(idempotency_key=lambda key: key.lower())
    async def refund(key: str):
        await asyncio.sleep(0.05)
        ledger.record("refunded", key=key.lower())

    @jobs.actor(idempotency_key="{key}", idempotency_ttl="300ms")
    def ping(key: str):
        ledger.record("pinged", key=key)

    @jobs.actor(idempotency_key="{key}", min_backoff="1ms")
    def flaky(key: str):
        assert jobs.current().attempt > 1
        ledger.record("recovered", key=key)

    @jobs.actor
    def plain(tag: str):
        ledger.record("plain", tag=tag)
"""


@pytest.fixture(scope="module")
def tasks(module_app):
    module_app.write(TASKS)
    module_app.worker("--processes", "2")
    return module_app.load()


@pytest.fixture
def app(module_app, tasks):
    return module_app


@pytest.fixture
def key():
    return uuid4().hex


def settle(queue="default"):
    """Wait until nothing is ready, running or throttled. Running jobs are reported once a second."""
    quiet_since = time.monotonic()

    def is_quiet():
        nonlocal quiet_since
        lag = jobs.lag(queue)
        if lag.ready or lag.throttled:
            quiet_since = time.monotonic()
        return time.monotonic() - quiet_since > 0.3

    wait_until(is_quiet)


def test_equal_sends_succeed_once_and_each_actor_has_keys_of_its_own(app, tasks, key):
    with jobs.bulk():
        for _ in range(10):
            tasks.charge.send(key, seconds=0.05)
            tasks.refund.send(key)
            tasks.refund.send(key.upper())
    app.wait_for("charged", key=key)
    app.wait_for("refunded", key=key)
    settle()
    assert len(app.records("started", key=key)) == len(app.records("refunded", key=key)) == 1


def test_a_duplicate_waits_past_the_lease_and_runs_when_the_first_fails(app, tasks, key):
    tasks.charge.send(key, "first", seconds=3, fail=True)
    app.wait_for("started", key=key)
    tasks.charge.send(key, "second")
    (charged,) = app.wait_for("charged", key=key)
    assert (charged["tag"], charged["attempt"]) == ("second", 1)
    assert (
        app.records("started", key=key, tag="second")[0]["time"] > app.records("failed", key=key)[0]["time"]
    )


def test_a_retry_finds_its_own_key_free(app, tasks, key):
    tasks.flaky.send(key)
    assert len(app.wait_for("recovered", key=key)) == 1


def test_a_key_comes_from_the_option_or_the_header_for_any_actor(app, tasks, key):
    tasks.plain.with_options(idempotency_key=key).send(key)
    app.wait_for("plain", tag=key)
    job = {"queue_name": "default", "actor_name": "plain", "args": [key], "kwargs": {}, "options": {}}
    app.publish_raw("default", job, headers={"x-idempotency-key": key})
    jobs.send("plain", [key], idempotency_key=key)
    app.publish_raw("default", job | {"args": [f"{key}-2"]}, headers={"x-idempotency-key": f"{key}-2"})
    app.wait_for("plain", tag=f"{key}-2")
    settle()
    assert len(app.records("plain", tag=key)) == 1


def test_a_given_key_outranks_the_template(app, tasks, key):
    tasks.charge.send(key)
    tasks.charge.with_options(idempotency_key=f"{key}-again").send(key)
    assert len(app.wait_for("charged", 2, key=key)) == 2


def test_the_template_holds_for_a_sender_without_the_actor(app, tasks, key):
    tasks.charge.send(key)
    app.wait_for("charged", key=key)
    for each in (key, f"{key}-2"):
        job = {"queue_name": "default", "actor_name": "charge", "args": [each], "kwargs": {}, "options": {}}
        app.publish_raw("default", job)
    app.wait_for("charged", key=f"{key}-2")
    settle()
    assert len(app.records("started", key=key)) == 1


def test_a_job_sent_again_with_other_arguments_gets_another_key(app, tasks, key):
    message = tasks.charge.send(key)
    app.wait_for("charged", key=key)
    tasks.charge.broker.enqueue(message.copy(args=(f"{key}-2",)))
    assert app.wait_for("charged", key=f"{key}-2")


def test_a_key_is_forgotten_after_its_ttl(app, tasks, key):
    def ran_again():
        tasks.ping.send(key)
        return len(app.records("pinged", key=key)) > 1

    wait_until(ran_again, interval=0.05)
    first, second = app.records("pinged", key=key)[:2]
    assert second["time"] - first["time"] >= 0.3


def test_a_success_is_remembered_for_a_day_by_default(app, tasks, key):
    tasks.charge.send(key)
    with redis.Redis.from_url(app.redis_url) as client:
        name = f"{app.namespace}:idempotency:charge:{key}"
        wait_until(lambda: client.get(name) == b"done")
        assert 86_300 < client.ttl(name) <= 86_400


@pytest.mark.parametrize("odd", ["é:\n*{x}", "x" * 900], ids=["signs", "long"])
def test_any_text_is_a_key(app, tasks, odd):
    for each in (f"{odd}1", f"{odd}1", f"{odd}2"):
        tasks.charge.send(each)
    app.wait_for("charged", key=f"{odd}1")
    app.wait_for("charged", key=f"{odd}2")
    settle()
    assert len(app.records("started", key=f"{odd}1")) == 1


@pytest.mark.parametrize("missing", [None, ""])
def test_a_missing_key_is_refused_since_all_such_jobs_would_be_one(tasks, missing):
    with pytest.raises(jobs.InvalidJob, match="idempotency_key is (None|empty)"):
        tasks.charge.send(missing)
