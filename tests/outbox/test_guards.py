"""`unique`, `send_rate` and `max_length` on sends that go through the outbox."""

import json
import time

import pytest
import sqlalchemy as sa

from jobs.contrib.sqlalchemy import add_tables
from jobs.testing import Harness
from support import projects, wait_until
from support.projects import backlog, query, start_relay

TASKS = """
import jobs, ledger

jobs.queue("small", max_length=3)
jobs.queue("patient", max_length=3, when_full="block", block_timeout="1h")
jobs.queue("newest", max_length=3, when_full="drop_oldest")
jobs.queue("sampled", max_length=3, when_full="sample", sample=1e-12)
jobs.queue("ledger", max_length=3, partitions=2)
jobs.queue("paced", send_rate="20/s")
jobs.queue("hourly", send_rate="1/h")

def on(queue):
    return jobs.actor(lambda n: ledger.record(queue, n=n), actor_name=queue, queue_name=queue)

small, patient, newest, sampled, paced, hourly, plain = map(
    on, ["small", "patient", "newest", "sampled", "paced", "hourly", "plain"]
)

@jobs.actor(queue_name="ledger", order_by="{key}")
def post(key: str, n: int):
    ledger.record("post", key=key, n=n)

@jobs.actor(unique="{n}")
def reindex(n: int):
    ledger.record("reindex", n=n)

@jobs.actor(unique="{n}", store_results=True, queue_name="asked")
def square(n: int):
    return n * n
"""
slow = pytest.mark.slow


@pytest.fixture
def url(request, tmp_path):
    with projects.database(getattr(request, "param", "sqlite"), request, tmp_path) as url:
        yield url


@pytest.fixture
def engine(url):
    engine = sa.create_engine(projects.sqlalchemy_url(url))
    add_tables(sa.MetaData()).create_all(engine)
    yield engine
    engine.dispose()


@pytest.fixture
def tasks(app, engine, url):
    """The relay has none of the application's code, unless a test names a module."""
    app.write(TASKS)
    app.env["JOBS_OUTBOX_URL"] = url
    return app.load(outbox=engine)


def relay_once(app, *modules, **options):
    return app.cli("relay", "--once", *modules, check=True, **options)


def numbers(records):
    return sorted(each["n"] for each in records)


@pytest.mark.slow
def test_unique_drops_a_row_only_while_an_equal_job_waits(app, tasks, engine, url):
    with pytest.raises(KeyError), engine.begin():
        tasks.reindex.send(3)
        raise KeyError
    with engine.begin():
        for n in [1, 1, 2, 1, 3]:
            tasks.reindex.send(n)
    assert relay_once(app).stdout == "Published 3, dropped 2, and 0 are left.\n"
    tasks.reindex.send(1)
    with engine.begin():
        tasks.reindex.send(2)  # An equal job waits now, and starts before this commit.
        app.worker("--queues", "default")
        assert numbers(app.wait_for("reindex", 3)) == [1, 2, 3]
    assert relay_once(app).stdout == "Published 2, and 0 are left.\n"
    assert numbers(app.wait_for("reindex", 5)) == [1, 1, 2, 2, 3]


@slow
def test_unique_drops_no_job_whose_sender_may_ask_for_it(app, tasks):
    messages = [tasks.square.send(3), tasks.square.send(3)]
    relay_once(app)
    app.worker("--queues", "asked")
    assert [each.get_result(block=True, timeout=60_000) for each in messages] == [9, 9]


@slow
def test_a_relay_with_another_redis_drops_nothing_and_says_so(app, tasks, own_redis):
    tasks.reindex.send(1)
    tasks.reindex.send(1)
    done = relay_once(app, env={"JOBS_REDIS_URL": own_redis.url})
    assert done.stdout == "Published 2, and 0 are left.\n"
    assert done.stderr.count("Give the relay the application's JOBS_REDIS_URL") == 1


@pytest.mark.parametrize(
    "url", ["sqlite", *(pytest.param(each, marks=slow) for each in ["postgresql", "mysql"])], indirect=True
)
def test_the_rows_of_a_full_queue_wait_and_hold_back_no_others(app, tasks, engine, url):
    with engine.begin():
        for n in range(1100):  # More than a batch.
            tasks.small.send(n)
        for n in range(10):
            tasks.patient.send(n)
        tasks.plain.send(0)
    done = relay_once(app)
    assert done.stdout == "Published 7, and 1,104 are left.\n"
    assert done.stderr.count("'small' is full") == 1
    assert [app.depth(each) for each in ["small", "patient", "plain"]] == [3, 3, 1]
    assert query(url, "SELECT max(refusals) FROM jobs_outbox") == [(0,)]


@slow
def test_waiting_rows_go_in_order_as_room_is_made(app, tasks, url):
    for n in range(20):
        tasks.post.send("ab"[n % 2], n)
    start_relay(app).wait_for_log("'ledger' is full")
    wait_until(lambda: backlog(url) == 17)
    app.worker("--queues", "ledger")
    records = app.wait_for("post", 20, timeout=60)
    for first, key in enumerate("ab"):
        assert [each["n"] for each in records if each["key"] == key] == list(range(first, 20, 2))


@slow
def test_a_relay_that_has_the_code_applies_its_present_limits(app, tasks):
    for n in range(10):
        tasks.small.send(n)
    app.write(TASKS.replace('"small", max_length=3', '"small", max_length=8'), "deployed")
    assert relay_once(app, "deployed").stdout == "Published 8, and 2 are left.\n"


@slow
@pytest.mark.parametrize(("queue", "kept"), [("newest", [7, 8, 9]), ("sampled", [0, 1, 2])])
def test_what_a_full_queue_sheds_is_a_dead_letter(app, tasks, url, queue, kept):
    for n in range(10):
        getattr(tasks, queue).send(n)
    relay_once(app)
    assert backlog(url) == 0
    letters = json.loads(app.cli("dead", "list", "--queue", queue, "--json", check=True).stdout)
    assert [each["reason"] for each in letters] == ["overflow"] * 7
    app.worker("--queues", queue)
    assert numbers(app.wait_for(queue, 3)) == kept


@slow
def test_send_rate_paces_the_relay_and_once_waits_for_the_turns(app, tasks):
    app.worker("--queues", "paced")
    for n in range(81):
        tasks.paced.send(n)
    began = time.time()
    assert relay_once(app).stdout == "Published 81, and 0 are left.\n"
    records = app.wait_for("paced", 81)
    assert numbers(records) == list(range(81))
    assert all(each["time"] >= began + each["n"] / 20 for each in records)  # Load can only make one later.


@slow
def test_a_distant_turn_holds_back_no_other_queue(app, tasks, url):
    tasks.hourly.send(0)
    tasks.hourly.send(1)
    relay = start_relay(app)
    for count in (1, 2):
        tasks.plain.send(count)
        wait_until(lambda: backlog(url) == 1)
        assert (app.depth("plain"), app.depth("hourly")) == (count, 1)
    assert relay.stop() == 0


def test_the_test_kit_applies_them_too(tasks):
    with Harness() as harness:
        start = harness.now
        for n in range(5):
            tasks.reindex.send(1)
            tasks.small.send(n)
        for n in range(5):  # Last, as their turns move the clock past the life of the unique job's mark.
            tasks.hourly.send(n)
        assert [len(harness.sent(each)) for each in ["reindex", "small", "hourly"]] == [1, 3, 5]
        assert round((harness.now - start).total_seconds() / 3600) == 4
        assert len(harness.drain(raise_errors=True).runs) == 11
