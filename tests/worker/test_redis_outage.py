"""While Redis is away the backlog stays in the broker, plain jobs run, and the worker catches up afterwards."""

import psutil
import pytest
import redis

import jobs
from support import wait_until

TASKS = """
import os, time
import jobs, ledger

@jobs.actor(store_results=True, result_ttl=60_000)
def stored(text):
    ledger.record("stored")

@jobs.actor
def plain(name):
    ledger.record(name)

@jobs.actor(queue_name="other")
def endless():
    ledger.record("began")
    try:
        while True:
            time.sleep(0.02)
    finally:
        ledger.record("interrupted")
"""
BACKLOG = 25_000


@pytest.fixture
def tasks(app):
    app.write(TASKS)
    return app.load()


@pytest.fixture
def way(app, proxy):
    return proxy(app.redis_url)


@pytest.mark.parametrize("outage", ["refuse", pytest.param("stall", marks=pytest.mark.slow)])
def test_a_worker_that_started_without_redis_obeys_once_it_is_back(app, tasks, way, outage):
    getattr(way, outage)()
    worker = app.worker(env={"JOBS_REDIS_URL": way.url})
    running = tasks.endless.send()
    app.wait_for("began")
    jobs.pause("default")
    way.resume()
    worker.wait_for_log("The queue default is paused")
    cancelled = tasks.plain.send("cancelled")
    tasks.plain.send("kept")
    jobs.cancel(cancelled)
    jobs.cancel(running)
    app.wait_for("interrupted")
    assert not app.records("kept")
    jobs.resume("default")
    app.wait_for("kept")
    worker.wait_for_log("Cancelled.", 2)
    assert not app.records("cancelled")


@pytest.mark.long
@pytest.mark.timeout(400)
def test_a_backlog_that_stores_results_stays_in_the_broker(app, tasks, way):
    worker = app.worker(env={"JOBS_REDIS_URL": way.url})
    process, sizes = psutil.Process(worker.children()[0].pid), []
    way.stall()
    with jobs.bulk():
        for _ in range(BACKLOG):
            tasks.stored.send("x" * 20_000)
    tasks.plain.send("plain")
    wait_until(lambda: sizes.append(process.memory_info().rss) or app.records("plain"), 200, interval=0.2)
    assert max(sizes) < 300 * 2**20
    assert len(app.records("stored")) < 200
    way.resume()
    app.wait_for("stored", 1_000, timeout=60)


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("members", "to_the_end"), [pytest.param(BACKLOG, False, marks=pytest.mark.long), (500, True)]
)
def test_a_plain_job_gets_past_a_fan_out_which_then_goes_on(app, tasks, way, members, to_the_end):
    jobs.fan_out([tasks.plain.message("member") for _ in range(members)], then=tasks.plain.message("joined"))
    tasks.plain.send("plain")
    way.stall()
    app.worker(env={"JOBS_REDIS_URL": way.url})
    app.wait_for("plain", timeout=200)
    assert len(app.records("member")) < 200
    if to_the_end:
        way.resume()
        app.wait_for("joined", timeout=100)
        assert len(app.records("member")) == members


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["own backend", "missing right"])
def test_an_outage_that_the_heartbeat_does_not_meet_is_logged_too(app, own_redis, proxy, trouble):
    app.write("""
        import os, jobs, ledger
        from dramatiq.results import Results
        from dramatiq.results.backends import RedisBackend

        jobs.configure(middleware=[Results(backend=RedisBackend(url=os.environ["RESULTS"]))])

        @jobs.actor(store_results=True, idempotency_key="{number}")
        def stored(number): ...
    """)
    results, admin = proxy(own_redis.url), redis.Redis.from_url(own_redis.url)
    worker = app.worker(env={"JOBS_REDIS_URL": own_redis.url, "RESULTS": results.url})
    if trouble == "own backend":
        results.refuse()
    else:
        admin.execute_command("ACL", "SETUSER", "default", "resetkeys", f"~{app.namespace}:[^i]*")
    app.configure()
    jobs.send("stored", [1])
    worker.wait_for_log("guarded jobs wait")
    results.resume()
    admin.execute_command("ACL", "SETUSER", "default", "allkeys")
    worker.wait_for_log("Redis is back.")
    wait_until(lambda: admin.keys("*idempotency:stored:1"))
    admin.close()
    assert worker.log.count("WARNING") == 1
