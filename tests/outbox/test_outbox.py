"""One suite for the outbox and the inbox, with each library on each database."""

import sys
import uuid
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from support import projects, wait_until

DJANGO = """
import jobs, ledger
from django.db.transaction import atomic as begin, atomic as savepoint
from jobs.contrib.django import first_time, prune_inbox
from shop.models import Item

def add(name):
    Item.objects.create(name=name)
"""
SQLALCHEMY = """
import json, os, jobs, ledger, sqlalchemy as sa
from contextlib import contextmanager
from sqlalchemy.orm import scoped_session, sessionmaker
from jobs.contrib import sqlalchemy as ours

engine = sa.create_engine(os.environ["URL"], connect_args=json.loads(os.environ["CONNECT_ARGS"]))
session = scoped_session(sessionmaker(engine))
metadata = ours.add_tables(sa.MetaData())
items = sa.Table("shop_item", metadata, sa.Column("name", sa.Text))
jobs.configure(outbox=engine)
savepoint = session.begin_nested

@contextmanager
def begin():
    with session.begin():
        yield

def add(name):
    session.execute(items.insert().values(name=name))

def first_time(key=None):
    return ours.first_time(session, key)

def prune_inbox(retention):
    return ours.prune_inbox(engine, retention)
"""
TASKS = """
@jobs.actor
def note(tag: str, name: str):
    ledger.record(tag, name=name, id=jobs.current().id)

@jobs.subscriber("shop.*", group="notes", where={"region": ["EU"]})
def heard(event):
    ledger.record(event.body, name="event", id=event.id)

@jobs.actor(min_backoff="10ms")
def book(tag: str, key: str | None = None, failures: int = 0):
    with begin():
        if first_time(key and tag + key):
            add(tag)
            note.send(tag, "booked")
            if jobs.current().attempt <= failures:
                raise RuntimeError("Planned.")
    ledger.record(tag, name="ended")
"""
slow = pytest.mark.slow


@pytest.fixture(
    scope="module",
    params=[
        "django postgresql",
        "sqlalchemy sqlite",
        pytest.param("django sqlite", marks=slow),
        pytest.param("sqlalchemy postgresql", marks=slow),
        pytest.param("sqlalchemy postgresql psycopg2", marks=slow),
        pytest.param("django postgresql 6", marks=slow),
        pytest.param("django mysql", marks=slow),
        pytest.param("sqlalchemy mysql", marks=slow),
        pytest.param("django pgbouncer", marks=slow),
        pytest.param("sqlalchemy pgbouncer", marks=slow),
    ],
)
def project(request, module_app, tmp_path_factory):
    app, (library, kind, *variant) = module_app, request.param.split()
    python = projects.second_python(app) if variant else sys.executable
    with projects.database(kind, request, tmp_path_factory.mktemp("data")) as url:
        if library == "django":
            databases = {"default": projects.django_database(url)}
            projects.django_project(app, DJANGO + TASKS, DATABASES=databases, JOBS={"outbox": True})
            start, modules = projects.DJANGO_START, []
        else:
            driver = "psycopg2" if variant else "psycopg"
            app.env["URL"] = projects.sqlalchemy_url(url, driver)
            app.env["CONNECT_ARGS"] = '{"prepare_threshold": null}' if kind == "pgbouncer" else "{}"
            app.env["DJANGO_SETTINGS_MODULE"] = None
            app.write(SQLALCHEMY + TASKS)
            start = "import asyncio, time, pytest\nfrom tasks import *\nmetadata.create_all(engine)"
            modules = ["tasks"]
        with projects.shell(app, start, python) as run:
            # On PostgreSQL it never polls, so only a notification can wake it.
            poll = ["--poll", "1h"] if kind == "postgresql" else []
            relay = app.start(python, "-m", "jobs", "relay", *modules, *poll)
            worker = projects.start_worker(app, *modules, python=python)
            relay.wait_for_log("Relay ready")
            yield SimpleNamespace(run=run, url=url)
            worker.kill()
            assert relay.stop() == 0


@pytest.fixture
def tag(project):
    tag = uuid.uuid4().hex
    project.run(f"tag = {tag!r}")
    return tag


