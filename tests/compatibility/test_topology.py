"""Today's code declares what each release declared. The broker refuses a queue whose arguments have changed."""

import json

import pytest
from compatibility.release import RELEASES
from compatibility.stored import broker
from compatibility.stored.samples import NAMESPACE

import jobs

pytestmark = pytest.mark.slow


def lines(topology):
    return {
        f"{kind} {json.dumps(part, sort_keys=True)}" for kind, parts in topology.items() for part in parts
    }


def added(namespace):
    """The catalog's own exchange. A release reaches the same queue through the default one."""
    name, plain = f"{namespace}:catalog", {"arguments": {}}
    exchange = {"name": name, "type": "fanout", "durable": True, "auto_delete": False, "internal": False}
    binding = {"source": name, "destination": name, "destination_type": "queue", "routing_key": ""}
    return lines({"exchanges": [exchange | plain], "bindings": [binding | plain]})


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_the_same_exchanges_queues_and_bindings_are_declared(release, app, shared_rabbitmq):
    release.copy_program(app)
    app.cli("declare", "tasks", check=True)
    app.worker()  # Only a worker declares a broadcast.
    app.configure()
    jobs.publish(
        "orders.created", "delayed", delay="1h"
    )  # The way out for these is declared at its first use.

    recorded = {
        each.replace(f'"{NAMESPACE}', f'"{app.namespace}') for each in lines(release.read("topology"))
    }
    assert lines(broker.topology(shared_rabbitmq, app.namespace)) == recorded | added(app.namespace)
