"""Runs that start with the application's own transaction, or on a schedule."""

import pytest
import sqlalchemy as sa

import jobs
from jobs.contrib.sqlalchemy import add_tables
from support import projects

pytestmark = pytest.mark.slow

TASKS = """
import jobs, ledger

@jobs.actor
def note(name):
    ledger.record("note", name=name)

@jobs.workflow
def order(flow):
    flow.run(note, flow.id)
    return flow.wait_for("approval")
"""


@pytest.mark.parametrize("outbox", [False, True])
def test_in_django_a_run_starts_only_if_its_transaction_commits(app, postgres_url, outbox):
    databases = {"default": projects.django_database(postgres_url)}
    projects.django_project(app, TASKS, DATABASES=databases, JOBS={"database": "default", "outbox": outbox})
    with projects.shell(app, projects.DJANGO_START) as run:
        run("""
            with pytest.raises(KeyError), transaction.atomic():
                order.with_options(id="gone").start()
                raise KeyError
            with transaction.atomic():
                kept = order.with_options(id="kept").start()
                order.with_options(id="kept").start()
                jobs.signal("kept", "approval", "yes")
                assert kept.state == "pending"
        """)
        if outbox:
            assert projects.backlog(postgres_url) == 2
            app.start_cli("relay")
        projects.start_worker(app)
        assert run("result = [kept.result('30s'), jobs.workflow_run('gone').state]") == ["yes", "unknown"]
    assert [each["name"] for each in app.records("note")] == ["kept"]


def test_in_sqlalchemy_too_and_a_schedule_starts_a_run_at_each_tick(app, postgres_url):
    app.env["JOBS_DATABASE_URL"] = postgres_url
    url = projects.sqlalchemy_url(postgres_url)
    app.write(
        f"{TASKS}\nimport sqlalchemy\njobs.configure(outbox=(engine := sqlalchemy.create_engine({url!r})))"
    )
    tasks = app.load()
    app.configure(outbox=tasks.engine)
    add_tables(sa.MetaData()).create_all(tasks.engine)
    with pytest.raises(KeyError), tasks.engine.begin():
        gone = tasks.order.start()
        raise KeyError
    with tasks.engine.begin():
        kept = tasks.order.start()
    assert (kept.state, projects.backlog(postgres_url)) == ("unknown", 1)
    app.start_cli("relay", "tasks"), app.worker()
    jobs.signal(kept.id, "approval", "yes")
    assert (kept.result("30s"), gone.state) == ("yes", "unknown")

    jobs.schedule("orders", tasks.order.message(), every="1s")
    assert len({each["name"] for each in app.wait_for("note", 3)[:3]}) == 3
    tasks.engine.dispose()
