import pytest

import jobs
from support import wait_until
from support.cleaning import clean_redis

CRASHING = """
    import os, pathlib, signal
    import jobs, ledger
    from jobs import FanOutReport
    from jobs.redis.fan_in import FanInState

    def die_once():
        if not pathlib.Path("died").exists():
            pathlib.Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    if os.environ.get("DIE") == "counted":
        read = FanInState.callback
        FanInState.callback = lambda self: die_once() or read(self)
    elif os.environ.get("DIE") == "sent":
        close = FanInState.close
        FanInState.close = lambda self, seconds: die_once() or close(self, seconds)

    @jobs.actor(max_retries=0, idempotency_key="{n}")
    def member(n: int):
        return 6 // n

    @jobs.actor(queue_name="after")
    def done(report: FanOutReport):
        ledger.record("done", results=report.results(), failed=report.failed)
"""


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["counted", "sent"])
@pytest.mark.parametrize(("n", "result"), [(2, 3), (0, None)])
def test_the_callback_runs_once_after_a_crash_at_the_worst_moment(app, moment, n, result):
    app.write(CRASHING)
    worker = app.worker("--queues", "default", env={"DIE": moment})
    tasks = app.load()
    sent = jobs.fan_out([tasks.member.message(n)], then=tasks.done)
    store = tasks.done.broker.store
    wait_until(lambda: store.client.hexists(store.key("fan-out", "state", sent.id), "closed"), 60)
    assert (app.directory / "died").exists()
    assert app.depth("after") == (2 if moment == "sent" else 1)
    worker.stop()
    worker = app.worker("--threads", "1")
    app.wait_for("done")
    wait_until(lambda: app.depth("after") == 0)
    worker.stop()
    assert [(each["results"], each["failed"]) for each in app.records("done")] == [([result], int(not n))]


@pytest.mark.slow
def test_with_a_database_a_flushed_redis_strands_no_fan_out_and_one_open_in_redis_finishes(database_app):
    app = database_app
    app.write("""
        import os, time
        import jobs, ledger

        @jobs.actor(max_retries=0)
        def member(n: int, gate: str = "."):
            ledger.record("member", n=n)
            while not os.path.exists(gate):
                time.sleep(0.01)
            return 6 // n

        @jobs.actor
        def done(name: str, report: jobs.FanOutReport):
            ledger.record(name, results=report.results(), dead=[(m.index, m.reason) for m in report.dead])
    """)
    tasks = app.load(database_url=None)
    member, done = tasks.member.message, tasks.done.message
    jobs.fan_out([member(2), member(3)], then=done("earlier"), key="earlier")
    app.configure()
    app.worker()
    assert app.wait_for("earlier")[0]["results"] == [3, 2]
    assert jobs.FanOut("earlier").results() == [3, 2]

    members = [member(1), member(0), member(6) | member(), member(6, "gate")]
    sent = jobs.fan_out(members, on_failure=done("later"), key="later")
    wait_until(lambda: sent.progress().pending == 1)
    clean_redis(app.redis_url, app.namespace)
    jobs.fan_out(members, on_failure=done("later"), key="later")
    app.wait_for("member", 2, n=0)
    assert (sent.progress().succeeded, sent.progress().failed) == (2, 1)
    (app.directory / "gate").touch()
    report = app.wait_for("later")[0]
    assert (report["results"], report["dead"]) == ([6, None, 6, 1], [[1, "error"]])


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("store", ["redis", "postgresql"])
def test_100_000_members_with_a_worker_killed_on_the_way(app, request, store):
    if store == "postgresql":
        app.env["JOBS_DATABASE_URL"] = request.getfixturevalue("postgres_url")
    app.write("""
        import jobs, ledger
        from jobs import FanOutReport

        @jobs.actor
        def member(n: int):
            if n % 25_000 == 7:
                raise jobs.Reject("no")
            return n

        @jobs.actor
        def done(report: FanOutReport):
            right = sum(result == index for index, result in enumerate(report.results()))
            ledger.record("done", succeeded=report.succeeded, right=right, dead=[m.index for m in report.dead])
    """)
    doomed, _ = app.worker(), app.worker()
    tasks = app.load()
    sent = jobs.fan_out(map(tasks.member.message, range(100_000)), then=tasks.done)
    assert sent.progress().pending
    doomed.kill()
    app.worker()
    (done,) = app.wait_for("done", timeout=500)
    assert (done["succeeded"], done["right"]) == (99_996, 99_996)
    assert done["dead"] == [7, 25_007, 50_007, 75_007]
