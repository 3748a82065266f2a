"""What the measurements of workflows share."""

import psycopg

from support.app import App

PROCESSES = ("--processes", "2")


def ask(app: App, query: str):
    """The one value that a query of the application's database gives."""
    with psycopg.connect(app.env["JOBS_DATABASE_URL"]) as connection:
        return connection.execute(query).fetchone()[0]


def open_runs(app: App) -> int:
    return ask(app, "SELECT count(*) FROM jobs_runs WHERE state NOT IN ('done', 'failed')")
