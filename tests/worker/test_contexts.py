"""What a job sets in its context ends with it, in a worker and in the test kit alike."""

import pytest
import redis

from support.projects import django_project

TASKS = """
import contextvars
import dramatiq, jobs, ledger
from django.core.cache import cache
from django.utils import timezone, translation

tenant = contextvars.ContextVar("tenant", default="nobody")
booted = contextvars.ContextVar("booted", default=False)

class Boot(dramatiq.Middleware):
    def after_worker_thread_boot(self, broker, thread):
        booted.set(True)

dramatiq.get_broker().add_middleware(Boot())

def look_and_set(tag):
    seen = [tenant.get(), translation.get_language(), timezone.get_current_timezone_name()]
    ledger.record(tag, seen=seen, booted=booted.get())
    tenant.set("acme")
    booted.set(False)
    translation.activate("de")
    timezone.activate("Asia/Tokyo")

def look_and_fail(tags):
    look_and_set(tags[0])
    if len(tags) > 1:
        raise ValueError("Each half is then tried.")

@jobs.actor
def thread(tag):
    look_and_set(tag)

@jobs.actor
async def task(tag):
    look_and_set(tag)

@jobs.aggregator(size=2, wait="10m")
def batch(tags):
    look_and_fail(tags)

@jobs.aggregator(size=2, wait="10m")
async def async_batch(tags):
    look_and_fail(tags)

@jobs.actor
def cached(tag):
    cache.get("key")
    ledger.record(tag)

@jobs.actor(order_by="{tag}", queue_name="in_turn")
async def async_cached(tag):
    await cache.aget("key")
    ledger.record(tag)
"""
START = "import django, jobs, jobs.testing; django.setup(); from shop import tasks\n"
CALLS = {"thread": 2, "task": 2, "batch": 3, "async_batch": 3}
DEFAULTS = ["nobody", "en-us", "UTC"]


@pytest.fixture(scope="module")
def site(module_app):
    caches = {
        "default": {
            "BACKEND": "django.core.cache.backends.redis.RedisCache",
            "LOCATION": module_app.redis_url,
        }
    }
    django_project(module_app, TASKS, TIME_ZONE="UTC", CACHES=caches)
    module_app.worker("--threads", "1", modules=["shop.tasks"])
    sends = f"[getattr(tasks, name).send(where + name) for name in {list(CALLS)} * 2]"
    module_app.run(
        f"{START}where = 'worker '; {sends}\n"
        f"with jobs.testing.Harness() as harness: where = 'kit '; {sends}; harness.drain()"
    )
    return module_app


@pytest.mark.parametrize("where", ["worker", "kit"])
@pytest.mark.parametrize("name", CALLS)
def test_the_next_job_sees_the_defaults(site, where, name):
    assert [each["seen"] for each in site.wait_for(f"{where} {name}", CALLS[name])] == [DEFAULTS] * CALLS[
        name
    ]


def test_every_job_on_a_thread_sees_what_its_boot_hooks_set(site):
    assert [each["booted"] for each in site.wait_for("worker thread", 2)] == [True, True]


def test_jobs_reuse_django_s_cache_connections(site):
    with redis.Redis.from_url(site.redis_url) as server:
        before = server.info()["total_connections_received"]
        site.run(f"{START}for _ in range(50): tasks.cached.send('cached'); tasks.async_cached.send('cached')")
        site.wait_for("cached", 100)
        assert server.info()["total_connections_received"] - before < 20
