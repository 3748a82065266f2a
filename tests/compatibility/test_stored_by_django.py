"""A Django 6 site keeps its task results, its queued tasks and its tables through an upgrade."""

import pytest
from compatibility.release import RELEASES
from compatibility.stored import samples
from compatibility.stored.recording_django import START, python_for

from support import projects, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_a_site_carries_on(release, tmp_path, shared_rabbitmq, redis_url):
    with samples.loaded(release, tmp_path, shared_rabbitmq, redis_url, "django") as app:
        python, ids = python_for(app), app.ids
        with projects.shell(app, START, python) as run:

            def read(task, name, fields):
                return run(f"found = {task}.get_result({ids[name]!r}); result = {fields}")

            run('call_command("migrate", verbosity=0)')
            assert read("add", "succeeded", "found.args, found.kwargs, found.return_value") == [
                [1],
                {"b": 2},
                3,
            ]
            assert read(
                "refuse", "failed", "found.status, found.errors[0].exception_class is jobs.Reject"
            ) == [
                "FAILED",
                True,
            ]
            assert read("add", "queued", "found.status") == "READY"

            projects.start_worker(app, python=python)
            app.write("from settings import *\nJOBS = {'outbox': True}", "with_outbox")
            relay = [python, "-m", "django", "jobs", "relay", "--once"]
            projects.finish(app, *relay, env={"DJANGO_SETTINGS_MODULE": "with_outbox"})
            assert sorted(each["sum"] for each in app.wait_for("added", 2)) == [7, 11]
            wait_until(lambda: read("add", "queued", "found.is_finished"))
            assert read("add", "queued", "found.return_value") == 7

            for key in ("used", "other"):
                run(f"sent = credit.with_options(idempotency_key={key!r}).send({key!r})")
                wait_until(lambda: run("result = jobs.lookup(sent).state") in ("done", "skipped"))
            assert [each["name"] for each in app.records("credited")] == ["other"]
