"""Every option has an effect, is refused, or gets one warning. The message leads to the right name."""

import inspect
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import uuid4

import dramatiq
import pytest
from dramatiq.middleware import Callbacks, Pipelines
from dramatiq.results import Results
from dramatiq_abort import Abortable
from dramatiq_abort.backends import StubBackend
from periodiq import PeriodiqMiddleware, cron

import jobs
from jobs.app.runtime import get_broker
from jobs.core.options import JOB_OPTIONS, SEND_OPTIONS

ROOT = Path(__file__).parents[2]


def task(function=lambda: None, *, declare=jobs.actor, **options):
    jobs.configure()
    return declare(function, **{"actor_name": "task"} | options)


def failing():
    raise KeyError


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if "has no effect" in record.getMessage()]


WAYS = {
    "with_options": (jobs.actor, lambda actor, **options: actor.with_options(**options).send()),
    "with_options.message": (
        jobs.actor,
        lambda actor, **options: (
            dramatiq.pipeline([actor.with_options(**options).message()]).run().messages[0]
        ),
    ),
    "jobs.send": (jobs.actor, lambda actor, **options: jobs.send(actor.actor_name, **options)),
    "send_with_options": (jobs.actor, lambda actor, **options: actor.send_with_options(**options)),
    "dramatiq.actor": (dramatiq.actor, lambda actor, **options: actor.send_with_options(**options)),
}
LENIENT = ["send_with_options", "dramatiq.actor"]


@pytest.fixture(params=WAYS)
def send(request, harness):
    """Declares an actor of a function, and sends it one job with these options."""
    declare, way = WAYS[request.param]
    return lambda function=lambda: None, **options: way(task(function, declare=declare), **options)


def test_one_job_has_its_own_queue_id_and_headers_on_every_attempt(harness, send, caplog):
    seen, id = [], uuid4()

    def look():
        seen.append((jobs.current().id, jobs.current().headers))
        raise KeyError

    message = send(look, queue_name="vip", message_id=id, headers={"tenant": ["acme"]}, max_retries=1)
    assert (message.queue_name, message.message_id) == ("vip", str(id))
    assert harness.run_all(queues="default").runs == []
    harness.run_all()
    assert seen == [(str(id), {"tenant": ["acme"]})] * 2
    assert [(letter.queue, letter.id) for letter in jobs.dead.search()] == [("vip", str(id))]
    assert warnings(caplog) == []


def test_one_job_has_its_own_max_age(harness, send):
    send(max_age="1m")
    harness.advance("61s")
    assert [run.reason for run in harness.drain().runs] == ["expired"]


def test_one_job_has_its_own_delay(harness, send):
    send(delay="1m")
    assert (harness.run_for("59s").succeeded, harness.run_for("2s").succeeded) == (0, 1)


def test_one_job_has_its_own_backoff(harness, send):
    send(failing, min_backoff="1h", max_backoff="1h")
    assert (harness.run_for("59m").retried, harness.run_for("62m").retried) == (1, 2)


@pytest.mark.parametrize(
    ("option", "body", "calls"),
    [
        ("on_success", lambda: None, 1),
        ("on_failure", failing, 2),
        ("on_retry_exhausted", failing, 1),
        ("on_dead", failing, 1),
    ],
)
def test_one_job_has_its_own_callbacks(harness, send, option, body, calls):
    told = jobs.actor(lambda *told: None, actor_name="told")
    send(body, max_retries=1, **{option: told})
    assert [run.outcome for run in harness.run_all().runs if run.actor_name == "told"] == [
        "succeeded"
    ] * calls


def test_one_job_has_its_own_key_and_priority(harness):
    actor = task(lambda name: name)
    for name, options in [
        ("a", {"idempotency_key": 1}),
        ("b", {"idempotency_key": 1}),
        ("c", {"priority": -1}),
    ]:
        actor.with_options(**options).send(name)
    assert [run.result for run in harness.drain().runs] == ["c", "a", None]


def test_one_job_keeps_its_own_result_and_ignores_a_pipe(harness):
    first, second = task(lambda: 1), task(lambda *given: len(given), actor_name="second")
    last = second.message_with_options(pipe_ignore=True, store_results=True, result_ttl="1m")
    (first.message() | last).run()
    harness.drain()
    assert last.get_result() == 0
    harness.advance("61s")
    with pytest.raises(dramatiq.results.ResultMissing):
        last.get_result()


