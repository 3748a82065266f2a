"""During a deploy, a release and today's code share the queues, the guards and the outbox."""

import signal
import sys
import time
from contextlib import ExitStack, closing
from itertools import pairwise
from types import SimpleNamespace

import pytest
from compatibility.release import RELEASES, ROOT
from compatibility.stored.samples import NAMESPACE

from support import projects, wait_until
from support.app import App
from support.cleaning import clean_broker, clean_redis

pytestmark = pytest.mark.slow

START = "import jobs\nfrom tasks import *\nUS = {'region': 'US'}"
BOTH_WAYS = pytest.mark.parametrize(("first", "second"), [("old", "new"), ("new", "old")])


class Version:
    """One version's processes. Both versions work in one directory, and so write one ledger."""

    def __init__(self, app, code, stack):
        self.app, self.code = app, [str(code)]
        self.env = {"PYTHONPATH": str(code)}
        self.run = stack.enter_context(self.shell())

    def shell(self, more=""):
        self.app.env |= self.env
        return projects.shell(self.app, f"{START}\n{more}\nassert code() == {self.code!r}, code()")

    def worker(self, **env):
        return self.app.worker(env=self.env | env)


@pytest.fixture(scope="module", params=RELEASES, ids=str)
def deploy(request, tmp_path_factory, shared_rabbitmq, redis_url):
    code = tmp_path_factory.mktemp("release")
    request.param.unpack(code)
    with ExitStack() as stack:
        stack.callback(clean_redis, redis_url, NAMESPACE)
        stack.callback(clean_broker, shared_rabbitmq, NAMESPACE)
        app = App(tmp_path_factory.mktemp("app"), shared_rabbitmq.url, redis_url, NAMESPACE)
        request.param.copy_program(stack.enter_context(closing(app)))
        old, new = Version(app, code, stack), Version(app, ROOT, stack)
        app.cli("declare", "tasks", env=old.env, check=True)
        yield SimpleNamespace(app=app, old=old, new=new, both=[old, new])


@pytest.fixture
def app(deploy):
    yield deploy.app
    running = [process for process in deploy.app.processes if process.running]
    for process in running:
        process.signal(signal.SIGTERM)
    assert [process.wait() for process in running] == [0] * len(running)


def ran(app, name):
    __tracebackhide__ = True
    (record,) = app.wait_for("ran", name=name)
    return record


def test_both_workers_share_the_queues_and_the_guards(deploy, app):
    for version in deploy.both:
        version.worker()
    for number in range(20):
        deploy.both[number // 2 % 2].run(f"""
            plain.send("plain {number}")
            retried.send("retried {number}")
            once.send("once {number}", "key {number % 10}")
            hourly.send("hourly", "shared")
            for account in ("ada", "bob", "eve", "max"):
                ordered.send("ordered {number}", account, {"100ms" if number == 5 else ""!r})
            jobs.publish("orders.created", "event {number}", attributes=US)
            jobs.publish("payments.made", "payment {number}", key="payer")
        """)
    for number in range(6):
        deploy.both[number % 2].run(f"one_at_a_time.send('slot {number}', 'shared', 0.1)")

    for kind, attempt in [("plain", 1), ("retried", 2), ("event", 1)]:
        assert {ran(app, f"{kind} {number}")["attempt"] for number in range(20)} == {attempt}
    assert {tuple(each["code"]) for each in app.records("ran")} == {tuple(each.code) for each in deploy.both}
    for account, kind in {
        "payer": "payment",
        **dict.fromkeys(["ada", "bob", "eve", "max"], "ordered"),
    }.items():
        names = [each["name"] for each in app.wait_for("ran", 20, account=account)]
        assert names == [f"{kind} {number}" for number in range(20)]
    slots = sorted((ran(app, f"slot {number}") for number in range(6)), key=lambda each: each["started"])
    assert all(earlier["time"] <= later["started"] for earlier, later in pairwise(slots))
    assert [len(app.wait_for("ran", key=f"key {number}")) for number in range(10)] == [1] * 10
    assert ran(app, "hourly")
    for version in deploy.both:
        version.run("jobs.publish('cache.cleared', 'broadcast')")
    heard = sorted(each["code"] for each in app.wait_for("ran", 4, name="broadcast"))
    assert heard == sorted(2 * [version.code for version in deploy.both])


@BOTH_WAYS
def test_one_carries_on_with_the_others_retries_and_dead_letters(deploy, app, first, second):
    name, first, second = first, getattr(deploy, first), getattr(deploy, second)
    worker = first.worker(BROKEN=1)
    ids = first.run(f"""
        event = jobs.publish("orders.fragile", "{name} dead event", attributes=US)
        result = [fragile.send("{name} dead").message_id, event.id]
    """)
    wait_until(lambda: second.run(f"result = len(jobs.dead.search({ids!r}))") == 2)
    first.run(f"ordered.send('{name} held', '{name}', '3s'); ordered.send('{name} next', '{name}')")
    assert app.wait_for("failed", name=f"{name} held")[0]["code"] == first.code
    assert worker.stop() == 0

    second.worker()
    assert second.run(f"result = jobs.dead.replay({ids!r}).count") == 2
    assert [ran(app, f"{name} {what}")["code"] for what in ("dead", "dead event")] == [second.code] * 2
    assert [
        (each["name"], each["attempt"], each["code"]) for each in app.wait_for("ran", 2, account=name)
    ] == [
        (f"{name} held", 2, second.code),
        (f"{name} next", 1, second.code),
    ]


@BOTH_WAYS
def test_one_relays_and_runs_the_others_outbox_rows(deploy, app, postgres_url, first, second):
    name, first, second = f"{first} row", getattr(deploy, first), getattr(deploy, second)
    url = postgres_url.replace("postgresql:", "postgresql+psycopg:")
    with deploy.old.shell(f"engine = sqlalchemy.create_engine({url!r})") as run:
        run(
            "from jobs.contrib.sqlalchemy import add_tables; add_tables(sqlalchemy.MetaData()).create_all(engine)"
        )
    sent = time.time()
    with first.shell(f"jobs.configure(outbox=sqlalchemy.create_engine({url!r}))") as run:
        run(f"""
            plain.send("{name} plain")
            plain.with_options(priority=-1).send("{name} urgent")
            plain.with_options(delay="3s").send("{name} delayed")
            jobs.publish("orders.created", "{name} event", attributes=US)
            jobs.publish("orders.created", "{name} delayed event", attributes=US, delay="3s")
            for number in range(3):
                ordered.send(str(number), "{name}")
        """)
    assert projects.backlog(postgres_url) == 8

    relay = [sys.executable, "-m", "jobs", "relay", "--database", postgres_url, "--once"]
    projects.finish(app, *relay, env=second.env)
    assert projects.backlog(postgres_url) == 0
    second.worker()
    for what in ("plain", "urgent", "delayed", "event", "delayed event"):
        assert ran(app, f"{name} {what}")["code"] == second.code
    assert min(ran(app, f"{name} {what}")["time"] for what in ("delayed", "delayed event")) >= sent + 3
    assert [each["name"] for each in app.wait_for("ran", 3, account=name)] == ["0", "1", "2"]
