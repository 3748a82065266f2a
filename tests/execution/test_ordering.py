"""One job at a time for each key, in the order sent."""

import random
import signal
from collections import defaultdict

import pytest

import jobs
from jobs.backends.rabbitmq.names import slot_of
from support import wait_until
from support.letters import dead_letters

TASKS = """
import os, time
import jobs, ledger

jobs.queue("ledger", partitions=int(os.environ.get("PARTITIONS", 4)))
jobs.queue("single", partitions=1)

def work(key: str, number: int, fails: int = 0, gate: str = "", seconds: float = 0):
    ledger.record("start", key=key, number=number, attempt=jobs.current().attempt)
    while gate and not os.path.exists(gate):
        time.sleep(0.02)
    time.sleep(seconds)
    if jobs.current().attempt <= fails:
        raise jobs.Retry()
    ledger.record("end", key=key, number=number)

options = {"order_by": "{key}", "min_backoff": 50, "max_backoff": 50}
post = jobs.actor(work, actor_name="post", queue_name="ledger", **options)
total = jobs.actor(work, actor_name="total", queue_name="single", **options)
"""


@pytest.fixture
def tasks(app):
    app.write(TASKS)
    return app.load()


def story(app, **fields):
    return [(record["event"], record["number"]) for record in app.records(**fields)]


def neighbours(count):
    """Keys that share a partition."""
    return [key for key in map(str, range(100)) if slot_of(key) % 4 == 0][:count]


@pytest.mark.slow
def test_keys_wait_for_their_own_retries_and_dead_jobs_but_not_for_each_other(app, tasks):
    app.worker()
    retrying, gated, free, dying = neighbours(4)
    tasks.post.with_options(min_backoff="1h", max_backoff="1h").send(retrying, 0, fails=1)
    tasks.post.send(gated, 0, gate="open")
    tasks.post.send(free, 0, fails=2)
    tasks.post.with_options(max_retries=1).send(dying, 0, fails=9)
    for key in (retrying, gated, free):
        tasks.post.send(key, 1)
    jobs.send("post", [dying, 1], queue_name="ledger", key=dying)
    app.wait_for("end", 2, key=free)
    app.wait_for("end", key=dying)
    assert story(app, key=free) == [("start", 0)] * 3 + [("end", 0), ("start", 1), ("end", 1)]
    assert story(app, key=dying) == [("start", 0)] * 2 + [("start", 1), ("end", 1)]
    assert story(app, key=retrying) == story(app, key=gated) == [("start", 0)]
    assert [letter["attempts"] for letter in dead_letters(app, queue="ledger")] == [2]

    with jobs.bulk():
        for number in range(30):
            tasks.total.send(f"key {number % 7}", 100 + number, fails=int(number == 3))
    wait_until(lambda: app.records("end", number=129))
    assert [number for event, number in story(app) if event == "end" and number >= 100] == list(
        range(100, 130)
    )

    app.run("import jobs; jobs.send('post', ['stray', 0], queue_name='ledger')")
    app.wait_for("end", key="stray")


def test_the_successor_of_a_clean_shutdown_gets_the_held_jobs_first_with_their_attempts(app, tasks):
    first = app.worker("--queues", "single")
    tasks.total.with_options(min_backoff="4s", max_backoff="4s").send("a", 0, fails=1)
    for number in (1, 2):
        tasks.total.send("a", number)
    first.wait_for_log("Attempt 1 failed")
    app.worker("--queues", "single")
    first.signal(signal.SIGTERM)
    for number in (3, 4):
        tasks.total.send("a", number)
    assert [record["number"] for record in app.wait_for("end", 5)] == [0, 1, 2, 3, 4]
    failed, retried = app.records("start", number=0)
    assert (retried["attempt"], retried["time"] - failed["time"] >= 3.99) == (2, True)
    assert first.wait() == 0


def test_a_hold_goes_back_to_the_broker_before_its_consumer_timeout(app, tasks):
    app.worker("--queues", "single", "--log-level", "debug", env={"JOBS_LONGEST_HOLD": "400ms"})
    tasks.total.with_options(min_backoff="2s", max_backoff="2s").send("a", 0, fails=1)
    tasks.total.send("a", 1)
    app.wait_for("end", 2)
    assert story(app) == [("start", 0), ("start", 0), ("end", 0), ("start", 1), ("end", 1)]
    assert "Deferred: held" in app.processes[0].log


