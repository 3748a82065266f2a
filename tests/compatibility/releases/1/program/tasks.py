"""An application that uses every feature that stores something. With BROKEN set, its dependencies are down."""

import os
import sys
import time
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import ledger
import sqlalchemy
from dramatiq.middleware import CurrentMessage

import jobs
from jobs.contrib.sqlalchemy import first_time

BROKEN = "BROKEN" in os.environ
engine = sqlalchemy.create_engine(os.environ.get("SHOP_DATABASE", "sqlite:///shop.sqlite3"))
jobs.queue("ledger", partitions=2)
jobs.queue("later", max_length=1000, send_rate="1000/s")


@dataclass
class Order:
    id: UUID
    total: Decimal
    at: datetime
    note: bytes


def code():
    """The folders that this process has loaded the package from."""
    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] == "jobs"]
    return sorted({str(Path(each.__file__).parents[_depth(each)]) for each in modules if each.__file__})


def _depth(module):
    return module.__name__.count(".") + hasattr(module, "__path__")


def ran(name, **fields):
    ledger.record("ran", name=name, attempt=jobs.current().attempt, code=code(), **fields)


def fail_once(name, delay):
    if jobs.current().attempt == 1:
        ledger.record("failed", name=name, code=code())
        raise jobs.Retry(delay=delay)


def call_dependency():
    if BROKEN:
        raise OSError("It is down.")


@jobs.actor
def plain(name: str):
    ran(name)


@jobs.actor
def typed(name: str, order: Order):
    ran(name, order=repr(order))


@jobs.actor
def retried(name: str):
    fail_once(name, "500ms")
    ran(name)


@jobs.actor(max_retries=0)
def fragile(name: str):
    call_dependency()
    ran(name)


@jobs.actor
def crashing(name: str):
    if BROKEN:
        os._exit(1)
    ran(name)


@jobs.actor(queue_name="ledger", order_by="{account}")
def ordered(name: str, account: str, wait: str = ""):
    if wait:
        fail_once(name, wait)
    ran(name, account=account)


@jobs.actor(store_results=True, track=True)
def double(number: int) -> int:
    jobs.current().progress(0.5, "Halfway")
    return 2 * number


@jobs.actor(queue_name="later")
def double_later(number: int) -> int:
    return 2 * number


@jobs.actor
def collect(name: str, value):
    ran(name, value=value)


@jobs.actor
def sum_up(name: str, report: jobs.FanOutReport):
    ran(name, results=report.results(), dead=[[each.index, each.reason] for each in report.dead])


@jobs.aggregator(wait="100ms")
def batch(names: list[str]):
    for name in names:
        ledger.record("ran", name=name)


@jobs.actor(track=True)
def tracked(name: str):
    ran(name)


@jobs.actor(queue_name="paused")
def paused(name: str):
    ran(name)


@jobs.actor(queue_name="later", cron="*/2 * * * * *")
def tick():
    ledger.record("tick", tick=CurrentMessage.get_current_message().options["cron_tick"])


@jobs.actor(idempotency_key="{key}", track=True)
def once(name: str, key: str):
    ran(name, key=key)


@jobs.actor(queue_name="later", unique="{name}")
def unique(name: str):
    ran(name)


@jobs.actor(rate_limit="1/s")
def each_second(name: str):
    ran(name)


@jobs.actor(rate_limit=jobs.Rate("1/h", per="{key}"), track=True)
def hourly(name: str, key: str):
    ran(name)


@jobs.actor(concurrency=jobs.Concurrency(1, per="{key}", lease="1h"), track=True)
def one_at_a_time(name: str, key: str, seconds: float = 0):
    started = time.time()
    ledger.record("started", name=name)
    time.sleep(seconds)
    ran(name, started=started)


@jobs.actor(idempotency_key="{key}", idempotency_lease="1h", track=True)
def leased(name: str, key: str, seconds: float = 0):
    ledger.record("started", name=name)
    time.sleep(seconds)
    ran(name)


@jobs.actor(breaker=jobs.Breaker(failures=1, cooldown="1s"), max_retries=0)
def short_breaker(name: str):
    call_dependency()
    ran(name)


@jobs.actor(breaker=jobs.Breaker(failures=1, cooldown="1h", per="{key}"), max_retries=0, track=True)
def long_breaker(name: str, key: str):
    call_dependency()
    ran(name)


@jobs.actor
def credit(name: str, key: str):
    with engine.begin() as connection:
        first = first_time(connection, key)
    ran(name, first=first)


@jobs.subscriber("orders.*", group="billing", where={"region": ["US"]}, max_retries=1, min_backoff="500ms")
def bill(event: jobs.Event[str]):
    if event.topic == "orders.retried":
        fail_once(event.body, "500ms")
    if event.topic == "orders.fragile" and BROKEN:
        raise jobs.Reject("It is down.")
    ran(event.body, attributes=event.attributes)


@jobs.subscriber("payments.#", group="audit", ordered=True, partitions=2)
def audit(event: jobs.Event[str]):
    ran(event.body, account=event.key)


@jobs.subscriber("cache.cleared", broadcast=True)
def forget(event: jobs.Event[str]):
    ran(event.body)
