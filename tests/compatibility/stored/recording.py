"""Has a release use every feature that stores something, and takes what it leaves behind."""

import json
import time

from compatibility.stored import broker, keys, tables

from support import wait_until
from support.letters import dead_letters
from support.projects import shell

START = """
from datetime import UTC
import jobs
from jobs.contrib.sqlalchemy import add_tables
from tasks import *

add_tables(sqlalchemy.MetaData()).create_all(engine)
ids, US = {}, {"region": "US"}

def send(actor, name, *args, **options):
    ids[name] = actor.with_options(**options).send(name, *args).message_id
"""
FOR_THE_WORKER = """
ids["result"] = double.send(21).message_id
send(retried, "retried")
send(fragile, "dead")
send(once, "first of its key", "used")
send(credit, "first credit", "used")
send(hourly, "first of the hour", "used")
send(one_at_a_time, "holds the slot", "used", 3600)
send(leased, "holds the key", "used", 3600)
send(long_breaker, "opens the long breaker", "used")
jobs.publish("orders.retried", "retried event", attributes=US)
ids["dead event"] = jobs.publish("orders.fragile", "dead event", attributes=US).id
jobs.publish("nobody.listens")
ids["finished fan-out"] = jobs.fan_out([double.message(1), double.message(2)]).id
members = [double.message(1), fragile.message("dead member"), double_later.message(3)]
ids["open fan-out"] = jobs.fan_out(members, then=sum_up.message("fan-out")).id
"""
TO_BE_HELD = """
send(short_breaker, "behind a breaker")
send(each_second, "first of the second")
send(each_second, "waits for its turn")
send(hourly, "waits for an hour", "used")
send(ordered, "held", "ada", "3s")
send(ordered, "behind the held one", "ada")
"""
WITH_NO_WORKER = """
send(plain, "queued é")
send(plain, "urgent", priority=-1)
send(plain, "delayed", delay="875ms")
send(plain, "delayed for a month", delay="30d")
send(typed, "typed", Order(UUID(int=7), Decimal("19.90"), datetime(2020, 1, 2, tzinfo=UTC), b"\\xff"))
send(ordered, "last in line", "ada")
send(tracked, "tracked")
send(tracked, "with a used key", idempotency_key="own")
send(tracked, "cancelled")
jobs.cancel(ids["cancelled"])
send(unique, "unique")
send(paused, "paused")
jobs.pause("paused")
batch.send("item")
(double.message(4) | collect.message("pipeline")).run()
jobs.publish("orders.created", "event", attributes=US)
jobs.publish("orders.created", "delayed event", attributes=US, delay="875ms")
for number in (1, 2):
    jobs.publish("payments.made", f"payment {number}", key="bob")

jobs.configure(outbox=engine)
with engine.begin():
    send(plain, "outbox")
    send(plain, "outbox urgent", priority=-1)
    send(plain, "outbox delayed", delay="3s")
    for number in (1, 2):
        send(ordered, f"outbox ordered {number}", "eve")
    jobs.publish("orders.created", "outbox event", attributes=US)
    jobs.publish("orders.created", "outbox delayed event", attributes=US, delay="3s")
result = ids
"""
SERVED = "default,ledger,group:billing,group:audit"


def record(release, app, rabbitmq):
    release.copy_program(app)
    app.cli("declare", "tasks", check=True)
    queues = [queue["name"] for queue in broker.topology(rabbitmq, app.namespace)["queues"]]
    ladder = [name for name in queues if ":delay." in name]
    with shell(app, START) as run, broker.catching(app, ladder) as catch, keys.connect(app) as client:

        def wait_for_delayed(*names):
            wait_until(lambda: all(name in json.dumps(catch()) for name in names), message=f"none of {names}")

        worker = app.worker("--queues", SERVED, env={"BROKEN": 1})
        run("send(crashing, 'quarantined')")
        wait_for_delayed("quarantined")
        run("send(tracked, 'first with its own key', idempotency_key='own')" + FOR_THE_WORKER)
        app.publish_raw("default", "not a job")
        for name in ("first with its own key", "first of its key", "first credit", "first of the hour"):
            app.wait_for("ran", name=name)
        app.wait_for("started", 2)
        dead_letters(app, 4)
        dead_letters(app, 1, "group:billing")
        wait_until(lambda: client.hget(f"{app.namespace}:totals", "dead default") == "4")
        wait_until(lambda: app.depth("later") > 1, message="no tick joined the fan-out's member")
        app.cli("status", check=True)
        run("send(short_breaker, 'opens the short breaker')")
        wait_until(lambda: app.depth("default:dead") > 4)
        run(TO_BE_HELD)
        wait_for_delayed("retried event", "behind a breaker", "waits for its turn", "waits for an hour")
        wait_until(lambda: client.keys(f"{app.namespace}:hold:*"))
        worker.kill()
        _wait_for_no_consumers(app, [name for name in queues if name not in ladder])
        ids = run(WITH_NO_WORKER)
        wait_for_delayed("delayed event")
        save(release, app, "core", ids, [name for name in queues if name not in ladder], catch())
    release.write("topology", broker.topology(rabbitmq, app.namespace))


def _wait_for_no_consumers(app, queues):
    """By then, what a killed worker held is back in its queues."""
    with app.channel() as channel:
        wait_until(
            lambda: not any(channel.queue_declare(q, passive=True).method.consumer_count for q in queues)
        )


def save(release, app, part, ids, queues, delayed):
    (release.folder / part).mkdir(exist_ok=True)
    with keys.connect(app) as client, app.channel() as channel:
        release.write(f"{part}/redis", keys.take(client, f"{app.namespace}:*"))
        release.write(f"{part}/notes", {"recorded_at": int(time.time()) + 1, "ids": ids})
        release.write(f"{part}/messages", broker.take(channel, queues) | delayed)
    release.write(f"{part}/tables", tables.take(app.directory / "shop.sqlite3"))
