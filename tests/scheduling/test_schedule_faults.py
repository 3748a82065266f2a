"""Ticks whose sender dies, whose broker is away, or that no worker is there for."""

from collections import Counter
from datetime import UTC, datetime

import pytest
from cryptography.fernet import Fernet

import jobs
from jobs import inspection
from jobs.database.schedules import find
from support import wait_until

pytestmark = pytest.mark.slow

ERA = 3650 * 86400
TASKS = """
    import os, signal
    import dramatiq, jobs, ledger

    def die_once(name):
        try:
            os.mkdir(name)
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)

    class Deaths(dramatiq.Middleware):
        def before_enqueue(self, broker, message, delay):
            if message.args == (-1,):
                die_once("claimed")

        def after_enqueue(self, broker, message, delay):
            if message.args == (-2,):
                die_once("confirmed")

    jobs.configure(middleware=[Deaths()])

    @jobs.actor(queue_name="digests")
    def digest(tenant: int):
        ledger.record("ran", tenant=tenant)

    @jobs.actor
    def other(): ...
"""


def all_sent():
    return all(each.next_run > datetime.now(UTC) for each in jobs.schedules())


@pytest.mark.timeout(300)
def test_each_schedule_fires_once_though_its_senders_are_killed(database_app, rewind):
    app, tenants = database_app, range(-2, 298)
    app.write(TASKS)
    tasks = app.load()
    for tenant in tenants:
        jobs.schedule(f"digest {tenant}", tasks.digest.message(tenant), every=f"{ERA}s")
    rewind(ERA)
    app.worker("--processes", "2", "--queues", "default", wait=False)
    wait_until(all_sent, 90, interval=0.3)
    assert (app.directory / "claimed").exists() and (app.directory / "confirmed").exists()
    copies = app.depth("digests")
    assert copies > len(tenants)

    app.worker("--queues", "digests")
    app.wait_for("ran", len(tenants))
    wait_until(lambda: sum(finished("digests")) >= copies, 60, interval=0.3)
    assert Counter(run["tenant"] for run in app.records("ran")) == Counter(tenants)


def finished(queue):
    outcomes = inspection.snapshot(queue).queues[0].outcomes
    return [count for kind, count in outcomes.items() if kind != "deferred"]


def test_a_tick_waits_for_the_broker(app, postgres_url, proxy, rewind):
    app.env["JOBS_DATABASE_URL"] = postgres_url
    app.write(TASKS)
    line = proxy(app.broker_url)
    worker = app.worker(env={"JOBS_BROKER_URL": line.url, "JOBS_SEND_TIMEOUT": "2s"})
    jobs.schedule("digest", app.load().digest.message(1), every=f"{ERA}s")
    line.refuse()
    line.cut()
    rewind(ERA)
    worker.wait_for_log("Schedules wait.")
    assert not all_sent()
    line.resume()
    app.wait_for("ran", timeout=60)
    wait_until(all_sent)
    assert jobs.schedules()[0].error is None


def test_the_autoscaler_starts_a_worker_for_a_tick(app, postgres_url, rewind):
    app.env["JOBS_DATABASE_URL"] = postgres_url
    app.write(TASKS)
    jobs.schedule("digest", app.load().digest.message(1), every=f"{ERA}s")
    autoscaler = app.start_cli("autoscale", "tasks", "--target=local", "--interval=200ms", "--cooldown=2s")
    autoscaler.wait_for_log("Keeping 0 workers")
    rewind(ERA)
    app.wait_for("ran", timeout=60)
    autoscaler.wait_for_log("Scaled from 1 to 0")


def test_a_refused_tick_tells_no_private_value(database_app, rewind):
    app, key = database_app, Fernet.generate_key().decode()
    app.env["JOBS_ENCRYPTION_KEYS"] = key
    app.write("""
        import dramatiq, jobs

        class Refuse(dramatiq.Middleware):
            def before_enqueue(self, broker, message, delay):
                raise dramatiq.middleware.MiddlewareError(*message.args[:2])

        jobs.configure(middleware=[Refuse()])

        @jobs.actor(sensitive=["card"])
        def charge(note, card, padding): ...
    """)
    charge = app.load(encryption_keys=key).charge
    jobs.schedule("refused", charge.message("private", "4242-secret", "x" * 60_000), every="3650d")
    worker = app.worker()
    rewind(3650 * 86400)
    assert wait_until(lambda: jobs.schedules()[0].error) == "MiddlewareError: ('private', '[hidden]')"
    assert "cannot be sent" in worker.log and "secret" not in worker.log
    assert "private" not in find(charge.broker.database, "refused").error
