"""The history when it is off, old, or cut off from its database."""

import pytest
from cryptography.fernet import Fernet

import jobs
from jobs.client import recorder
from jobs.database import history
from jobs.history import searching, show
from support import wait_until
from support.scraping import Endpoint

TASKS = """
    import jobs, ledger

    @jobs.actor
    def work(n: int, padding: str = ""):
        ledger.record("work", n=n)
"""
PRIVATE = """
    import jobs

    @jobs.actor(sensitive=["card"], fair_by="{tenant}")
    def charge(tenant: str, card: str, result=None): ...
"""


def test_the_history_needs_a_database(app):
    app.write(TASKS)
    with pytest.raises(jobs.ConfigError, match="history needs a database"):
        app.load(history="7d").work.send(1)


def test_without_a_history_only_held_jobs_are_known(database_app):
    database_app.configure()
    assert jobs.search(state="held") == []
    for call in (jobs.search, lambda: jobs.reschedule("some-id")):
        with pytest.raises(jobs.ConfigError, match="The history is off"):
            call()


def test_a_message_sent_twice_is_one_job_and_costs_no_other_its_entry(database_app):
    database_app.write(TASKS)
    work = database_app.load(history="1d").work
    twice = work.message(1)
    for message in (twice, twice, work.message(2)):
        work.broker.enqueue(message)
    assert sorted(job.arguments["n"] for job in jobs.search()) == [1, 2]


def test_a_failed_reschedule_leaves_the_job_as_it_was(database_app, proxy):
    app, link = database_app, proxy(database_app.broker_url)
    app.write(TASKS)
    tasks = app.load(history="1d", broker_url=link.url)
    message = tasks.work.with_options(delay="1h").send(1)
    app.configure(broker_url=link.url, send_timeout="200ms")
    link.refuse()
    with pytest.raises((jobs.BrokerUnavailable, jobs.SendTimeout)):
        jobs.reschedule(message)
    app.configure(send_timeout="10s")
    assert (jobs.reschedule(message), app.depth()) == ("delayed", 1)


def test_a_later_steps_sensitive_argument_is_not_kept(database_app):
    database_app.write(TASKS + PRIVATE)
    tasks = database_app.load(history="1d")
    (tasks.work.message(1) | tasks.charge.message("acme", "4242-secret")).run(delay=3_600_000)
    (job,) = jobs.search(state="delayed")
    assert "secret" not in repr(history.read(tasks.work.broker.database, [job.id], bodies=True))


def test_a_long_search_is_ended(database_app, monkeypatch):
    database_app.write(TASKS)
    database_app.load(history="1d", encryption_keys=Fernet.generate_key()).work.send(1)
    assert len(jobs.search(arguments={"n": 1})) == 1
    monkeypatch.setattr(searching, "LONGEST_SEARCH", -1)
    with pytest.raises(jobs.Error, match="Narrow it"):
        jobs.search(arguments={"n": 2})


@pytest.mark.slow
def test_a_private_held_job(database_app):
    app, key = database_app, Fernet.generate_key().decode()
    app.env["JOBS_ENCRYPTION_KEYS"] = key
    app.write(PRIVATE)
    app.configure(history="1d", encryption_keys=key)
    app.cli("declare", "tasks", check=True)
    jobs.pause("default", key="acme")
    app.worker()
    message = jobs.send("charge", ["acme", "4242-secret"])  # This process lacks the actor.
    (held,) = wait_until(lambda: jobs.search(state="held", arguments={"0": "acme"}))
    assert held.arguments == show(message)[0][0].arguments == {"0": "acme", "1": "[hidden]"}
    app.configure(history="1d", encryption_keys="")
    assert [job.id for job in jobs.search(state="held")] == [held.id]
    for state in ("held", None):
        with pytest.raises(jobs.Error, match="not in encryption_keys"):
            jobs.search(state=state, arguments={"0": "acme"})
    app.configure(history="1d", encryption_keys=key)
    assert jobs.reschedule(message, delay="1h") == "held"
    assert jobs.reschedule(message, delay="2h") == "delayed"
    assert [job.arguments for job in jobs.search(state="delayed")] == [held.arguments]


@pytest.mark.slow
def test_old_entries_are_pruned_and_a_delayed_job_is_kept(database_app):
    app = database_app
    app.write(TASKS)
    tasks = app.load(history="1s")
    delayed, moved = (tasks.work.with_options(delay="1h").send(n) for n in (-1, -2))
    jobs.reschedule(moved)
    with jobs.bulk():
        for n in range(2500):
            tasks.work.send(n)
    assert len(jobs.search(limit=5000)) == 2502
    app.worker(env={"JOBS_HISTORY": "1s"})
    app.wait_for("work", 2501)
    wait_until(lambda: [job.id for job in jobs.search()] == [delayed.message_id])


@pytest.mark.slow
def test_a_stuck_database_stops_no_job_and_what_is_dropped_is_counted(app, postgres_url, proxy):
    link, http = proxy(postgres_url), Endpoint()
    app.env |= {"JOBS_DATABASE_URL": link.url, "JOBS_HISTORY": "1d"}
    app.write(TASKS)
    app.write("from jobs.client import recorder\nrecorder.MOST_BYTES = 64 * 4096", "small")
    tasks = app.load(database_url=postgres_url, history="off")
    worker = app.worker(http.option, modules=("small", "tasks"))
    tasks.work.send(-1)
    wait_until(lambda: app.cli("search", "--state=done", "--json").stdout.count('"id"'))
    link.stall()
    fitting = 64
    for n in range(fitting + 10):
        tasks.work.send(n, "x" * 3072)
    app.wait_for("work", fitting + 11, timeout=90)
    wait_until(lambda: (http.scrape()("jobs_history_dropped_total") or 0) >= 10)
    link.resume()
    worker.wait_for_log("The history has caught up")
    assert worker.log.count("The history drops entries") == 1
    assert 1 < len(jobs.search(state="done")) <= fitting + 1


@pytest.mark.slow
def test_a_sender_outlives_a_dead_database(app, postgres_url, proxy):
    link = proxy(postgres_url)
    link.refuse()
    app.write(TASKS)
    env = {"JOBS_DATABASE_URL": link.url, "JOBS_HISTORY": "1d"}
    done = app.run("import tasks\nfor n in range(5): tasks.work.send(n)", env=env)
    assert app.depth() == 5 and done.stderr.count("The history drops entries") == 1
    assert recorder.dropped_total(app.configure().store) == 5
