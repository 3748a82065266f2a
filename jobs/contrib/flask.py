"""The Flask extension: settings from `app.config["JOBS"]`, an app context around each job, and `flask jobs`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
from flask import Flask
from flask.cli import ScriptInfo

from jobs.app.runtime import configure, get_broker
from jobs.cli import main
from jobs.client.hooks import Middleware
from jobs.contrib.settings import make_middleware, read_jobs_setting
from jobs.core.errors import ConfigError
from jobs.core.job import Job
from jobs.outbox.database import OutboxWriter

__all__ = ["Jobs"]


class Jobs:
    """`Jobs(app)`, or `Jobs()` and then `init_app(app)`. Jobs run in the app that was set up last."""

    def __init__(self, app: Flask | None = None) -> None:
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        given = read_jobs_setting(app.config.get("JOBS", {}), app.config)
        if "middleware" in given:
            given["middleware"] = make_middleware(given["middleware"])
        given["outbox"] = _engine(app) if given.get("outbox") is True else given.get("outbox") or None
        broker = get_broker()
        if (earlier := broker.find(_AppContext)) is not None:
            broker.remove_middleware(earlier)
            if earlier.outbox in broker.middleware:
                broker.remove_middleware(earlier.outbox)
        configure(**given)
        broker.add_middleware(_AppContext(app, broker.find(OutboxWriter) if given["outbox"] else None))
        app.extensions["jobs"] = self
        app.cli.add_command(_command)


class _AppContext(Middleware):
    def __init__(self, app: Flask, outbox: OutboxWriter | None) -> None:
        self.app = app
        self.outbox = outbox  # This app's, which the next must not inherit.

    @contextmanager
    def around(self, job: Job) -> Iterator[None]:
        context = self.app.app_context()
        context.push()
        try:
            yield
        finally:
            context.pop(job.error)


def _engine(app: Flask) -> Any:
    if "sqlalchemy" not in app.extensions:
        raise ConfigError(
            "JOBS['outbox'] = True means Flask-SQLAlchemy's database, so call db.init_app(app) first. "
            "Without Flask-SQLAlchemy, give the engine instead of True."
        )
    with app.app_context():
        return app.extensions["sqlalchemy"].engine


def _load_app() -> None:
    """Each worker process makes the app for itself, the way the `flask` command does."""
    if get_broker().find(_AppContext) is None:
        ScriptInfo(app_import_path=os.environ.get("FLASK_APP"), set_debug_flag=False).load_app()


@click.command("jobs", context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def _command(context: click.Context, arguments: tuple[str, ...]) -> None:
    """Run workers, the relay and the other commands of jobsctl."""
    if path := context.ensure_object(ScriptInfo).app_import_path:
        os.environ["FLASK_APP"] = path
    command = main.get_command(context, arguments[0]) if arguments else None
    if command is not None and any(each.name == "modules" for each in command.params):
        arguments = (arguments[0], f"{__name__}:{_load_app.__name__}", *arguments[1:])
    main(arguments, prog_name=context.command_path)
