"""What a new connection declares. Doing all bindings again kept ordered jobs waiting for tens of seconds."""

import pytest

from jobs.backends.rabbitmq.names import slot_of
from support import wait_until
from support.cleaning import management

pytestmark = pytest.mark.slow

TASKS = """
import jobs, ledger

jobs.queue("default", partitions=2)

@jobs.actor(order_by="{key}")
def post(key: str, number: int):
    ledger.record("done", number=number)
"""


@pytest.fixture
def wire(app, proxy):
    wire = proxy(app.broker_url)
    app.env["JOBS_BROKER_URL"] = wire.url
    app.write(TASKS)
    return wire


@pytest.mark.parametrize("side", ["sender", "worker"])
def test_queues_that_outlived_a_connection_are_not_bound_again(app, wire, shared_rabbitmq, side):
    post = app.load(broker_url=wire.url if side == "sender" else app.broker_url, send_timeout="60s").post
    app.worker(env={"JOBS_BROKER_URL": wire.url if side == "worker" else app.broker_url})
    post.send("a", 1)
    app.wait_for("done", number=1)
    unused = (slot_of("a") + 1) % 256
    queue, key = f"{app.namespace}.default:partition.{unused % 2}", f"default:slot.{unused}"

    def is_bound():
        return key in [
            each["routing_key"] for each in management(shared_rabbitmq, f"queues/%2F/{queue}/bindings")
        ]

    assert is_bound()
    with app.channel() as channel:
        channel.queue_unbind(queue, f"{app.namespace}.work", key)
    wire.cut()
    post.send("a", 2)
    app.wait_for("done", number=2)
    assert not is_bound()


def test_a_queue_that_went_with_the_connection_is_declared_again(app, wire):
    post = app.load(send_timeout="60s").post
    app.worker()
    post.send("a", 1)
    app.wait_for("done", number=1)
    wire.refuse()
    wait_until(lambda: not wire.connections)
    with app.channel() as channel:
        channel.queue_delete(f"{app.namespace}.default:partition.{slot_of('a') % 2}")
    wire.resume()
    post.send("a", 2)
    assert app.wait_for("done", number=2, timeout=60)
