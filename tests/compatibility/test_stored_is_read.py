"""Today's code shows what a release stored, before any worker has touched it."""

import json
import time

import pytest
from compatibility.stored import keys

import jobs
from support.dashboard import start_dashboard
from support.scraping import Scrape


@pytest.fixture(scope="module")
def tasks(stored):
    return stored.load()


@pytest.fixture(scope="module")
def dashboard(stored):
    return start_dashboard(stored)


@pytest.fixture(scope="module")
def status(stored):
    with keys.connect(stored) as client:  # The last heartbeat must outlast a slow start of the command.
        (last,) = client.zrange("stored:workers:seen", -1, -1)
        client.zadd("stored:workers:seen", {last: time.time() + 60})
    return json.loads(stored.cli("status", "--json", check=True).stdout)


def test_status_finds_the_queues_in_the_catalog(stored, status):
    queues = {queue["name"]: queue for queue in status["queues"]}
    assert set(queues) == {
        "default", "later", "ledger", "paused", "group:audit", "group:billing", "broadcast:forget",
    }  # fmt: skip
    assert queues["ledger"]["partitions"] == [3, 0]
    assert [name for name, queue in queues.items() if queue["paused"]] == ["paused"]
    assert queues["default"]["throttled"] >= 1
    assert status["delayed"] >= 2


def test_status_shows_heartbeats_and_totals(stored, status):
    running = {job["id"] for worker in status["workers"] for job in worker["jobs"]}
    assert running >= {stored.ids["holds the slot"], stored.ids["holds the key"]}
    totals = stored.keys["stored:totals"]["value"]
    (outcomes,) = [queue["outcomes"] for queue in status["queues"] if queue["name"] == "default"]
    assert outcomes == {
        kind: int(totals[f"{kind} default"]) for kind in ("done", "retried", "deferred", "dead")
    }


def test_subscriptions_and_unrouted_events_are_known(stored):
    found = json.loads(stored.cli("topology", "--json", check=True).stdout)
    assert found["unrouted"] == {"nobody.listens": 1}
    assert [each["stale"] for each in found["groups"] + found["broadcasts"]] == [[], [], []]
    for pattern in ("orders.*", "payments.#", "cache.cleared"):
        assert pattern in json.dumps(found)


def test_the_counts_of_sends_go_on(stored):
    scrape = Scrape(stored.cli("metrics", check=True).stdout)
    counted = int(stored.keys["stored:sends"]["value"]["default sent"])
    assert scrape("jobs_sends_total", queue="default", result="sent") == counted


def test_the_dashboard_shows_breakers_schedules_and_the_last_hour(stored, dashboard):
    live = dashboard.wait("live", lambda live: live.get("breakers") and live.get("schedules") and live)
    assert ("long_breaker", "used") in [(each["name"], each["key"]) for each in live["breakers"]]
    last = int(stored.keys["stored:cron:schedule:tick"]["value"]["last"])
    assert [(each["actor"], each["last_run"]) for each in live["schedules"]] == [("tick", last)]
    actors = {each["actor"]: each for each in dashboard.read("history")["actors"]}
    assert (actors["double"]["done"], actors["fragile"]["dead"]) == (4, 2)


def test_dead_letters_open_whole(stored, tasks):
    letter = jobs.dead.get(stored.ids["dead"])
    assert (letter.queue, letter.actor, letter.reason, letter.attempts) == ("default", "fragile", "error", 1)
    assert (letter.args, letter.kwargs, letter.error) == (["dead"], {}, "OSError: It is down.")
    assert "in call_dependency" in letter.traceback
    assert time.time() - 600 < letter.died_at < time.time()
    event = jobs.dead.get(stored.ids["dead event"])
    assert (event.queue, event.reason, event.topic) == ("group:billing", "rejected", "orders.fragile")
    assert [each.body for each in jobs.dead.search(reason="malformed")] == [b"not a job"]
    assert len(jobs.dead.search()) == 6


def test_results_and_tracked_jobs_are_found(stored, tasks):
    assert tasks.double.message(21).copy(message_id=stored.ids["result"]).get_result() == 42
    done = jobs.lookup(stored.ids["result"])
    assert (done.actor, done.state, done.attempt, done.result, done.note) == (
        "double",
        "done",
        1,
        42,
        "Halfway",
    )
    states = {"tracked": "queued", "waits for an hour": "delayed", "cancelled": "cancelled"}
    assert {name: jobs.lookup(stored.ids[name]).state for name in states} == states
    dead = jobs.lookup(stored.ids["opens the long breaker"])
    assert (dead.state, dead.error) == ("dead", "OSError: It is down.")


def test_fan_outs_are_found(stored, tasks):
    assert jobs.FanOut(stored.ids["finished fan-out"]).results() == [2, 4]
    fan_out = jobs.FanOut(stored.ids["open fan-out"])
    progress = fan_out.progress()
    assert (progress.total, progress.succeeded, progress.failed, progress.pending) == (3, 1, 1, 1)
    assert [(each.index, each.actor) for each in fan_out.dead_members()] == [(1, "fragile")]


def test_a_send_is_dropped_for_a_unique_job_that_waits(stored, tasks):
    assert tasks.unique.send("unique").message_id == stored.ids["unique"]