@pytest.mark.slow
def test_a_worker_serves_a_declared_queue_without_actors_and_keeps_a_jobs_own_limits(app):
    app.write("""
        import time, jobs, ledger

        jobs.queue("vip")

        @jobs.actor(max_retries=0)
        def hang():
            try:
                ledger.record("started", id=jobs.current().id, **jobs.current().headers)
                while True:
                    time.sleep(0.01)
            except BaseException as error:
                ledger.record(type(error).__name__, id=jobs.current().id)
                raise
    """)
    hang = app.load().hang
    hang.with_options(queue_name="vip", message_id="a", headers={"n": 1}, time_limit="1s").send()
    hang.send_with_options(queue_name="vip", message_id="b", notify_shutdown=True)
    hang.send()
    assert (app.depth("vip"), app.depth("default")) == (2, 1)
    worker = app.worker("-Q", "vip")
    app.wait_for("TimeLimitExceeded", id="a")
    app.wait_for("started", id="b")
    worker.stop()
    app.wait_for("Shutdown", id="b")
    assert (len(app.records("started")), len(app.records("started", n=1)), app.depth("default")) == (2, 1, 1)


def test_serving_a_queue_that_is_not_declared_says_how_to_declare_it(harness):
    task()
    with pytest.raises(jobs.ConfigError, match=r"declare it with jobs.queue\('vip'\)"):
        harness.drain(queues="vip")


MISNAMED = [
    ({"countdown": 5}, "Celery's countdown, use delay"),
    ({"eta": datetime(2030, 1, 1, tzinfo=UTC)}, "Celery's eta, use with_options(at=...)"),
    ({"eta": 2**42}, "Celery's eta"),
    ({"expires": 60}, "use max_age"),
    ({"queue": "vip"}, "use queue_name"),
    ({"task_id": "a"}, "use message_id"),
    ({"link_error": "a"}, "use on_dead"),
    ({"soft_time_limit": 5}, "use time_limit"),
    ({"rate_limit": "5/s"}, "Give it to the actor"),
    ({"unique": True}, "Give it to the actor"),
    ({"dealy": 5}, "Did you mean 'delay'?"),
    ({"max_retry": 5}, "Did you mean 'max_retries'?"),
    ({"timelimit": 5}, "Did you mean 'time_limit'?"),
    ({"queue_name": "a b"}, "cannot name a queue"),
    ({"message_id": ""}, "1 to 255 bytes"),
]


@pytest.mark.parametrize("send", LENIENT, indirect=True)
@pytest.mark.parametrize(("options", "advice"), [*MISNAMED, ({"broker_priority": 5}, "priority=-1")], ids=str)
def test_send_with_options_warns_once_and_the_job_runs(harness, send, caplog, options, advice):
    send(**options)
    get_broker().get_actor("task").send_with_options(**options)
    assert harness.drain().succeeded == 2
    (warning,) = warnings(caplog)
    assert warning.startswith(f"task: {next(iter(options))} has no effect.")
    assert advice in warning


@pytest.mark.parametrize("send", ["with_options", "jobs.send"], indirect=True)
@pytest.mark.parametrize(
    ("options", "advice"),
    [
        *MISNAMED,
        ({"id": "a"}, "Did you mean 'message_id'?"),
        ({"tenant": "acme"}, "goes in headers"),
        ({"headers": {"at": uuid4}}, "plain JSON values"),
        ({"headers": {1: 2}}, "text as its keys"),
        ({"time_limit": 5}, "Add a unit"),
        ({"max_age": timedelta(0)}, "more than zero"),
        ({"on_failure": failing}, "takes an actor or its name"),
    ],
    ids=lambda each: next(iter(each)) if isinstance(each, dict) else "",
)
def test_our_own_ways_to_send_refuse(harness, send, options, advice):
    with pytest.raises(jobs.InvalidJob, match=re.escape(advice)):
        send(**options)
    assert harness.sent() == []


def test_a_messages_delay_gets_a_warning_where_nothing_reads_it(harness, caplog):
    message = task().with_options(delay="1m").message()
    dramatiq.pipeline([message]).run()
    jobs.fan_out([message])
    assert (harness.drain().succeeded, warnings(caplog)) == (0, [])
    dramatiq.group([message]).run()
    assert "delay has no effect" in warnings(caplog)[0]


def test_a_job_with_a_callback_of_its_own_is_not_dropped_as_equal_to_another(harness):
    actor = task(lambda key: None, unique="{key}")
    actor.send(1)
    actor.send(1)
    actor.with_options(on_dead="told").send(1)
    assert len(harness.sent()) == 2


def test_an_ordered_job_stays_in_its_queue(harness, caplog):
    actor = task(lambda key: None, order_by="{key}")
    with pytest.raises(jobs.InvalidJob, match="only in its own queue"):
        actor.with_options(queue_name="vip")
    assert actor.send_with_options(args=(1,), queue_name="vip").queue_name == "default"
    assert len(warnings(caplog)) == 1


