"""Django and SQLAlchemy applications for tests. Django is set up once a process, so they run in another."""

import functools
import json
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from jobs.dev.programs import cache_directory, install

ROOT = Path(__file__).parents[2]

_SHELL = """
import json, sys, traceback
answers, sys.stdout, names = sys.stdout, sys.stderr, {}
for line in sys.stdin:
    try:
        names["result"] = None
        exec(json.loads(line), names)
        answer = json.dumps([names["result"], None])
    except BaseException:
        answer = json.dumps([None, traceback.format_exc()])
    print(answer, file=answers, flush=True)
"""


@contextmanager
def shell(app, start, python=sys.executable):
    """A lasting process of the application. Gives a function that runs code there and returns its `result`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [python, "-c", _SHELL], cwd=app.directory, env=app._environment({}), **pipes
    ) as process:

        def run(source):
            __tracebackhide__ = True
            print(json.dumps(textwrap.dedent(source)), file=process.stdin, flush=True)
            result, error = json.loads(process.stdout.readline())
            assert error is None, error
            return result

        try:
            run(start)
            yield run
        finally:
            process.kill()


def django_database(url):
    if url.startswith("sqlite"):
        options = {"timeout": 30, "transaction_mode": "IMMEDIATE"}
        return {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": url.removeprefix("sqlite:///"),
            "OPTIONS": options,
        }
    parts = urlsplit(url)
    place = {"HOST": parts.hostname, "PORT": parts.port, "USER": parts.username, "NAME": parts.path[1:]}
    return {"ENGINE": f"django.db.backends.{parts.scheme}", **place}


def sqlalchemy_url(url, driver="psycopg"):
    return url.replace("postgresql:", f"postgresql+{driver}:").replace("mysql:", "mysql+pymysql:")


def django_project(app, tasks, **settings):
    """A project with the app `shop`, whose one model is Item, and a manage.py."""
    settings = {"SECRET_KEY": "x", "INSTALLED_APPS": ["jobs.contrib.django", "shop"], **settings}
    lines = [f"{name} = {value!r}" for name, value in settings.items()]
    if "backends.mysql" in str(settings):
        lines.append("import pymysql; pymysql.install_as_MySQLdb()")
    app.write("\n".join(lines), "settings")
    app.write("", "shop.__init__")
    app.write(tasks, "shop.tasks")
    app.write(
        """
        from django.db import models

        class Item(models.Model):
            id = models.AutoField(primary_key=True)
            name = models.TextField()
        """,
        "shop.models",
    )
    app.write(
        """
        import os
        from django.core.management import execute_from_command_line

        os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
        execute_from_command_line()
        """,
        "manage",
    )
    app.env["DJANGO_SETTINGS_MODULE"] = "settings"


DJANGO_START = """
import asyncio, time, django, jobs, pytest
django.setup()
from django.conf import settings
from django.core.management import call_command
from django.db import connection, connections, transaction
from django.test import override_settings
from shop.models import Item
from shop.tasks import *
for alias in settings.DATABASES:
    call_command("migrate", run_syncdb=True, database=alias, verbosity=0)
"""


def query(url, sql):
    """Run one statement on a connection of its own, and return its rows."""
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30, isolation_level=None)
    elif url.startswith("mysql"):
        from support import mysql

        connection = mysql.connect(url)
    else:
        connection = psycopg.connect(url, autocommit=True)
    with closing(connection):
        cursor = connection.cursor()
        cursor.execute(sql)
        return list(cursor.fetchall()) if cursor.description else []


def backlog(url):
    return query(url, "SELECT count(*) FROM jobs_outbox")[0][0]


@contextmanager
def database(kind, request, directory):
    """The URL of a new database, for a fixture of any scope."""
    kind = kind.partition(",")[0]
    if kind == "sqlite":
        yield f"sqlite:///{directory}/data.sqlite3"
        return
    server = request.getfixturevalue("shared_postgres" if kind == "postgresql" else f"shared_{kind}")
    url = server.create_database()
    yield url
    server.drop_database(url)


@functools.cache
def _python_312():
    environment = cache_directory() / "django-6"
    python = environment / "bin/python"
    uv = [sys.executable, "-m", "uv", "--quiet"]
    if not python.exists():
        base = install("python=3.12") / "bin/python"
        subprocess.run([*uv, "venv", "--clear", "--python", base, environment], check=True)
    ours = ["-r", "pyproject.toml", "--extra", "django", "--extra", "testing", "-c", "requirements-dev.txt"]
    others = ["psycopg[binary]", "pytest", "flask-sqlalchemy==3.1.1"]
    command = [*uv, "pip", "install", "--compile-bytecode", "--python", python, *ours, *others]
    subprocess.run([*command, "psycopg2-binary==2.9.10"], cwd=ROOT, check=True)
    return python


def second_python(app):
    """Python 3.12 with Django 6, Flask-SQLAlchemy and other database drivers. Its first use installs them."""
    app.env["PYTHONPATH"] = ROOT
    return _python_312()


def start_worker(app, *arguments, python=sys.executable):
    worker = app.start(python, "-m", "jobs", "worker", "--processes", "1", *arguments)
    worker.wait_for_log("Worker ready")
    return worker


def start_relay(app, *arguments, python=sys.executable, env=None):
    relay = app.start(python, "-m", "jobs", "relay", *arguments, env=env)
    relay.wait_for_log("Relay ready")
    return relay


def finish(app, *command, status=0, env=None):
    """Run any program to its end, and return what it wrote."""
    __tracebackhide__ = True
    process = app.start(*command, env=env)
    assert process.wait(100) == status, process.log
    return process.log
