"""The Flask extension."""

import json
import sys

import pytest
from flask import Flask, current_app

import jobs
from jobs.app import runtime
from jobs.contrib.flask import Jobs
from jobs.testing import Harness
from support import projects

FACTORY = """
import asyncio, flask, jobs, ledger
from jobs.contrib.flask import Jobs

def create_app(greeting="default"):
    app = flask.Flask(__name__)
    app.config.update(GREETING=greeting, JOBS={"namespace": "test"})
    Jobs(app)
    app.teardown_appcontext(lambda error: "tag" in flask.g and ledger.record("end", tag=flask.g.tag, error=error))
    return app

def enter(tag):
    ledger.record("ran", fresh="tag" not in flask.g, greeting=flask.current_app.config["GREETING"])
    flask.g.tag = tag

@jobs.actor(max_retries=0)
def plain(tag: str):
    enter(tag)
    assert tag != "bad"

@jobs.actor
async def waits(tag: str):
    enter(tag)
    await asyncio.sleep(0.05)
    assert flask.g.tag == tag
"""


@pytest.fixture
def fresh():
    yield
    runtime.reset()


def make(name="site", **settings):
    app = Flask(name)
    app.config["JOBS"] = settings
    Jobs().init_app(app)
    return app


@pytest.mark.parametrize(
    "command",
    [
        ["flask", "--app", "site_app:create_app('hello')", "jobs", "worker"],
        pytest.param(["jobs", "worker", "site_app:hello"], marks=pytest.mark.slow),
    ],
)
def test_each_job_has_an_app_context_of_its_own(app, command):
    app.write(FACTORY + "def hello(): create_app('hello')", "site_app")
    app.start(sys.executable, "-m", *command, "-p1", "--threads=1", env={"JOBS_NAMESPACE": "overridden"})
    tasks = app.load("site_app")
    for actor, tag in [(tasks.plain, "bad"), (tasks.plain, "good"), (tasks.waits, "a"), (tasks.waits, "b")]:
        actor.send(tag)
    errors = {each["tag"]: each["error"] for each in app.wait_for("end", 4)}
    assert errors == {"bad": "AssertionError()", "good": None, "a": None, "b": None}
    assert len(app.records("ran", fresh=True, greeting="hello")) == 4


def test_other_commands_use_the_apps_settings(app):
    app.write(FACTORY, "wsgi")
    app.load("wsgi").plain.send("waiting")
    command = [sys.executable, "-m", "flask", "jobs", "status", "--json"]
    printed = projects.finish(app, *command, env={"JOBS_NAMESPACE": "overridden"})
    assert [(each["name"], each["ready"]) for each in json.loads(printed)["queues"]] == [("default", 1)]


def test_a_factory_can_be_called_for_every_test(fresh):
    @jobs.actor
    def name():
        return current_app.name

    with Harness() as harness:
        for each in ("first", "second"):
            make(each)
            name.send()
            assert [run.result for run in harness.drain(raise_errors=True).runs] == [each]


@pytest.mark.parametrize(
    ("settings", "says"),
    [({"BROKER": "amqp://host"}, "Did you mean 'broker_url'"), ({"outbox": True}, "db.init_app")],
)
def test_a_bad_setting_is_explained(fresh, settings, says):
    with pytest.raises(jobs.ConfigError, match=says):
        make(**settings)


@pytest.mark.slow
def test_flask_sqlalchemy_with_the_outbox_and_the_inbox(app, postgres_url):
    python = projects.second_python(app)
    app.env["URL"] = postgres_url.replace("postgresql:", "postgresql+psycopg:")
    app.write(
        """
        import os, flask, flask_sqlalchemy, jobs, ledger
        from jobs.contrib.flask import Jobs
        from jobs.contrib.sqlalchemy import add_tables, first_time

        app = flask.Flask(__name__)
        app.config.update(SQLALCHEMY_DATABASE_URI=os.environ["URL"], JOBS={"outbox": True})
        db = flask_sqlalchemy.SQLAlchemy(app)
        add_tables(db.metadata)
        Jobs(app)

        class Item(db.Model):
            name = db.Column(db.Text, primary_key=True)

        @jobs.actor
        def note(name: str):
            first = first_time(db.session, name)
            db.session.commit()
            ledger.record("note", name=name, first=first)

        @app.post("/<name>")
        def add(name):
            db.session.add(item := Item(name=name))
            note.send(name)
            assert name != "bad"
            db.session.commit()
            note.send(item.name)
            return ""
        """,
        "wsgi",
    )
    with projects.shell(app, "from wsgi import *\nwith app.app_context(): db.create_all()", python) as run:
        statuses = run("result = [app.test_client().post(path).status_code for path in ('/bad', '/good')]")
    assert statuses == [500, 200]
    assert "Published 2," in projects.finish(app, python, "-m", "flask", "jobs", "relay", "--once")
    app.start(python, "-m", "flask", "jobs", "worker", "-p1")
    notes = sorted((each["name"], each["first"]) for each in app.wait_for("note", 2))
    assert notes == [("good", False), ("good", True)]
