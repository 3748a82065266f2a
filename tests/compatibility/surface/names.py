"""What can be imported, and the members of what is returned."""

import inspect
import tempfile
from contextlib import suppress
from importlib import import_module
from pkgutil import resolve_name

from compatibility.surface.signatures import describe

import jobs

MODULES = """
    jobs jobs.dead jobs.testing jobs.dashboard jobs.contrib.django jobs.contrib.flask jobs.contrib.sqlalchemy
"""
SHOWN_IN_DOCS = """
    jobs.cli.worker jobs.worker.process jobs.middleware jobs.dev.programs:install
    jobs.dev.servers:Cluster jobs.dev.servers:RabbitMQ jobs.dev.servers:Redis
"""
# Tracebacks, spans and stored results of Django's tasks name these paths.
EXCEPTIONS = {
    "jobs.errors": "BrokerUnavailable ConfigError Error InvalidJob QueueFull RedisUnavailable SendTimeout",
    "jobs.outcomes": "Reject Retry",
}
BASES = """
    Exception TypeError ValueError dramatiq:Actor dramatiq:Broker dramatiq:Message dramatiq:Retry list
    jobs:Actor jobs:Error jobs:FanOut
"""
_SENDING = "send asend message"
_ACTOR = f"{_SENDING} with_options message_with_options send_with_options actor_name queue_name priority options fn"
_SERVER = "start stop kill __enter__ __exit__"
_FAN_OUT = "id progress results dead_members"
_DEAD_MEMBER = "index id actor reason error"


def facts():
    for name in MODULES.split():
        with suppress(ImportError):
            module = import_module(name)
            for member in module.__all__:
                with suppress(AttributeError):
                    yield from _thing(f"{name}.{member}", getattr(module, member))
    for path in SHOWN_IN_DOCS.split():
        with suppress(ImportError, AttributeError):
            yield from _thing(path.replace(":", "."), resolve_name(path))
    for module, names in EXCEPTIONS.items():
        for name in names.split():
            with suppress(ImportError, AttributeError):
                if resolve_name(f"{module}:{name}") is getattr(jobs, name):
                    yield f"{module}.{name}", f"the same as jobs.{name}"
    for label, value, members in _values():
        yield from _bases(label, value if inspect.isclass(value) else type(value))
        for member in members.split():
            with suppress(AttributeError):
                yield f"{label}.{member}", _member(value, member)


def _thing(name, value):
    yield name, "module" if inspect.ismodule(value) else describe(value)
    if inspect.isclass(value):
        yield from _bases(name, value)


def _bases(name, kind):
    for path in BASES.split():
        base = resolve_name(path if ":" in path else f"builtins:{path}")
        if issubclass(kind, base) and name != path.replace(":", "."):
            yield f"{name} is a {path.replace(':', '.')}", "yes"


def _member(value, name):
    member = getattr(value, name)
    if inspect.isclass(value) and inspect.isfunction(member):
        member = member.__get__(object())
    return describe(member) if inspect.ismethod(member) and name != "__exit__" else "attribute"


def _values():
    """Real values, each with the members that users may rely on. Their classes may have any name and place."""
    from jobs.contrib.flask import Jobs
    from jobs.dev import servers

    yield "jobs.configure()", jobs.configure(), "add_middleware middleware"
    yield "jobs.contrib.flask.Jobs", Jobs(), "init_app"
    yield "jobs.Rate", jobs.Rate("1/s"), "rate per burst name"
    yield "jobs.Concurrency", jobs.Concurrency(1), "limit per name lease"
    yield "jobs.Breaker", jobs.Breaker(), "failures cooldown max_wait on per name"
    yield "jobs.Retry", jobs.Retry(), "delay"
    yield "jobs.BrokerUnavailable", jobs.BrokerUnavailable(""), "messages"
    yield "jobs.SendTimeout", jobs.SendTimeout(""), "messages unsent"
    yield "jobs.dev.servers.Cluster", servers.Cluster, _SERVER
    with tempfile.TemporaryDirectory() as directory:  # Neither is started.
        yield "jobs.dev.servers.RabbitMQ", servers.RabbitMQ(directory), f"{_SERVER} url ctl"
        yield "jobs.dev.servers.Redis", servers.Redis(directory), f"{_SERVER} url"
    with jobs.testing.Harness() as harness:
        yield from _of_jobs(harness)
        yield from _of_events()
        yield from _of_failures(harness)


def _of_jobs(harness):
    running = []
    actor = jobs.actor(lambda: running.append(jobs.current()), actor_name="tracked", track=True)
    message, drained = actor.send(), harness.drain(raise_errors=True)
    yield "jobs.Actor", actor, f"{_ACTOR} broker __call__"
    yield "jobs.Actor.with_options()", actor.with_options(), _SENDING
    yield "jobs.Actor.send()", message, "message_id"
    yield (
        "jobs.aggregator()",
        jobs.aggregator(lambda items: None, actor_name="batch"),
        f"{_SENDING} with_options",
    )
    yield "jobs.current()", running[0], "id attempt progress"
    yield "jobs.lag()", jobs.lag(), "ready running throttled wait credits"
    yield (
        "jobs.lookup()",
        jobs.lookup(message),
        "id actor queue state attempt progress note result error updated_at",
    )
    yield (
        "jobs.testing.Harness",
        harness,
        "sent published clear drain advance run_for run_all now __enter__ __exit__",
    )
    yield "jobs.testing.Harness", harness, "raise_errors twice cron limit"
    yield "jobs.testing.Sent", harness.sent()[0], "id actor_name queue_name args kwargs delay options"
    yield "jobs.testing.Drained", drained, "succeeded retried deferred skipped dead errors runs"
    yield "jobs.testing.Run", drained.runs[0], "id actor_name attempt outcome reason result error"


def _of_events():
    subscriber = jobs.subscriber("a.*", group="readers", actor_name="reader")(lambda event: None)
    yield "jobs.subscriber()", subscriber, "actor_name queue_name __call__"
    yield "jobs.Event", jobs.publish("b"), "id topic timestamp body attributes key"
    with jobs.listen("b", print) as listener:
        yield "jobs.listen()", listener, "close __enter__ __exit__"


def _of_failures(harness):
    reports = []

    @jobs.actor
    def refuse():
        raise jobs.Reject("no")

    @jobs.actor
    def sum_up(report: jobs.FanOutReport):
        reports.append(report)

    fan_out = jobs.fan_out([refuse.message()], then=sum_up)
    harness.drain()
    answers = jobs.gather([refuse.message()], timeout="1s")
    letter, group = jobs.dead.search()[0], jobs.dead.groups()[0]
    yield "jobs.FanOut", fan_out, _FAN_OUT
    yield "jobs.FanOut.progress()", fan_out.progress(), "total succeeded failed pending"
    yield "jobs.FanOutReport", reports[0], f"{_FAN_OUT} total succeeded failed dead"
    yield "jobs.FanOutReport.dead[0]", reports[0].dead[0], _DEAD_MEMBER
    yield "jobs.gather()", answers, "missing dead complete"
    yield "jobs.gather().dead[0]", answers.dead[0], _DEAD_MEMBER
    yield "jobs.dead.Letter", letter, "id queue actor reason error traceback attempts died_at idempotency_key"
    yield "jobs.dead.Letter", letter, "group topic args kwargs body"
    yield "jobs.dead.Group", group, "key queue actor reason error count first_died_at last_died_at example"
    yield "jobs.dead.Report", jobs.dead.discard(all=True, dry_run=True), "count missing skipped"
