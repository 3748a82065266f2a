"""Large jobs that are ordered, held, in the history, in the outbox or in a workflow."""

import pytest

import jobs
from support import wait_until
from support.payloads import TASKS, text

pytestmark = pytest.mark.long

ORDERED = """
@jobs.actor(order_by="{key}", fair_by=%s, min_backoff="1ms", max_backoff="1ms")
def step(key: str, number: int, data: str):
    assert number or jobs.current().attempt > 1
    ledger.record("step", key=key, number=number, size=len(data))
"""
FAIR = """
@jobs.actor(fair_by=lambda upload: upload["owners"][-1])
def fair(upload: dict):
    ledger.record("fair", owner=upload["owners"][-1], size=len(upload["data"]))
"""
WORKFLOW = """
@jobs.actor(max_retries=1, min_backoff="1ms", max_backoff="1ms")
def measure(data: str) -> str:
    assert jobs.current().attempt > 1
    return digest(data)

@jobs.workflow
def convert(flow, data: str) -> str:
    return flow.run(measure, data)
"""
OUTBOX = """
import sqlalchemy as sa
from sqlalchemy.orm import sessionmaker
from jobs.contrib.sqlalchemy import add_tables

engine = sa.create_engine(f"sqlite:///{os.path.dirname(__file__)}/shop.db")
Session = sessionmaker(engine)
add_tables(sa.MetaData()).create_all(engine)
jobs.configure(outbox=engine)
"""


def upload(owner):
    """A summary has no room for its owners."""
    return {"owners": [*map(str, range(2000)), owner], "data": text()}


def keeps_order_through_an_outage(app, store, fair_by):
    app.write(TASKS + ORDERED % fair_by)
    tasks, bodies = app.load(), [text(), "x", text(), "y"]
    with jobs.bulk():
        for number, data in enumerate(bodies):
            tasks.step.send("a", number, data)
    tasks.step.send("b", 1, "x")
    store.go_down()
    app.worker().wait_for_log("payload store cannot be used")
    app.wait_for("step", key="b")
    assert app.records("step", key="a") == []
    store.come_back()
    ran = app.wait_for("step", 4, key="a", timeout=60)
    assert [(each["number"], each["size"]) for each in ran] == list(enumerate(map(len, bodies)))
    store.wait_until_empty()


def test_a_key_keeps_its_order_through_an_outage(app, store):
    keeps_order_through_an_outage(app, store, None)


def test_a_held_key_keeps_its_order_through_an_outage(database_app, store):
    keeps_order_through_an_outage(database_app, store, '"{key}"')


def test_an_ordered_job_that_came_without_its_key_gets_it_from_its_payload(app, store):
    app.write(TASKS + ORDERED % None)
    app.configure()
    app.worker()
    jobs.send("step", ["a", 1, data := text()])
    app.wait_for("step", size=len(data))
    store.wait_until_empty()


def test_a_held_job_waits_under_its_real_key_and_a_purge_removes_its_payload(database_app, store):
    app = database_app
    app.write(TASKS + FAIR)
    app.cli("declare", "tasks", check=True)
    tasks = app.load()
    jobs.pause("default", key="paused")
    app.worker()
    tasks.fair.send(upload("paused"))
    tasks.fair.send(upload("free"))
    app.wait_for("fair", owner="free")
    wait_until(lambda: len(store.files()) == 1)
    assert "Deleted 1 jobs" in app.cli("purge", "default", "--yes", check=True).stdout
    assert (store.files(), len(app.records("fair"))) == ([], 1)


def test_a_delayed_job_is_found_by_its_short_arguments_and_rescheduled(database_app, store, monkeypatch):
    app = database_app
    monkeypatch.setenv("JOBS_HISTORY", "1h")
    app.write(TASKS)
    app.worker()
    tasks = app.load()
    id = tasks.work.with_options(delay="1h").send("needle", data := text()).message_id
    assert [each.id for each in jobs.search(arguments={"label": "needle"})] == [id]
    assert jobs.reschedule(id) == "delayed"
    app.wait_for("done", digest=tasks.digest(data))
    store.wait_until_empty()


def test_the_outbox_holds_a_large_body_until_a_relay_with_no_keys_can_store_it(app, store, monkeypatch):
    monkeypatch.setenv("JOBS_ENCRYPTION_KEYS", "k" * 43 + "=")
    app.write(TASKS + OUTBOX)
    app.worker()
    tasks, data = app.load(), text()
    store.go_down()
    with pytest.raises(ZeroDivisionError), tasks.Session.begin():
        tasks.work.send("rolled back", data)
        raise ZeroDivisionError
    with tasks.Session.begin():
        tasks.work.send("large", data)
        tasks.work.send("small", "x")
    app.start_cli("relay", "--database", str(tasks.engine.url), env={"JOBS_ENCRYPTION_KEYS": None})
    app.wait_for("done", label="small", timeout=60)
    store.come_back()
    app.wait_for("done", label="large", digest=tasks.digest(data), timeout=90)
    store.wait_until_empty()
    assert len(app.records("done")) == 2


def test_a_delayed_job_with_encrypted_secrets_is_rescheduled(database_app, store, monkeypatch):
    app = database_app
    monkeypatch.setenv("JOBS_HISTORY", "1h")
    monkeypatch.setenv("JOBS_ENCRYPTION_KEYS", "k" * 43 + "=")
    app.write(TASKS + "@jobs.actor(sensitive=['card'])\ndef pay(card: str, scan: str): ledger.record('paid')")
    app.worker()
    id = app.load().pay.with_options(delay="1h").send("4111-1111", text()).message_id
    assert [each.arguments["card"] for each in jobs.search()] == ["[hidden]"]
    assert jobs.reschedule(id) == "delayed"
    app.wait_for("paid")
    store.wait_until_empty()


def test_a_large_step_waits_for_the_store_while_other_runs_go_on(database_app, store):
    app = database_app
    app.write(TASKS + WORKFLOW)
    tasks, data = app.load(), text(20_000_000)
    store.go_down()
    large = tasks.convert.start(data)
    app.worker().wait_for_log("payload store cannot be used")
    assert tasks.convert.start("x").result(timeout="60s") == tasks.digest("x")
    store.come_back()
    assert large.result(timeout="90s") == tasks.digest(data)
    store.wait_until_empty()
