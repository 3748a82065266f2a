"""The same for Django 6: the results of its tasks, and the tables that its migration makes."""

from compatibility.stored import keys
from compatibility.stored.recording import save

from support import projects, wait_until
from support.letters import dead_letters

START = """
import django, jobs
django.setup()
from django.core.management import call_command
from django.test import override_settings
from site_app.tasks import *
"""
FOR_THE_WORKER = """
call_command("migrate", verbosity=0)
succeeded, failed = add.enqueue(1, b=2), refuse.enqueue()
credit.with_options(idempotency_key="used").send("first")
"""
WITH_NO_WORKER = """
result = {"succeeded": succeeded.id, "failed": failed.id, "queued": add.enqueue(3, 4).id}
with override_settings(JOBS={"outbox": True}):
    result["outbox"] = add.enqueue(5, 6).id
"""


def python_for(app):
    """The Python that has Django 6. It runs the code that the app was set to run, or else today's."""
    before = dict(app.env)
    python = projects.second_python(app)
    app.env |= before | {"DJANGO_SETTINGS_MODULE": "settings"}
    return python


def record(release, app):
    release.copy_program(app)
    python = python_for(app)
    with projects.shell(app, START, python) as run:
        assert run("result = jobs.__file__").startswith(app.env["PYTHONPATH"])
        run(FOR_THE_WORKER)
        worker = projects.start_worker(app, python=python)
        app.wait_for("credited")
        dead_letters(app)
        wait_until(lambda: run("succeeded.refresh(); result = succeeded.is_finished"))
        assert worker.stop() == 0
        with keys.connect(app) as client:  # So that only the inbox's row can stop a repeat.
            client.delete(*client.keys(f"{app.namespace}:idempotency:*"))
        queues = [f"{app.namespace}.default", f"{app.namespace}.default:dead"]
        save(release, app, "django", run(WITH_NO_WORKER), queues, {})
