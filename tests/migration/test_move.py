"""`jobsctl move`. No worker runs until a test has moved its jobs."""

import json
import signal

import pytest
from cryptography.fernet import Fernet

import jobs
from jobs.core.queues import WorkQueue
from jobs.migration.queues import Move
from support import wait_until
from support.letters import dead_letters

TASKS = """
    import jobs, ledger

    def work(n, key=""):
        ledger.record("ran", n=n, key=key, id=jobs.current().id, attempt=jobs.current().attempt)
        assert n != "flaky" or jobs.current().attempt > 1
        return n

    def actor(queue, **options):
        return jobs.actor(work, actor_name=queue, queue_name=queue, **options)

    old = actor("old", store_results=True, min_backoff="1ms")
    new, once = actor("new"), actor("once", unique="{n}")
    jobs.queue("lined", partitions=2)
    jobs.queue("relined", partitions=3)
    lined, relined = actor("lined", order_by="{key}"), actor("relined", order_by="{key}")
"""


@pytest.fixture
def tasks(app):
    app.write(TASKS)
    app.cli("declare", "tasks", check=True)
    return app.load()


@pytest.mark.slow
def test_moved_jobs_keep_their_id_priority_attempts_and_result(app, tasks):
    sent = [tasks.old.send(n) for n in range(3)]
    urgent = tasks.old.with_options(priority=-1).send("urgent")
    tasks.old.with_options(delay="1h").send("delayed")
    state = '{"id": "retried", "timestamp": 1, "options": {"retries": 2}}'
    app.publish_raw("old", tasks.old.message("flaky").encode(), headers={"x-jobs-carry": state})
    app.publish_raw("old", b"\xff")

    said = app.cli("move", "old", "new", check=True).stdout
    assert "Moved 6 jobs from old to new." in said
    assert "The namespace has 1 delayed job." in said
    assert [app.depth(name) for name in ("old", "old:urgent", "new", "new:urgent")] == [0, 0, 5, 1]
    app.worker("--queues", "new")
    ran = {each["id"]: each["attempt"] for each in app.wait_for("ran", 5)}
    assert ran == {each.message_id: 1 for each in (*sent, urgent)} | {"retried": 3}
    assert sent[2].get_result(block=True, timeout=30_000) == 2
    assert dead_letters(app, queue="new")[0]["reason"] == "malformed"


@pytest.mark.slow
def test_ordered_jobs_keep_their_order_or_stay(app, tasks):
    with jobs.bulk():
        for n in range(1200):
            tasks.lined.send(n, f"key {n % 5}")
    assert "no partitions to keep their order" in app.cli("move", "lined", "new").stderr
    with app.channel() as channel:
        channel.basic_qos(prefetch_count=1)
        channel.basic_consume(f"{app.namespace}.lined", lambda *_: None)
        assert "Stop them first" in app.cli("move", "lined", "relined").stderr
    wait_until(lambda: app.cli("move", "lined", "relined").returncode == 0)
    app.worker("--queues", "relined")
    ran = app.wait_for("ran", 1200, timeout=90)
    for key in range(5):
        assert [each["n"] for each in ran if each["key"] == f"key {key}"] == list(range(key, 1200, 5))


def test_a_unique_job_that_has_moved_stands_in_for_no_other_while_the_move_goes_on(app, tasks):
    first, later = tasks.once.send(1), []
    move = Move(tasks.once.broker, WorkQueue("once"), WorkQueue("new"))
    move.run(lambda: bool(later), lambda *_: later.append(tasks.once.send(1)))
    assert later[0].message_id != first.message_id
    wait_until(lambda: (app.depth("once"), app.depth("new")) == (1, 1))


@pytest.mark.slow
def test_following_moves_what_comes_due_and_frees_unique_keys(app, tasks):
    mover = app.start_cli("move", "once", "new", "--follow")
    tasks.once.with_options(delay="1s").send(1)
    wait_until(lambda: app.depth("new") == 1)
    mover.signal(signal.SIGTERM)
    assert mover.wait() == 0
    assert "Moved 1 job from" in mover.log
    tasks.once.send(1)
    assert app.depth("once") == 1


@pytest.mark.slow
def test_a_move_that_is_refused_or_killed_loses_nothing(app, tasks, rabbitmqctl):
    with jobs.bulk():
        for n in range(3000):
            tasks.old.send(n)
    assert "Did you mean 'new'" in app.cli("move", "old", "neww").stderr
    assert "given twice" in app.cli("move", "old", "old").stderr

    limit = '{"max-length": 700, "overflow": "reject-publish"}'
    rabbitmqctl("set_policy", app.namespace, f"^{app.namespace}\\.new$", limit)
    try:
        refused = app.cli("move", "old", "new", env={"JOBS_SEND_TIMEOUT": "3s"})
    finally:
        rabbitmqctl("clear_policy", app.namespace)
    assert refused.returncode == 1
    moved = app.depth("new")
    mover = app.start_cli("move", "old", "new")
    wait_until(lambda: app.depth("new") > moved, interval=0)
    mover.kill()

    def emptied():
        return "Moved 0 jobs" in (said := app.cli("move", "old", "new").stdout) and "still" not in said

    wait_until(emptied)
    with tasks.new.broker.backend.take(WorkQueue("new"), 10_000) as deliveries:
        assert {json.loads(each.body)["args"][0] for each in deliveries} == set(range(3000))


@pytest.mark.slow
def test_events_move_between_groups_alone(app):
    app.write("""
        import jobs, ledger

        for name in ("before", "after"):
            note = lambda event, name=name: ledger.record(name, body=event.body)
            jobs.subscriber("a", group=name, actor_name=name, ordered=True, partitions=2)(note)
        jobs.actor(print, actor_name="plain")
    """)
    app.cli("declare", "tasks", check=True)
    app.configure()
    for n in range(3):
        jobs.publish("a", n, key="k")
    app.cli("purge", "group:after", "--yes", check=True)
    assert "from a group to a group" in app.cli("move", "group:before", "default").stderr
    app.cli("move", "group:before", "group:after", check=True)
    app.worker()
    assert [each["body"] for each in app.wait_for("after", 3)] == [0, 1, 2]
    assert not app.records("before")


def test_a_unique_job_that_cannot_be_read_loses_its_mark_too(app):
    app.write(TASKS)
    tasks = app.load(encryption_keys=Fernet.generate_key())
    first, broker = tasks.once.send(1), tasks.once.broker
    app.configure(encryption_keys="")
    Move(broker, WorkQueue("once"), WorkQueue("new")).run(lambda: False, lambda *_: None)
    assert tasks.once.send(1).message_id != first.message_id


@pytest.mark.slow
def test_the_original_of_a_rescheduled_job_is_dropped(app):
    app.write(TASKS)
    tasks = app.load(database_url=f"sqlite:///{app.directory}/jobs.db", history="1d")
    broker = tasks.old.broker
    broker.backend.provision([WorkQueue("new")])
    kept, replaced = (tasks.old.with_options(delay="1h").send(n) for n in range(2))
    jobs.reschedule(replaced, delay="2h")
    for message in (kept, replaced):  # As when the hour is over.
        app.publish_raw("old", message.encode())
    wait_until(lambda: app.depth("old") == 2)
    (move := Move(broker, WorkQueue("old"), WorkQueue("new"))).run(lambda: False, lambda *_: None)
    assert (move.count, app.depth("old"), app.depth("new")) == (1, 0, 1)