@pytest.mark.parametrize("send", LENIENT, indirect=True)
def test_an_applications_own_options_and_those_of_add_ons_travel_quietly(harness, send, caplog):
    class Own(dramatiq.Middleware):
        actor_options = {"expires"}

    jobs.configure(middleware=[Own(), Abortable(backend=StubBackend()), PeriodiqMiddleware()])
    own = """id tenant user_id order_id request_id trace_id trace correlation_id timeout timezone locale relay key
        user_name message_type expires abortable scheduled_at workflow_completion_callbacks headers"""
    options = dict.fromkeys(own.split(), "x")
    send(**options)
    assert harness.sent()[0].options == options
    task(actor_name="periodic", periodic=cron("* * * * *"), abortable=False)
    assert warnings(caplog) == []


def test_a_job_may_be_sent_again_with_all_that_it_has_gathered(harness, caplog):
    def again(key):
        job = dramatiq.middleware.CurrentMessage.get_current_message()
        if job.options.get("retries"):
            get_broker().enqueue(job.copy(actor_name="other"))
            other.send_with_options(args=job.args, **job.options)
        else:
            raise KeyError

    other = task(lambda key: None, actor_name="other")
    task(again, idempotency_key="{key}", unique="{key}").with_options(delay="1m").send(1)
    assert len(harness.run_all().runs) == 4
    assert warnings(caplog) == []


def subscribe(function, **options):
    return jobs.subscriber("things", group="all", **options)(function)


@pytest.mark.parametrize(
    ("declare", "options", "advice"),
    [
        (jobs.actor, {"queue": "a"}, "Celery's queue, use queue_name"),
        (jobs.actor, {"name": "a"}, "use actor_name"),
        (jobs.actor, {"bind": True}, "jobs.current()"),
        (jobs.actor, {"retry_backoff_max": 5}, "use max_backoff"),
        (jobs.actor, {"autoretry_for": (KeyError,)}, "retry_when"),
        (jobs.actor, {"alias": ["a"]}, "Did you mean 'aliases'?"),
        (jobs.actor, {"timeout": "5s"}, "Did you mean 'time_limit'?"),
        (jobs.aggregator, {"wiat": "1s"}, "Did you mean 'wait'?"),
        (subscribe, {"were": {}}, "Did you mean 'where'?"),
        (subscribe, {"soft_time_limit": 5}, "use time_limit"),
        (subscribe, {"aliases": ["a"]}, "by their topic"),
    ],
)
def test_a_declaration_is_refused_with_our_name(harness, declare, options, advice):
    with pytest.raises(jobs.ConfigError, match=re.escape(advice)):
        task(lambda value: None, declare=declare, **options)


@pytest.mark.parametrize(
    ("declare", "options"),
    [
        (jobs.actor, {"max_retries": 3, "retry_when": lambda retries, error: False}),
        (dramatiq.actor, {"pipe_target": {}}),
        (subscribe, {"pipe_ignore": True}),
    ],
)
def test_a_declared_option_that_nothing_reads_gets_one_warning(harness, caplog, declare, options):
    task(lambda value: None, declare=declare, **options)
    (warning,) = warnings(caplog)
    assert warning.startswith(f"task: {next(iter(options))} has no effect.")


def test_a_jobs_max_retries_gets_a_warning_where_retry_when_decides(harness, caplog):
    task(retry_when=lambda retries, error: False).with_options(max_retries=3).send()
    assert "retry_when alone decides" in warnings(caplog)[0]


def options_read(owners):
    """The names that the code which acts on options looks up in those of these owners."""
    theirs = [inspect.getfile(each) for each in (Callbacks, Pipelines, Results)]
    only_check = {"options.py", "unheeded.py", "subscribers.py"}
    paths = [*map(Path, theirs), *(ROOT / "jobs").rglob("*.py"), *(ROOT / "middleware").rglob("*.py")]
    source = "".join(path.read_text() for path in paths if path.name not in only_check)
    return set(re.findall(rf'(?:{owners}|[^.\w]options)\.get\(\s*"(\w+)"', source))


def test_every_option_that_is_accepted_is_read(harness):
    of_jobs = options_read(r"(?:job|message)\.options")
    assert JOB_OPTIONS - of_jobs == {"queue_name", "message_id", "headers"}  # The tests above show these.
    of_actors = options_read(r"(?:actor|plan|self)\.options")
    of_limits = {
        name for each in get_broker().middleware if hasattr(each, "read") for name in each.actor_options
    }
    assert get_broker().actor_options - of_actors - of_limits <= {"pipe_target"}  # It gets a warning.


def test_with_options_and_the_reference_have_every_option(harness):
    keywords = inspect.signature(jobs.Actor.with_options).parameters.keys() - {"self", "unknown"}
    assert keywords == {*SEND_OPTIONS, "delay", "at"}
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/reference.md").read_text()))
    assert {*keywords, *JOB_OPTIONS, *get_broker().option_names()} - named == {"pipe_target"}
