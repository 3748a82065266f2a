"""The recipe of docs/regions.md, on two brokers that reach each other through proxies."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from jobs.dev.servers import RabbitMQ
from support import wait_until

(RECIPE,) = re.findall(r"```sh\n(.*?)```", (Path(__file__).parents[2] / "docs/regions.md").read_text(), re.S)
TASKS = """
    import jobs, ledger

    @jobs.subscriber("orders.*", group="billing", where={"kind": ["sale"]}, ordered=True, partitions=1)
    def bill(event):
        ledger.record("billed", body=event.body)

    @jobs.actor
    def work():
        ledger.record("worked")
"""


@pytest.fixture
def brokers(tmp_path):
    with ExitStack() as stack:
        nodes = [
            RabbitMQ(tmp_path / name, plugins=["rabbitmq_federation"], config=[f"cluster_name = {name}"])
            for name in ("eu", "us")
        ]
        for node in nodes:
            stack.callback(node.kill)
            node.start(wait=False)
        yield [node.start() for node in nodes]


def federate(node, other_url):
    old = "rabbitmq-server-3" in node.prefix.name
    recipe = RECIPE.replace('"queue-type": "quorum",', "") if old else RECIPE
    environment = node.process_options()["env"] | {"OTHER_URL": other_url}
    subprocess.run(["sh", "-ec", recipe], env=environment, stdin=subprocess.DEVNULL, check=True)


def publish(app, *bodies, delay=None):
    app.run(f"""
        import jobs
        for body in {bodies!r}:
            jobs.publish("orders.created", "unwanted", attributes={{"kind": "test"}}, delay={delay!r})
            jobs.publish("orders.created", body, attributes={{"kind": "sale"}}, delay={delay!r})
    """)


def billed(app, last):
    app.wait_for("billed", body=last, timeout=60)
    return [record["body"] for record in app.records("billed")]


@pytest.mark.long
@pytest.mark.timeout(300)
def test_events_cross_once_and_catch_up_while_jobs_stay_local(brokers, proxy, own_redis, make_app):
    eu, us = (
        make_app(node.url, f"{own_redis.url[:-1]}{index}", "jobs") for index, node in enumerate(brokers)
    )
    links = [proxy(node.url) for node in reversed(brokers)]
    for app in (eu, us):
        app.write(TASKS)
        app.worker()
    with ThreadPoolExecutor() as pool:
        list(pool.map(federate, brokers, [link.url for link in links]))
    for node in brokers:
        wait_until(
            lambda: node.ctl("federation_status", "--formatter", "json").count('"running"') == 2,  # noqa: B023
            60,
        )

    eu.run("import tasks; tasks.work.send()")
    publish(eu, "from eu")
    billed(us, "from eu")
    publish(us, "from us")
    billed(eu, "from us")
    publish(eu, "delayed", delay="125ms")
    assert billed(eu, "delayed") == billed(us, "delayed") == ["from eu", "from us", "delayed"]

    for link in links:
        link.refuse()
    publish(eu, *range(50))
    assert billed(eu, 49)[3:] == list(range(50))
    assert not us.records("billed", body=0)
    for link in links:
        link.resume()
    billed(us, 49)

    brokers[1].stop()
    publish(eu, "while us was down")
    brokers[1].start()
    everything = ["from eu", "from us", "delayed", *range(50), "while us was down"]
    assert list(dict.fromkeys(billed(us, everything[-1]))) == everything  # A broken link may repeat some.
    publish(us, "last")  # An event that had looped back would be ahead of it.
    assert billed(eu, "last") == [*everything, "last"]
    assert (len(eu.records("worked")), us.records("worked")) == (1, [])
