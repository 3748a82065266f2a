"""What only the harness does. None of this starts a server."""

import asyncio
import importlib
import os
import subprocess
import sys
import textwrap
import threading
import time
import uuid
from datetime import UTC, datetime, timedelta

import dramatiq
import pytest

import jobs
from jobs.testing import Harness


@pytest.fixture
def harness():
    with Harness() as harness:
        yield harness
    importlib.import_module("jobs.app.runtime").reset()


@pytest.fixture
def seen():
    return []


def test_sent_jobs_are_seen_with_their_types_and_run_only_at_a_drain(harness, seen):
    @jobs.actor(queue_name="emails")
    def greet(id: uuid.UUID, *, loud: bool = False):
        seen.append(threading.current_thread())
        return "hi"

    id = uuid.uuid4()
    message = greet.send(id, loud=True)
    jobs.send("elsewhere", [1], queue_name="other", delay="2h")
    first, second = harness.sent()
    assert (first.id, first.queue_name, first.args, first.kwargs) == (
        message.message_id, "emails", (id,), {"loud": True},
    )  # fmt: skip
    assert (second.actor_name, second.delay) == ("elsewhere", timedelta(hours=2))
    assert (harness.sent(greet), seen) == ([first], [])
    harness.clear()
    assert [(run.outcome, run.result) for run in harness.run_all().runs] == [("succeeded", "hi")]
    assert (harness.sent(), seen) == ([], [threading.current_thread()])


def test_published_events_are_seen_even_with_no_subscriber(harness):
    jobs.publish("orders.created", {"id": 7}, attributes={"region": "US"})
    jobs.publish("users.created", None, delay="1h")
    assert [event.topic for event in harness.published()] == ["orders.created", "users.created"]
    assert [(event.body, event.attributes) for event in harness.published("orders.*")] == [
        ({"id": 7}, {"region": "US"})
    ]
    assert harness.sent() == []


def test_time_moves_only_when_told_and_a_job_is_due_to_the_microsecond(harness):
    remind = jobs.actor(lambda: None, actor_name="remind")
    start = harness.now
    remind.with_options(delay="300ms").send()
    remind.with_options(at=start + timedelta(days=300)).send()
    harness.advance("100ms")
    assert harness.drain().runs == []
    harness.advance("200ms")
    assert harness.drain().succeeded == 1
    assert harness.run_for(timedelta(days=299)).succeeded == 0
    assert harness.run_all().succeeded == 1
    assert harness.now - start == timedelta(days=300)


def test_a_failure_is_retried_or_raised_in_the_test(harness):
    @jobs.actor
    def charge():
        if jobs.current().attempt < 3:
            raise TimeoutError("gateway")

    charge.send()
    drained = harness.drain()
    assert (drained.retried, [type(error) for error in drained.errors]) == (1, [TimeoutError])
    harness.advance("1m")
    with pytest.raises(TimeoutError, match="gateway") as raised:
        harness.drain(raise_errors=True)
    assert raised.traceback[-1].name == "charge"
    assert harness.run_all().succeeded == 1
    assert len(harness.sent()) == 1


def test_raise_errors_names_a_death_without_an_exception_and_lets_a_retry_pass(harness):
    @jobs.actor
    def later(n: int):
        raise jobs.Retry(delay="1h")

    harness.raise_errors = True
    later.send(1)
    assert harness.drain().retried == 1
    later.broker.enqueue(dramatiq.Message("default", "later", ("x",), {}, {}))
    with pytest.raises(jobs.Error, match="later is dead as schema"):
        harness.drain()


def test_pytest_fail_in_a_job_reaches_the_test(harness):
    jobs.actor(lambda: pytest.fail("not this"), actor_name="never").send()
    with pytest.raises(pytest.fail.Exception, match="not this"):
        harness.drain()


def test_ctrl_c_in_a_middleware_reaches_the_test(harness):
    class Interrupted(dramatiq.Middleware):
        def before_process_message(self, broker, message):
            raise KeyboardInterrupt

    jobs.configure(middleware=[Interrupted()])
    jobs.actor(lambda: None, actor_name="ping").send()
    with pytest.raises(KeyboardInterrupt):
        harness.drain()


def test_delivering_twice_exposes_a_job_that_is_not_idempotent(harness, seen):
    jobs.actor(lambda: seen.append("naive"), actor_name="naive").send()
    jobs.actor(lambda n: seen.append("keyed"), actor_name="keyed", idempotency_key="{n}").send(1)
    drained = harness.drain(twice=True)
    assert seen == ["naive", "naive", "keyed"]
    assert (drained.succeeded, drained.skipped) == (3, 1)


def test_delivering_twice_keeps_order_and_covers_events_batches_and_chains(harness, seen):
    @jobs.actor(order_by="{key}", queue_name="ledger")
    def post(key, n):
        if (n, jobs.current().attempt) == (0, 1):
            raise ValueError
        seen.append(n)

    harness.twice = True
    for n in range(3):
        post.send("a", n)
    harness.run_all()
    assert seen == [0, 0, 1, 1, 2, 2]

    seen.clear()
    for group in ("x", "y"):
        jobs.subscriber("t", group=group, actor_name=group)(lambda event: seen.append(event.body))
    jobs.publish("t", "event")
    batch = jobs.aggregator(lambda items: seen.append(items), actor_name="batch")
    batch.send(1)
    batch.send(item=2)
    harness.drain()
    assert seen == ["event"] * 4 + [[1, 2]] * 2

    link = jobs.actor(lambda n: n and link.send(n - 1) and None, actor_name="link")
    link.send(9)
    assert harness.drain().succeeded == 2 * 10 + sum(range(10))  # Each repeat starts one more chain.


