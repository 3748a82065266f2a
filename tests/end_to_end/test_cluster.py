"""Workers on a cluster of three nodes."""

import json
import signal

import pytest

import jobs
from benchmarks import ROOT
from benchmarks.faults.rig import CONFIG
from jobs.dev.servers import ADVANCED_CONFIG, Cluster
from support import wait_until

TASKS = """
    import os, time
    import jobs, ledger

    @jobs.actor
    def gated(number):
        ledger.record("started", number=number)
        while not os.path.exists("open"):
            time.sleep(0.02)
        ledger.record("finished", number=number)

    @jobs.actor
    def note(number):
        ledger.record("noted", number=number)
"""


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path / "cluster", config=CONFIG).start()
    yield cluster
    cluster.kill()


def member(cluster, queue, state):
    answer = cluster.nodes[0].ctl("quorum_status", queue, "--formatter=json", program="rabbitmq-queues")
    names = [each["Node Name"] for each in json.loads(answer) if each["Raft State"] == state]
    return next((node for node in reversed(cluster.nodes) if node.node in names), None)


def windows(cluster):
    consumers = json.loads(cluster.nodes[0].ctl("list_consumers", "--formatter=json"))
    return [each["prefetch_count"] for each in consumers if each["queue_name"] == "own.default"]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_jobs_return_when_a_worker_that_had_stopped_taking_more_dies_with_its_node(
    cluster, make_app, redis_url
):
    app = make_app(cluster.nodes[0].url, redis_url)
    app.write(TASKS)
    gated = app.load().gated
    with jobs.bulk():
        for number in range(6):
            gated.send(number)
    node = wait_until(lambda: member(cluster, "own.default", "follower"))
    worker = app.worker("--threads", "2", "--grace", "1h", env={"JOBS_BROKER_URL": node.url})
    app.wait_for("started", 2)
    assert 2 in windows(cluster)
    worker.signal(signal.SIGTERM)
    wait_until(lambda: 2 not in windows(cluster))

    node.kill()
    worker.kill()
    node.start()

    (app.directory / "open").touch()
    app.worker()
    assert {record["number"] for record in app.wait_for("finished", 6)} == set(range(6))


@pytest.mark.long
@pytest.mark.timeout(300)
def test_with_the_documented_setting_delayed_jobs_soon_get_past_a_crash(cluster, make_app, redis_url):
    assert ADVANCED_CONFIG in (ROOT / "docs" / "guarantees.md").read_text()
    app = make_app(cluster.nodes[0].url, redis_url)
    app.write(TASKS)
    app.worker(env={"JOBS_BROKER_URL": f"{cluster.nodes[2].url},{cluster.nodes[1].url}"})
    victim = wait_until(lambda: member(cluster, "own.default", "leader"))
    survivor = next(node for node in cluster.nodes if node is not victim)
    note = app.load(broker_url=survivor.url).note  # So that the survivor leads the delay queues.
    note.with_options(delay="1s").send(-1)
    with jobs.bulk():
        for number in range(400):
            note.with_options(delay=f"{1_000 + 10 * number}ms").send(number)
    app.wait_for("noted", 20)

    victim.kill()
    victim.start()

    wait_until(lambda: len({record["number"] for record in app.records("noted")}) == 401, timeout=90)
