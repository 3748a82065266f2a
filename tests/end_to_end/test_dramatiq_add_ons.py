"""Dramatiq's add-ons, as their own docs set them up, under real workers."""

import sys

import pytest

from support import projects, wait_until

TASKS = """
    import asyncio, os, time
    import dramatiq, jobs, ledger
    from dramatiq.rate_limits.backends import RedisBackend
    from dramatiq_abort import Abortable, abort, abort_requested, backends
    from dramatiq_workflow import Chain, Group, WithDelay, Workflow, WorkflowMiddleware
    from periodiq import PeriodiqMiddleware, cron

    class Ends(dramatiq.Middleware):
        def after_process_message(self, broker, message, *, result=None, exception=None):
            ledger.record("ended", id=message.message_id, error=exception and type(exception).__name__)

        def after_skip_message(self, broker, message):
            ledger.record("skipped", id=message.message_id)

    url = os.environ["JOBS_REDIS_URL"]
    broker = jobs.configure(middleware=[
        WorkflowMiddleware(RedisBackend(url=url)),
        Abortable(backend=backends.RedisBackend.from_url(url)),
        PeriodiqMiddleware(skip_delay=600),
        Ends(),
    ])

    @dramatiq.actor
    def step(name):
        ledger.record("step", name=name)

    @jobs.actor(min_backoff="1ms")
    async def shaky(name: str):
        assert jobs.current().attempt > 1
        ledger.record("step", name=name)

    @dramatiq.actor(periodic=cron("* * * * *"))
    def tick():
        ledger.record("tick")

    @dramatiq.actor(max_retries=0)
    def spin(polite):
        ledger.record("began", id=jobs.current().id)
        while not (polite and abort_requested()):
            time.sleep(0.01)

    @dramatiq.actor(max_retries=0)
    async def aspin(polite):
        ledger.record("began", id=jobs.current().id)
        while not (polite and abort_requested()):
            await asyncio.sleep(0.01)
"""
DJANGO_TASKS = """
import dramatiq

@dramatiq.actor(store_results=True, max_retries=0, audited=True)
def divide(a, b):
    return a / b
"""
AUDIT = """
import dramatiq, ledger

class Listed(dramatiq.Middleware):
    actor_options = {"audited"}

    def before_process_message(self, broker, message):
        ledger.record(type(self).__name__, id=message.message_id)

class ListedTwice(Listed): ...
"""


@pytest.fixture(scope="module")
def running(module_app):
    module_app.write(TASKS)
    module_app.worker()
    return module_app


@pytest.fixture(scope="module")
def run(running):
    with projects.shell(running, "from tasks import *") as run:
        yield run


def test_a_workflow_runs_its_chains_groups_delays_and_retries_in_order(running):
    sender = running.run("""
        from tasks import *
        middle = Group(step.message("b"), Chain(shaky.message("c1"), WithDelay(step.message("c2"), 100)))
        Workflow(Chain(step.message("a"), middle, Group(), WithDelay(Chain(), 1), step.message("d"))).run()
    """)
    running.wait_for("step", name="d")
    first, *middle, last = [each["name"] for each in running.records("step")]
    assert (first, last, sorted(middle)) == ("a", "d", ["b", "c1", "c2"])
    assert middle.index("c1") < middle.index("c2")
    assert "workflow_" not in sender.stderr  # Neither its actor nor its option gets a warning.


@pytest.mark.slow
def test_periodiq_sends_ticks_and_its_middleware_skips_a_late_one(running, run):
    scheduler = running.start(sys.executable, "-c", "import periodiq; periodiq.entrypoint()", "tasks:broker")
    running.wait_for("tick", timeout=90)
    scheduler.kill()
    assert "scheduled_at" not in scheduler.log  # Its option gets no warning.
    late = run("result = tick.send_with_options(scheduled_at='2020-01-01T00:00:00Z').message_id")
    running.wait_for("skipped", id=late)


@pytest.mark.slow
@pytest.mark.parametrize("actor", ["spin", "aspin"])
@pytest.mark.parametrize(("polite", "error"), [(False, "Abort"), (True, None)])
def test_abort_stops_one_running_job(running, run, actor, polite, error):
    ids = run(f"result = [{actor}.send({polite}).message_id for _ in range(2)]")
    for id in ids:
        running.wait_for("began", id=id)
    for id in ids:
        assert running.records("ended", id=id) == []
        run(f"abort({id!r}, abort_timeout={600_000 if polite else 0})")
        assert [each["error"] for each in running.wait_for("ended", id=id)] == [error]


def test_abort_skips_a_job_that_has_not_started(running, run):
    id = run("job = spin.message(False); abort(job.message_id); result = broker.enqueue(job).message_id")
    running.wait_for("skipped", id=id)
    assert running.records("began", id=id) == []


def django_project(app, apps):
    app.write(AUDIT, "audit")
    stock = [f"dramatiq.middleware.{name}" for name in ("AgeLimit", "TimeLimit", "Callbacks", "Retries")]
    own = [f"django_dramatiq.middleware.{name}Middleware" for name in ("Admin", "DbConnections")]
    projects.django_project(
        app,
        DJANGO_TASKS,
        INSTALLED_APPS=[*apps, "shop"],
        DATABASES={"default": projects.django_database(f"sqlite:///{app.directory}/data.sqlite3")},
        JOBS={"middleware": ["audit.ListedTwice"]},
        DRAMATIQ_BROKER={
            "BROKER": "dramatiq.brokers.redis.RedisBroker",
            "MIDDLEWARE": [*stock, *own, "audit.Listed", "audit.ListedTwice"],
            "OPTIONS": {"url": app.redis_url},
        },
        DRAMATIQ_RESULT_BACKEND={
            "BACKEND": "dramatiq.results.backends.redis.RedisBackend",
            "BACKEND_OPTIONS": {"url": app.redis_url, "namespace": f"{app.namespace}:theirs"},
        },
    )


@pytest.mark.slow
def test_django_dramatiq_keeps_its_middleware_results_and_task_table(app):
    django_project(app, ["django_dramatiq", "jobs.contrib.django"])
    with projects.shell(app, projects.DJANGO_START) as run:
        good, bad = run("sent = [divide.send(6, n) for n in (3, 0)]; result = [m.message_id for m in sent]")
        worker = projects.start_worker(app)
        assert run("result = sent[0].get_result(block=True, timeout=60_000)") == 2
        statuses = "result = {str(task.id): task.status for task in Task.tasks.all()}"
        run("from django_dramatiq.models import Task")
        wait_until(lambda: run(statuses) == {good: "done", bad: "failed"})
        assert run("result = divide.broker.get_results_backend().namespace") == f"{app.namespace}:theirs"
    assert [len(app.records(name, id=good)) for name in ("Listed", "ListedTwice")] == [1, 1]
    assert "DRAMATIQ_BROKER['OPTIONS'] has no effect" in worker.log


@pytest.mark.slow
def test_django_dramatiq_listed_after_us_gets_a_warning(app):
    django_project(app, ["jobs.contrib.django", "django_dramatiq"])
    assert app.run("import django; django.setup()").stderr.count('List it before "jobs.contrib.django"') == 1
