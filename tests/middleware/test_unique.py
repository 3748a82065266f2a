"""`unique=` drops a send only while an equal job is confirmed and has not started."""

import asyncio

import pytest

import jobs
from support import wait_until

TASKS = """
    import pathlib, time, jobs, ledger

    @jobs.actor(unique="{product}")
    def reindex(product: int, hold: bool = False):
        ledger.record("started", product=product)
        while hold and not pathlib.Path("go").exists():
            time.sleep(0.01)

    @jobs.actor(unique="{product}")
    def reprice(product: int): ...

    @jobs.actor(unique="{product}", queue_name="slow", rate_limit="1/h")
    def export(product: int):
        ledger.record("exported", product=product)

    @jobs.actor(unique="{product}", max_age="1ms", queue_name="stale")
    def stale(product: int): ...

    @jobs.actor(unique="{product}", queue_name="short")
    def short(product: int): ...
"""


@pytest.fixture
def tasks(app):
    app.write(TASKS)
    return app.load()


def test_equal_sends_are_dropped_while_one_waits(app, tasks):
    first = tasks.reindex.send(1)
    assert tasks.reindex.send(product=1).message_id == first.message_id
    asyncio.run(tasks.reindex.asend(1))
    with jobs.bulk():
        for product in [1, 2, 3] * 20:
            tasks.reindex.send(product)
    tasks.reprice.send(1)
    assert app.depth() == 4

    tasks.reindex.send_with_options(args=(1,), on_success=tasks.reprice)
    assert app.depth() == 5, "a job with a callback has no equal"

    jobs.cancel(first.message_id)
    assert tasks.reindex.send(1).message_id != first.message_id

    assert app.cli("purge", "default", "--yes").returncode == 0
    tasks.reindex.send(2)
    assert app.depth() == 1


@pytest.mark.slow
def test_only_a_job_that_may_still_start_stands_in_for_a_send(app, tasks):
    expired = tasks.stale.send(1)
    app.worker()

    tasks.reindex.send(1, hold=True)
    app.wait_for("started", product=1)
    tasks.reindex.send(1)
    app.wait_for("started", 2, product=1)
    (app.directory / "go").touch()

    for count in range(1, 31):  # These start before their sender has seen the confirm, as often as not.
        tasks.reindex.send(2)
        wait_until(lambda: len(app.records("started", product=2)) == count, interval=0.001)  # noqa: B023

    wait_until(lambda: app.depth("stale:dead") == 1)
    assert tasks.stale.send(1).message_id != expired.message_id

    tasks.export.send(1)
    app.wait_for("exported")
    throttled = tasks.export.send(2)
    wait_until(lambda: jobs.lag("slow").throttled == 1)
    assert tasks.export.send(2).message_id == throttled.message_id


def test_a_refused_or_overflowed_job_leaves_no_mark(app, tasks):
    jobs.queue("short", max_length=1)
    first = tasks.short.send(1)
    assert tasks.short.send(1).message_id == first.message_id
    for _ in range(2):
        with pytest.raises(jobs.QueueFull):
            tasks.short.send(2)
    jobs.queue("short", when_full="drop_oldest")
    tasks.short.send(2)
    assert tasks.short.send(1).message_id != first.message_id
    assert (app.depth("short"), app.depth("short:dead")) == (1, 2)


@pytest.mark.slow
@pytest.mark.rabbitmq
def test_in_doubt_it_sends(app, proxy):
    broker, redis = proxy(app.broker_url), proxy(app.redis_url)
    app.write(TASKS)
    app.load().reprice.send(1)  # Making the queue may take longer than the timeout.
    tasks = app.load(broker_url=broker.url, redis_url=redis.url, send_timeout="3s")
    tasks.reindex.send(1)
    broker.refuse()
    broker.cut()
    with pytest.raises((jobs.BrokerUnavailable, jobs.SendTimeout)):
        tasks.reindex.send(2)
    broker.resume()
    tasks.reindex.send(2)
    assert app.depth() == 3

    redis.refuse()
    redis.cut()
    tasks.reindex.send(1)
    assert app.depth() == 4