def test_redis_follows_the_clock(harness, seen):
    keyed = jobs.actor(
        lambda n: seen.append(n), actor_name="keyed", idempotency_key="{n}", idempotency_ttl="1h"
    )
    for wait in ("0s", "59m", "2m"):
        harness.advance(wait)
        keyed.send(1)
        harness.drain()
    assert seen == [1, 1]

    limited = jobs.actor(lambda: None, actor_name="limited", rate_limit="1/m")
    for _ in range(5):
        limited.send()
    assert [harness.drain().succeeded, harness.run_for("150s").succeeded] == [1, 2]


def test_cron_ticks_only_when_asked_and_keeps_no_run_going(harness, seen):
    jobs.actor(lambda: seen.append(harness.now), actor_name="nightly", cron="30 2 * * *")
    assert harness.run_for("48h").runs == []
    harness.cron = True
    assert harness.run_for("72h").succeeded == 3
    assert [(each.hour, each.minute, each.second) for each in seen] == [(2, 30, 0)] * 3
    assert harness.run_all().runs == []


def test_ages_follow_the_clock_for_dramatiq_actors_too(harness):
    fresh = dramatiq.actor(lambda: None, actor_name="fresh", max_age=60_000)
    fresh.send()
    harness.advance("1h")
    fresh.send()
    assert [(run.outcome, run.reason) for run in harness.drain().runs] == [
        ("dead", "expired"),
        ("succeeded", ""),
    ]


def test_urgent_jobs_go_first_and_queues_can_be_drained_alone(harness, seen):
    note = jobs.actor(lambda n: seen.append(n), actor_name="note")
    jobs.actor(lambda: seen.append("other"), actor_name="other", queue_name="other").send()
    note.send(1)
    note.with_options(priority=-1).send(2)
    harness.drain(queues="default")
    assert seen == [2, 1]


def test_a_job_that_never_ends_its_chain_is_named(harness):
    again = jobs.actor(lambda: again.send(), actor_name="again")
    again.send()
    harness.limit = 50
    with pytest.raises(jobs.Error, match="after 50 deliveries, the last of again"):
        harness.drain()


def test_it_works_inside_a_running_loop_and_with_gather_inside_a_job(harness):
    @jobs.actor
    async def double(n: int) -> int:
        return 2 * n

    @jobs.actor
    def total():
        return sum(jobs.gather([double.message(1), double.message(2)], timeout="1s")), jobs.current().attempt

    async def test():
        await total.asend()
        return harness.drain(raise_errors=True).runs[-1].result

    assert asyncio.run(test()) == (6, 1)


def test_configure_inside_a_test_stays_in_memory(harness):
    ping = jobs.actor(lambda: None, actor_name="ping")
    backend = ping.broker.backend
    jobs.configure(send_timeout="1s")
    assert ping.broker.backend is backend
    ping.send()
    assert harness.drain().succeeded == 1


def test_each_harness_starts_afresh_and_leaves_nothing_behind():
    keyed = jobs.actor(lambda n: None, actor_name="keyed", idempotency_key="{n}")
    real, start = keyed.broker.backend, datetime(2030, 1, 1, tzinfo=UTC)
    for _ in range(2):
        with Harness(now=start) as harness:
            keyed.send(1)
            assert (harness.now, harness.drain().succeeded) == (start, 1)
            keyed.send(2)
            with pytest.raises(jobs.ConfigError, match="open already"), Harness():
                pass
    assert keyed.broker.backend is real
    assert dramatiq.message.time is time
    with pytest.raises(jobs.ConfigError, match="not open"):
        harness.drain()
    importlib.import_module("jobs.app.runtime").reset()


def run_python(tmp_path, source, *args):
    (tmp_path / "test_mine.py").write_text(textwrap.dedent(source))
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        [sys.executable, *args], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_fixture_loads_nothing_until_it_is_used_and_plain_jobs_need_no_extra(tmp_path):
    source = """
        import sys
        import pytest

        assert not {"dramatiq", "pika", "redis"} & set(sys.modules)
        sys.modules["fakeredis"] = None
        import jobs

        def test_plain(jobs_harness):
            jobs.actor(lambda: None, actor_name="plain").send()
            assert jobs_harness.drain(twice=True).succeeded == 2

        def test_guarded(jobs_harness):
            jobs.actor(lambda n: None, actor_name="keyed", idempotency_key="{n}").send(1)
            with pytest.raises(jobs.ConfigError, match="keyed: This needs Redis.*extra 'testing'"):
                jobs_harness.drain()
    """
    assert "2 passed" in run_python(tmp_path, source, "-m", "pytest", "-p", "jobs.testing.plugin")


def test_it_works_from_unittest(tmp_path):
    source = """
        import unittest
        import jobs

        @jobs.actor
        def ping(): ...

        class Mine(unittest.TestCase):
            def setUp(self):
                self.harness = self.enterContext(jobs.testing.Harness())

            def test_ping(self):
                ping.send()
                self.assertEqual(self.harness.drain().succeeded, 1)
    """
    assert "Ran 1 test" in run_python(tmp_path, source, "-m", "unittest")
