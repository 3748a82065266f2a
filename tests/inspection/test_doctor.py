"""`jobsctl doctor` names the cause of each standstill."""

import json
import math

import pytest
import redis

import jobs
from jobs import inspection
from jobs.backends.rabbitmq.checks import consumer_timeout
from jobs.inspection import QueueStatus, RunningJob, Snapshot, Worker, checks
from jobs.inspection.diagnosis import explain
from support import wait_until

TASKS = """
    import jobs, ledger

    @jobs.actor(queue_name="mail")
    def mail():
        ledger.record("mailed")

    @jobs.actor(queue_name="api", rate_limit="1/h")
    def call():
        ledger.record("called")

    @jobs.actor(queue_name="hooks", max_retries=0, breaker=jobs.Breaker(failures=1, cooldown="1h", per="{to}"))
    def hook(to: str):
        raise ConnectionError("refused")
"""


def findings(app, *modules, env=None):
    done = app.cli("doctor", "--json", *modules, env=env)
    found = json.loads(done.stdout or pytest.fail(done.stderr))
    assert done.returncode == any(each["level"] == "problem" for each in found)
    return {(each["code"], each["queue"]): each for each in found}


def problems(found):
    return {key for key, each in found.items() if each["level"] == "problem"}


def codes():
    return {(each.code, each.queue) for each in inspection.diagnose(inspection.snapshot())}


@pytest.mark.slow
def test_it_says_why_each_queue_is_not_moving(app):
    app.write(TASKS)
    tasks = app.load()
    tasks.mail.send()
    found = findings(app, "tasks")
    assert problems(found) == {("no_worker", "mail")}
    assert "mail has no worker, and 1 job ready" in found["no_worker", "mail"]["text"]
    assert ("undeclared", "api") in found

    app.worker()
    app.wait_for("mailed")
    wait_until(lambda: not codes(), message=codes)
    assert "Found no problems." in app.cli("doctor", "tasks", check=True).stdout

    jobs.pause("mail")
    tasks.hook.send("\x1b[2Jacme")
    for _ in range(3):
        tasks.call.send()
    expected = {("paused", "mail"), ("throttled", "api"), ("breaker", "hooks"), ("dead", "hooks")}
    wait_until(lambda: codes() == expected and jobs.lag("api").throttled == 2, message=codes)
    done = app.cli("doctor")
    assert done.returncode == 1
    for sentence in (
        "Problem: mail is paused, with 0 jobs ready. Run: jobsctl resume mail",
        "the breaker of hook for '\\x1b[2Jacme' has been open",
        "The last failure: ConnectionError('refused')",
        "Note:    api is throttled: 2 jobs held back by a rate limit. call is limited to 1/h.",
        "hooks has 1 dead letter.",
        "Found 2 problems.",
    ):
        assert sentence in done.stdout


def test_it_flags_a_redis_that_evicts_and_a_time_limit_past_the_consumer_timeout(app, own_redis):
    app.write("import jobs\njobs.actor(lambda: None, actor_name='endless', time_limit='400d')")
    with redis.Redis.from_url(own_redis.url) as client:
        client.config_set("maxmemory", "1gb", "maxmemory-policy", "volatile-lru")
        found = findings(app, "tasks", env={"JOBS_REDIS_URL": own_redis.url})
        assert problems(found) == {("eviction", None), ("consumer_timeout", None)}
        assert "volatile-lru" in found["eviction", None]["text"]
        assert "The time limit of endless is 400d" in found["consumer_timeout", None]["text"]

        store = app.configure(redis_url=own_redis.url).store
        client.config_set("maxmemory", 0)
        assert not list(checks.redis_server(store))
        client.config_set("maxmemory", 1, "maxmemory-policy", "noeviction")
        assert [each.code for each in checks.redis_server(store)] == ["redis"]


def test_it_names_both_servers_when_they_are_down_and_no_password(app, proxy):
    broker, store = proxy(app.broker_url), proxy(app.redis_url)
    broker.refuse()
    store.refuse()
    env = {
        "JOBS_BROKER_URL": "amqp://me:hunter2@" + broker.url.rpartition("@")[2],
        "JOBS_REDIS_URL": store.url.replace("://", "://:hunter2@"),
        "JOBS_SEND_TIMEOUT": "500ms",
    }
    found = findings(app, env=env)
    assert set(found) == {("broker", None), ("redis", None)}
    assert "hunter2" not in str(found)


@pytest.mark.slow
def test_it_finds_a_broker_alarm_with_no_worker_running(make_app, own_rabbitmq, redis_url):
    app = make_app(own_rabbitmq.url, redis_url, "doctor-alarm")
    own_rabbitmq.ctl("set_vm_memory_high_watermark", "absolute", "1MB")
    found = wait_until(lambda: findings(app).get(("alarm", None)))
    assert "low on memory" in found["text"]


@pytest.mark.parametrize(
    "version, seconds, flagged",
    [
        ((3, 10), 1800, False),
        ((3, 10), 1801, True),
        ((3, 10), math.inf, True),
        ((4, 2), 86400, False),
        ((4, 2), math.inf, False),
    ],
)
def test_the_consumer_timeout_depends_on_the_version(version, seconds, flagged):
    assert len(list(consumer_timeout(version, {"The limit": seconds}))) == flagged


OLD_JOB = RunningJob(id="j1", actor="render", queue="other", attempt=1, started_at=40)


@pytest.mark.parametrize(
    "queue, worker, code, words",
    [
        ({}, {}, None, ""),
        ({"workers": 0}, None, "silent", "frozen, or uses another Redis"),
        ({"workers": None}, None, None, ""),
        ({}, {"alarm": "low on disk"}, "alarm", "low on disk"),
        ({}, {"connected": False}, "disconnected", "can reach RabbitMQ"),
        ({}, {"draining": True}, "draining", "shutting down"),
        ({}, {"busy": 2, "jobs": [OLD_JOB]}, "busy", "j1 of render, began 1m ago"),
        ({"ready": 0}, {"busy": 2, "jobs": [OLD_JOB]}, None, ""),
        ({"partitions": [3, 2], "prefetched": 9, "wait": 60}, {}, "held", "14 jobs waiting behind"),
    ],
)
def test_a_queue_with_workers_can_stand_still_too(queue, worker, code, words):
    status = QueueStatus(name="q", dead=0, **{"ready": 5, "consumers": 1, "workers": 1} | queue)
    usual = {"id": "w", "host": "h", "pid": 2, "parent_pid": 1, "started_at": 0, "seen_at": 100, "threads": 2}
    workers = [] if worker is None else [Worker(queues=["q"], **usual | {"busy": 0} | worker)]
    snapshot = Snapshot(at=100, queues=[status], delayed=0, parked=0, workers=workers)
    found = list(explain(snapshot, {}, [], {}, "RabbitMQ"))
    assert [each.code for each in found] == ([code] if code else [])
    assert all(words in each.text for each in found)
