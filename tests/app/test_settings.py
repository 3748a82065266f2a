"""A setting is read from its keyword and its variable, and any other name leads to the right one."""

import dataclasses
import re
import threading
from pathlib import Path

import pytest
from flask import Flask

import jobs
from jobs.app import runtime, settings
from jobs.contrib.flask import Jobs
from jobs.core.settings import Settings
from support import projects

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def fresh():
    runtime.reset()
    yield
    runtime.reset()


def logged(caplog):
    """The timers of an earlier test's broker read the environment too."""
    return [record.getMessage() for record in caplog.records if record.thread == threading.get_ident()]


def in_flask(**given):
    site = Flask("site")
    site.config["JOBS"] = {name.upper(): value for name, value in given.items()}
    Jobs(site)


@pytest.mark.parametrize("configure", [jobs.configure, in_flask])
@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("broker_uri", "Did you mean 'broker_url'?"),
        ("midleware", "Did you mean 'middleware'?"),
        ("jobs_namespace", "Did you mean 'namespace'?"),
        ("result_backend", "Celery's result_backend, use redis_url"),
        ("celery_task_always_eager", "jobs.testing.Harness"),
    ],
)
def test_a_misnamed_setting_is_refused_with_ours(configure, name, advice):
    with pytest.raises(jobs.ConfigError, match=re.escape(advice)):
        configure(**{name: "x"})


@pytest.mark.parametrize(
    ("variable", "advice"),
    [
        ("JOBS_BROKER_URI", "Did you mean JOBS_BROKER_URL?"),
        ("JOBS_REDIS", "Did you mean JOBS_REDIS_URL?"),
        ("JOBS_LOGLEVEL", "Did you mean JOBS_LOG_LEVEL?"),
        ("jobs_namespace", "Did you mean JOBS_NAMESPACE?"),
        ("JOBS_RESULT_BACKEND", "use redis_url"),
        ("JOBS_MIDDLEWARE", "jobs.configure()"),
        ("JOBS_THREADS", "--threads"),
    ],
)
def test_a_misnamed_variable_gets_one_warning(monkeypatch, caplog, variable, advice):
    monkeypatch.setenv(variable, "x")
    jobs.configure()
    assert jobs.configure().settings.namespace == "jobs"
    (warning,) = logged(caplog)
    assert f"{variable} has no effect" in warning
    assert advice in warning


def test_the_variables_of_our_commands_of_kubernetes_and_of_the_application_are_quiet(monkeypatch, caplog):
    source = "".join(path.read_text() for path in (ROOT / "jobs/cli").glob("*.py"))
    ours = re.findall(r'envvar="JOBS_(\w+)"', source)
    assert "LOG_LEVEL" in ours
    links = ["PORT", "SERVICE_HOST", "REDIS_PORT", "BROKER_PORT", "DASHBOARD_PORT", "REDIS_SERVICE_HOST"]
    for name in [*ours, *links, "PER_PAGE"]:
        monkeypatch.setenv(f"JOBS_{name}", "x")
    jobs.configure()
    assert logged(caplog) == []


def test_a_setting_beside_the_jobs_dict_gets_one_warning(caplog):
    site = Flask("site")
    site.config.update(JOBS_SEND_TIMEOUT="1s", JOBS_NAMESPACE="shop", JOBS={"namespace": "shop"})
    Jobs(site)
    assert logged(caplog) == [
        "The settings: JOBS_SEND_TIMEOUT has no effect. Write JOBS = {'send_timeout': ...}."
    ]


@pytest.mark.slow
def test_django_names_the_actors_that_its_models_import_and_warns_of_a_flat_setting(app):
    tasks = "import jobs\n@jobs.actor\ndef count(): ..."
    projects.django_project(app, tasks, JOBS={"ACTOR_NAMES": "module"}, JOBS_SEND_TIMEOUT="1s")
    app.write("from shop.tasks import count", "shop.models")
    done = app.run("import django; django.setup(); from shop.tasks import count; print(count.actor_name)")
    assert done.stdout.strip() == "shop.tasks.count"
    assert done.stderr.count("JOBS_SEND_TIMEOUT has no effect") == 1


@pytest.mark.parametrize("name", settings.DEFAULTS)
def test_every_setting_is_read_from_its_keyword_and_from_its_variable(monkeypatch, name):
    def read(**given):
        runtime.reset()
        try:
            return jobs.configure(**given).settings
        except jobs.ConfigError as error:
            return str(error)

    usual, by_keyword = read(), read(**{name: "?"})
    monkeypatch.setenv(f"JOBS_{name.upper()}", "?")
    assert usual != by_keyword == read()
    assert f"`{name}`" in (ROOT / "docs/reference.md").read_text()


def test_every_setting_that_is_kept_is_used():
    paths = [*(ROOT / "jobs").rglob("*.py"), *(ROOT / "middleware").rglob("*.py")]
    used = re.findall(r"settings\.(\w+)", "".join(path.read_text() for path in paths))
    assert {field.name for field in dataclasses.fields(Settings)} - set(used) == set()
