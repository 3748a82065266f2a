"""Settings, commands and database connections under Django."""

import json
import sys

import pytest

from support import projects, wait_until

TASKS = """
import asyncio, jobs, ledger
from django.db import connection, transaction
from shop.models import Item

@jobs.actor
def count(tag: str):
    Item.objects.create(name=tag)
    ledger.record(tag, attempt=jobs.current().attempt, connections=open_connections())

@jobs.actor
async def acount(tag: str):
    await Item.objects.acreate(name=tag)
    ledger.record(tag, attempt=jobs.current().attempt)

@jobs.actor
def leave_open():
    transaction.atomic().__enter__()
    Item.objects.create(name="left open")

def open_connections():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'w'"
        )
        return cursor.fetchone()[0]
"""
AUDIT = """
import dramatiq

class Audit(dramatiq.Middleware):
    def before_process_message(self, broker, message):
        from shop.models import Item
        if message.actor_name == "count":
            Item.objects.count()

    def after_process_message(self, broker, message, **_):
        self.before_process_message(broker, message)
"""
WORKERS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'w'"


def start(app, url, max_age, threads):
    database = projects.django_database(url) | {"CONN_MAX_AGE": max_age}
    app.write(AUDIT, "audit")
    projects.django_project(app, TASKS, DATABASES={"default": database}, JOBS={"middleware": ["audit.Audit"]})
    command = ["manage.py", "jobs", "worker", "--processes", "1", "--threads", threads]
    return app.start(sys.executable, *command, env={"PGAPPNAME": "w", "DJANGO_SETTINGS_MODULE": None})


def test_a_connection_that_died_or_was_left_in_a_transaction_does_not_hurt_the_next_job(app, postgres_url):
    start(app, postgres_url, max_age=None, threads=1)
    with projects.shell(app, projects.DJANGO_START) as run:
        for tag in ("before", "after"):
            run(f"count.send({tag!r}); acount.send({tag!r})")
            assert [each["attempt"] for each in app.wait_for(tag, 2)] == [1, 1]
            wait_until(lambda: projects.query(postgres_url, f"SELECT state {WORKERS}") == [("idle",)] * 2)
            projects.query(postgres_url, f"SELECT pg_terminate_backend(pid, 10000) {WORKERS}")
        run("leave_open.send(); count.send('last')")
        app.wait_for("last")
    names = [name for (name,) in projects.query(postgres_url, "SELECT name FROM shop_item ORDER BY id")]
    assert names == ["before", "before", "after", "after", "last"]


@pytest.mark.parametrize("max_age", [60, pytest.param(0, marks=pytest.mark.slow)])
def test_connections_never_outnumber_threads_with_middleware_that_queries(app, postgres_url, max_age):
    start(app, postgres_url, max_age, threads=4)
    app.run(projects.DJANGO_START + "with jobs.bulk(): [count.send('job') for _ in range(100)]")
    most = max(each["connections"] for each in app.wait_for("job", 100, timeout=90))
    if max_age:
        assert most <= 4
    else:  # The server lists a closed connection for a moment longer, so only the end can be counted.
        wait_until(lambda: projects.query(postgres_url, f"SELECT pid {WORKERS}") == [])


@pytest.fixture(scope="module")
def run(module_app):
    databases = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
    projects.django_project(module_app, TASKS, DATABASES=databases)
    with projects.shell(module_app, projects.DJANGO_START) as run:
        yield run


@pytest.mark.parametrize(
    ("setting", "says"),
    [
        ("amqp://host", "must be a dict"),
        ({"broker_ulr": "amqp://host"}, "Did you mean 'broker_url'"),
        ({"broker_url": "redis://user:secret@host"}, "must start with amqp://"),
        ({"send_timeout": 10}, "send_timeout"),
        ({"namespace": "a", "NAMESPACE": "b"}, "twice"),
        ({"outbox": "replica"}, "one of DATABASES: default"),
        ({"middleware": "audit.Audit"}, "must be a list"),
        ({"middleware": ["nowhere.Audit"]}, "nowhere.Audit"),
        ({"middleware": ["json.JSONDecoder"]}, "not a dramatiq.Middleware"),
    ],
)
def test_a_bad_setting_fails_the_checks_and_every_send(run, setting, says):
    for text in run(f"""
        from django.core.management.base import SystemCheckError

        with override_settings(JOBS={setting!r}):
            with pytest.raises(SystemCheckError, match="jobs_queue.E001") as check:
                call_command("check")
            with pytest.raises(jobs.ConfigError) as send:
                count.send("x")
        call_command("check")
        result = str(check.value), str(send.value)
    """):
        assert says in text
        assert "secret" not in text


def test_a_router_that_forbids_the_outbox_fails_the_checks(run):
    assert run("""
        from django.core import checks

        class Router:
            def allow_migrate(self, db, app_label, **hints):
                return app_label == "shop"

        with override_settings(JOBS={"OUTBOX": True}, DATABASE_ROUTERS=[Router()]):
            result = [each.id for each in checks.run_checks()]
    """) == ["jobs_queue.E002"]


def test_the_migrations_match_the_models(run):
    assert "No changes" in run("""
        import io
        call_command("makemigrations", "jobs_queue", check=True, dry_run=True, stdout=(out := io.StringIO()))
        result = out.getvalue()
    """)


def test_call_command_runs_a_command_of_jobsctl(run):
    printed = run("""
        import io
        count.send("x")
        call_command("jobs", "status", "--json", stdout=(out := io.StringIO()))
        result = out.getvalue()
    """)
    assert [(each["name"], each["ready"]) for each in json.loads(printed)["queues"]] == [("default", 1)]


def test_the_inbox_explains_its_misuse(run):
    run("""
        from jobs.contrib.django import first_time

        with pytest.raises(jobs.Error, match="only inside a job"):
            first_time()
        with pytest.raises(jobs.ConfigError, match="Django has none in async code"):
            @jobs.actor(inbox=True)
            async def waits(): ...
        with pytest.raises(jobs.ConfigError, match="one of DATABASES"):
            @jobs.actor(inbox="replica")
            def elsewhere(): ...
    """)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "says"),
    [({"JOBS": {"namspace": "x"}}, "Did you mean 'namespace'"), ({"INSTALLED_APPS": ["shop"]}, "Add it")],
)
def test_a_worker_says_what_is_wrong_with_the_settings(app, settings, says):
    projects.django_project(app, TASKS, **settings)
    done = app.cli("worker", "--processes", "1")
    assert done.returncode == 1
    assert says in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_manage_py_passes_its_settings_option_to_the_worker(app):
    projects.django_project(app, TASKS)
    app.write("from settings import *\nJOBS = {'middleware': ['boot.Boot']}", "production")
    app.write(
        """
        import dramatiq, ledger

        class Boot(dramatiq.Middleware):
            def after_worker_boot(self, broker, worker):
                ledger.record("boot", actors=sorted(broker.actors))
        """,
        "boot",
    )
    worker = app.start(sys.executable, "manage.py", "jobs", "worker", "-p1", "--settings", "production")
    assert {"count", "acount"} <= set(app.wait_for("boot")[0]["actors"])
    worker.wait_for_log("Worker ready")
    assert worker.stop() == 0
