"""Making the tables, and reaching them as people do."""

import psycopg
import pytest
from alembic import command as alembic
from alembic import config
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import jobs
from jobs.database import tables

TASKS = """
    import jobs, ledger

    @jobs.actor(fair_by="{tenant}")
    def fair(tenant):
        ledger.record("fair")

    @jobs.actor(queue_name="plain")
    def plain():
        import sys
        ledger.record("plain", imported="sqlalchemy" in sys.modules)
"""


def test_the_migrations_make_the_tables_that_the_code_uses(database_app):
    with database_app.configure().database.transaction() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": tables.VERSION_TABLE})
        assert context.get_current_revision() == tables.REVISION
        assert compare_metadata(context, tables.metadata) == []


def test_an_upgrade_from_the_first_revision_keeps_the_rows(database_app):
    database = database_app.configure().database
    with database._begin(write=True) as connection:
        scripts = config.Config(attributes={"connection": connection})
        scripts.set_main_option("script_location", "jobs.database:migrations")
        alembic.upgrade(scripts, "0001")
        connection.execute(tables.counters.insert().values(namespace="test", name="kept", value=7))
    assert jobs.workflow_run("any").state == "unknown"
    with database.transaction() as connection:
        assert connection.execute(tables.counters.select()).all() == [("test", "kept", 7)]


@pytest.mark.slow
def test_ten_processes_declare_at_once(database_app):
    database_app.write(TASKS)
    source = """
        import os, time
        import alembic.command, jobs.cli, jobs.database.engine, ledger, tasks
        ledger.record("ready")
        while not os.path.exists("go"):
            time.sleep(0.001)
        jobs.configure().database.upgrade()
        jobs.cli.main(["declare", "tasks"])
    """
    processes = [database_app.start_python(source) for _ in range(10)]
    database_app.wait_for("ready", 10, timeout=90)
    (database_app.directory / "go").touch()
    assert [process.wait() for process in processes] == [0] * 10
    assert all("Declared the tables" in process.log for process in processes)


def test_the_tables_of_a_later_release_are_left_alone(database_app):
    with (database := database_app.configure().database).transaction() as connection:
        connection.exec_driver_sql("UPDATE jobs_version SET version_num = '9999'")
    database.upgrade()
    with database.transaction() as connection:
        assert connection.exec_driver_sql("SELECT version_num FROM jobs_version").scalar() == "9999"


@pytest.mark.slow
def test_a_user_who_may_not_create_tables_is_told_so_and_works_once_they_exist(app, postgres_url):
    def grant(statement):
        with psycopg.connect(postgres_url, autocommit=True) as connection:
            connection.execute(statement)

    grant("CREATE USER humble")
    app.write(TASKS)
    app.env["JOBS_DATABASE_URL"] = postgres_url.replace("postgres@", "humble:s3cret@")
    refused = app.cli("declare", "tasks")
    assert refused.returncode == 1 and "lacks a right" in refused.stderr and "s3cret" not in refused.stderr
    app.cli("declare", "tasks", env={"JOBS_DATABASE_URL": postgres_url}, check=True)
    grant("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO humble")
    grant("GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO humble")
    app.worker()
    app.load().fair.send("acme")
    app.wait_for("fair")


@pytest.mark.slow
def test_fair_by_without_a_database_is_refused_and_neither_plain_workers_nor_senders_load_its_library(app):
    app.write(TASKS)
    for command in ("declare", "worker"):
        refused = app.cli(command, "tasks")
        assert refused.returncode and "fair_by needs a database" in refused.stderr
    app.worker("--queues", "plain")
    app.load().plain.send()
    assert app.wait_for("plain")[0]["imported"] is False
    send = "import sys, tasks; tasks.fair.send('acme'); assert 'sqlalchemy' not in sys.modules"
    app.run(send, env={"JOBS_DATABASE_URL": f"sqlite:///{app.directory}/jobs.db"})


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" postgres://u:p@db/shop ", "postgresql+psycopg://u:p@db/shop"),
        ('"POSTGRESQL://db:6432/shop?sslmode=require"', "postgresql+psycopg://db:6432/shop?sslmode=require"),
        ("postgresql+psycopg2://db/shop", "postgresql+psycopg://db/shop"),
        ("postgresql:///shop?host=/run/postgresql", "postgresql+psycopg:///shop?host=/run/postgresql"),
        ("postgresql://u:se@cret@db/shop", "postgresql+psycopg://u:se%40cret@db/shop"),
        ("sqlite:////var/jobs.db", "sqlite:////var/jobs.db"),
    ],
)
def test_urls_as_people_paste_them(app, typed, meant):
    assert app.configure(database_url=typed).settings.database_url == meant


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("mysql://u:s3cret@db/shop", "must start with postgresql://"),
        ("postgresql://u:s3cret#@db/shop", "Percent-encode"),
        ("sqlite:///:memory:", "a file that all processes share"),
        ("sqlite:////no/such/folder/jobs.db", "folder does not exist"),
        ("", "needs a database"),
    ],
)
def test_a_database_that_cannot_serve_is_refused_with_advice(app, url, advice):
    with pytest.raises(jobs.ConfigError, match=advice) as raised:
        app.configure(database_url=url)
        jobs.set_weight("default", key="acme", weight=2)
    assert "s3cret" not in str(raised.value)
