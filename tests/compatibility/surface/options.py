"""What no signature shows: the names that `**options` takes, and the variables that are read."""

import itertools
import os
from importlib.util import find_spec
from pkgutil import resolve_name
from unittest import mock

import django
import flask
import sqlalchemy
from django.conf import settings
from django.core.management import get_commands

import jobs

FOR_ACTORS = {
    "queue_name": "other", "priority": 1, "max_retries": None, "min_backoff": "1s", "max_backoff": 60_000,
    "retry_when": lambda retries, error: False, "throws": (KeyError,), "time_limit": "1m", "max_age": "1h",
    "store_results": True, "result_ttl": "1h", "on_success": "other", "on_failure": "other",
    "on_retry_exhausted": "other", "notify_shutdown": True, "idempotency_key": "{key}", "idempotency_ttl": "1h",
    "idempotency_lease": "5s", "unique": "{key}", "rate_limit": "5/m", "concurrency": 2, "breaker": jobs.Breaker(),
    "track": True, "order_by": "{key}", "cron": "@daily", "timezone": "Europe/Paris",
}  # fmt: skip
_GO_WITH = {"timezone": {"cron": "@daily"}, "order_by": {"queue_name": "ordered"}}
FOR_SENDS = {
    "priority": 1,
    "idempotency_key": "k",
    "max_retries": 1,
    "min_backoff": "1s",
    "max_backoff": "1m",
}
FILTERS = {
    "queue": "default", "actor": "a", "reason": "error", "error": "e", "group": "0123abcd", "older_than": "1h",
    "newer_than": "1h",
}  # fmt: skip
DURATIONS = ["send_timeout", "dead_retention", "unknown_actor_wait", "longest_hold"]
_numbers = itertools.count()


def facts():
    for name in ["broker_url", "redis_url", "namespace", *DURATIONS]:
        with mock.patch.dict(os.environ, {f"JOBS_{name.upper()}": "not valid!"}):
            yield f"JOBS_{name.upper()}", "is read" if _fails(jobs.configure) else "is ignored"
    yield from _taken("jobs.configure", jobs.configure, dict.fromkeys(DURATIONS, "1m"))
    with jobs.testing.Harness() as harness:
        yield "attempts of a failing job", str(_attempts(harness))
        yield from _taken("jobs.actor", _declare, FOR_ACTORS)
        yield from _taken("jobs.send", lambda **options: jobs.send("unknown", **options), FOR_SENDS)
        for function in (jobs.dead.search, jobs.dead.groups, jobs.dead.replay, jobs.dead.discard):
            yield from _taken(f"jobs.dead.{function.__name__}", function, FILTERS)
    yield from _of_frameworks()


def _of_frameworks():
    site = flask.Flask("site")
    resolve_name("jobs.contrib.flask:Jobs")(site)
    yield "flask jobs", "exists" if "jobs" in site.cli.commands else "is missing"
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    settings.configure(INSTALLED_APPS=["jobs.contrib.django"], DATABASES={"default": database})
    django.setup()
    yield "manage.py jobs", "exists" if "jobs" in get_commands() else "is missing"
    # Only Django 6 can import it, which test_stored_by_django.py does.
    yield (
        "jobs.contrib.django.backend",
        "exists" if find_spec("jobs.contrib.django.backend") else "is missing",
    )
    yield "jobs.actor(inbox=)", _fails(_declare, inbox=True) or "is taken"
    engine = sqlalchemy.create_engine("sqlite:///outbox.sqlite3")
    yield "jobs.configure(outbox=engine)", _fails(jobs.configure, outbox=engine) or "is taken"


def _taken(label, function, options):
    """A made-up name must be refused, or it would mean nothing that the others are taken."""
    for name, value in options.items():
        yield f"{label}({name}=)", _fails(function, **{name: value}) or "is taken"
    yield f"{label}(made_up=)", "is refused" if _fails(function, made_up=1) else "is taken"


def _fails(function, **options):
    try:
        function(**options)
    except (jobs.Error, TypeError) as error:
        return repr(error)
    return None


def _declare(**options):
    (name,) = options
    jobs.actor(lambda key=1: None, actor_name=f"actor_{next(_numbers)}", **options, **_GO_WITH.get(name, {}))


def _attempts(harness):
    jobs.actor(lambda: 1 / 0, actor_name="failing").send()
    return len(harness.run_all().runs)