def rows(project, tag):
    return projects.query(project.url, f"SELECT count(*) FROM shop_item WHERE name = '{tag}'")[0][0]


def test_only_what_is_committed_is_relayed_and_its_rows_are_removed(project, module_app, tag):
    ids = project.run("""
        with pytest.raises(KeyError), begin():
            note.send(tag, "rolled back")
            jobs.publish("shop.made", tag, attributes={"region": "EU"})
            raise KeyError
        with begin():
            add(tag)
            with pytest.raises(KeyError), savepoint():
                note.send(tag, "savepoint")
                raise KeyError
            result = {
                "job": note.send(tag, "job").message_id,
                "event": jobs.publish("shop.made", tag, attributes={"region": "EU"}).id,
            }
            jobs.publish("shop.made", tag, attributes={"region": "US"})
            jobs.publish("nobody.listens", tag)
    """)
    wait_until(lambda: projects.backlog(project.url) == 0)
    assert {each["name"]: each["id"] for each in module_app.wait_for(tag, 2)} == ids
    assert len(module_app.records(tag)) == 2


def test_sends_outside_a_transaction_are_stored_by_themselves(project, module_app, tag):
    project.run("""
        async def view():
            await note.asend(tag, "async")
            note.send(tag, "sync in async")

        note.send(tag, "plain: 100% \\0 'é'")
        note.with_options(priority=-1).send(tag, "urgent")
        asyncio.run(view())
    """)
    names = {each["name"] for each in module_app.wait_for(tag, 4)}
    assert names == {"plain: 100% \0 'é'", "urgent", "async", "sync in async"}


def test_the_inbox_applies_a_job_once_however_often_it_comes(project, module_app, tag):
    project.run("""
        message = book.message(tag)
        with begin():
            for _ in range(6):
                book.broker.enqueue(message)
    """)
    module_app.wait_for(tag, 6, name="ended")
    wait_until(lambda: projects.backlog(project.url) == 0)
    assert rows(project, tag) == len(module_app.wait_for(tag, name="booked")) == 1


def test_a_failed_attempt_leaves_nothing_in_the_inbox(project, module_app, tag):
    project.run("book.send(tag, failures=2)")
    module_app.wait_for(tag, name="ended")
    assert rows(project, tag) == len(module_app.wait_for(tag, name="booked")) == 1


def test_the_inbox_tells_keys_apart_whatever_their_text(project, module_app, tag):
    project.run("""
        for key in 2 * ["a", "A", "a ", "á", "🙂", "🙃", "a\\0", "x" * 5000 + "1", "x" * 5000 + "2", "'; --"]:
            book.send(tag, key)
    """)
    module_app.wait_for(tag, 20, name="ended")
    assert rows(project, tag) == 10


def test_pruning_removes_only_records_beyond_the_retention(project, module_app, tag):
    project.run("book.send(tag, 'kept')")
    module_app.wait_for(tag, name="ended")
    zone = "+00" if project.url.startswith("postgresql") else ""
    now = datetime.now(UTC)
    old, young = (f"{now - timedelta(days=30, hours=each):%Y-%m-%d %H:%M:%S}{zone}" for each in (1, -1))
    records = [f"('old', '{each}', '{old}')" for each in range(2100)] + [f"('young', '', '{young}')"]
    insert = "INSERT INTO jobs_inbox (actor, idempotency_key, created_at) VALUES "
    projects.query(project.url, insert + ", ".join(records))
    assert project.run("""
        with pytest.raises(jobs.ConfigError, match="longer than dead_retention"):
            prune_inbox("14d")
        result = [prune_inbox("30d"), prune_inbox("30d")]
        book.send(tag, "kept")
    """) == [2100, 0]
    module_app.wait_for(tag, 2, name="ended")
    assert rows(project, tag) == 1
    assert projects.query(project.url, "SELECT count(*) FROM jobs_inbox WHERE actor IN ('old', 'young')") == [
        (1,)
    ]


def test_a_large_job_arrives_whole(project, module_app, tag):
    project.run("note.send(tag, '🙂' * 50_000)")
    assert module_app.wait_for(tag)[0]["name"] == "🙂" * 50_000