@pytest.mark.slow
def test_other_keys_go_on_beside_a_job_that_outlasts_the_longest_hold(app, tasks):
    app.worker("--queues", "ledger", env={"JOBS_LONGEST_HOLD": "300ms"})
    long, other = neighbours(2)
    tasks.post.send(long, 0, gate="open")
    tasks.post.send(long, 1)
    app.wait_for("start", key=long)
    for number in range(5):
        tasks.post.send(other, number, seconds=0.15)
    assert [record["number"] for record in app.wait_for("end", 5, key=other)] == list(range(5))
    (app.directory / "open").touch()
    app.wait_for("end", 2, key=long)
    assert story(app, key=long) == [("start", 0), ("end", 0), ("start", 1), ("end", 1)]


@pytest.mark.slow
def test_partitions_spread_when_a_worker_joins_and_return_when_it_leaves(app, tasks):
    def servers():
        number = len(app.records())
        for key in range(16):
            tasks.post.send(str(key), number)
        return len({record["pid"] for record in app.wait_for("end", 16, number=number)})

    app.worker("--queues", "ledger")
    second = app.worker("--queues", "ledger")
    wait_until(lambda: servers() == 2)
    second.stop()
    assert servers() == 1


@pytest.mark.slow
def test_a_changed_partition_count_is_refused_until_it_is_done_safely(app, tasks):
    with pytest.raises(jobs.ConfigError, match="no partitions yet"):
        jobs.send("elsewhere", queue_name="unknown", key="a")
    tasks.post.send("a", 0)
    more = {"PARTITIONS": "6"}
    refusal = app.cli("worker", "tasks", "--processes", "1", env=more).stderr
    assert "has 4 partitions on the broker, and 6 here" in refusal and "--repartition" in refusal
    assert "have 1 jobs" in app.cli("declare", "--repartition", "tasks", env=more).stderr
    app.cli("purge", "ledger", "--yes", check=True)
    assert "with 6 partitions" in app.cli("declare", "--repartition", "tasks", env=more).stdout


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_twenty_thousand_jobs_keep_their_order_while_workers_come_and_go(app, tasks):
    chance = random.Random(4)
    workers = [app.worker("--queues", "ledger") for _ in range(2)]
    with jobs.bulk():
        for index in range(20_000):
            tasks.post.send(str(index % 200), index // 200, fails=int(chance.random() < 0.05), seconds=0.002)

    def finished():
        return len({(record["key"], record["number"]) for record in app.records("end")})

    for milestone in range(2_000, 20_000, 3_000):
        wait_until(lambda: finished() >= milestone, 120, interval=0.2)  # noqa: B023
        leaving = workers.pop(chance.randrange(len(workers)))
        leaving.signal(signal.SIGTERM) if milestone == 8_000 else leaving.kill()
        workers.append(app.worker("--queues", "ledger", wait=False))
    wait_until(lambda: finished() == 20_000, 120, interval=0.5)

    ended, last = defaultdict(set), {}
    for record in app.records():
        key, number = record["key"], record["number"]
        if record["event"] == "end":
            ended[key].add(number)
        else:
            assert number == 0 or number - 1 in ended[key], record
            assert number <= last.get(key, -1) + 1, record  # It may go back after a crash, but never skips.
            last[key] = number


@pytest.mark.slow
def test_an_ordered_job_in_a_queue_without_partitions_is_dead_and_can_be_replayed(app):
    app.write("""
        import jobs, ledger

        @jobs.actor(queue_name="orders", order_by="{number}")
        def step(number):
            ledger.record("ran")

        @jobs.actor
        def other(): ...
    """)
    app.worker()
    app.configure()
    jobs.send("step", [1])
    (letter,) = wait_until(jobs.dead.search, interval=0.1)
    assert letter.reason == "rejected" and "--to-queue orders" in letter.error
    assert jobs.dead.replay(letter.id, to_queue="orders").count == 1
    app.wait_for("ran")
