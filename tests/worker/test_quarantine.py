"""Jobs that shared a process with a killer are tried in rounds, apart from all other work."""

import json

import pytest
from compatibility.release import RELEASES

import jobs
from support import wait_until
from support.letters import dead_letters

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

# The test times the first two crashes, and no good job ends before it says so.
TASKS = """
import asyncio, glob, os
import jobs, ledger

async def until(name):
    while not os.path.exists(name):
        await asyncio.sleep(0.2)

@jobs.actor(max_retries=0)
async def good(number):
    ledger.record("began", number=number)
    await until("open")
    await asyncio.sleep(0.2)
    ledger.record("good", number=number)

def die():
    ledger.record("crash")
    os._exit(1)

@jobs.actor
async def killer(hidden=False):
    if len(glob.glob("kill-*")) < 2:
        await until(f"kill-{os.getpid()}")
    asyncio.get_running_loop().call_soon(die) if hidden else die()
    await asyncio.Future()

@jobs.actor(queue_name="other")
async def other(name):
    ledger.record(name)
"""


def crash_twice(app, worker, count):
    """Each time when all `count` good jobs run beside the killer."""
    first = app.wait_for("began", count, timeout=120)[-1]["pid"]
    (app.directory / f"kill-{first}").touch()
    second = app.wait_for("began", 2 * count, timeout=120)[-1]["pid"]
    (app.directory / f"kill-{second}").touch()
    app.wait_for("crash", 2)
    worker.wait_for_log("ended with status 1", 2)


def send(app, count, hidden=False):
    app.write(TASKS)
    tasks = app.load()
    killer = tasks.killer.send(hidden)
    with jobs.bulk():
        for number in range(count):
            tasks.good.send(number)
    return tasks, killer.message_id


def wait_for_the_end(app, count, killer):
    wait_until(lambda: len({each["number"] for each in app.records("good")}) == count, 200, interval=0.2)
    assert [(each["id"], each["reason"]) for each in dead_letters(app, timeout=200)] == [(killer, "crash")]


def test_a_killer_among_500_is_found_at_once_while_other_work_goes_on(app):
    tasks, killer = send(app, 500)
    worker = app.worker()
    crash_twice(app, worker, 500)
    worker.wait_for_log(f"in the job default:{killer}")
    worker.wait_for_log("quarantined jobs together")

    tasks.other.send("beside")
    (beside,) = app.wait_for("beside")
    assert not app.records("good")
    assert beside["pid"] != app.wait_for("began", 1001)[-1]["pid"]
    wait_until(
        lambda: "quarantine" in [each["code"] for each in json.loads(app.cli("doctor", "--json").stdout)]
    )

    (app.directory / "open").touch()
    wait_for_the_end(app, 500, killer)
    assert len(app.records("crash")) == 5
    assert worker.log.count("quarantined jobs together") <= 10
    assert worker.log.count("quarantined job alone") <= 10
    assert worker.stop() == 0


def test_a_killer_that_dies_in_a_callback_is_found_by_halving(app):
    _, killer = send(app, 63, hidden=True)
    worker = app.worker("--tasks", "64")
    crash_twice(app, worker, 63)
    (app.directory / "open").touch()
    wait_for_the_end(app, 63, killer)
    assert len(app.records("crash")) <= 2 + 3 + 3  # Among all, in rounds of 32, 16 and 8, and alone.
    assert worker.log.count("quarantined job alone") < 32
    assert "in the job" not in worker.log and "It has a successor already" in worker.log
    assert worker.log.count("Replacing it in") == 2  # The later crashes hit no other work.


@pytest.mark.parametrize("release", RELEASES, ids=str)
@pytest.mark.parametrize(("first", "second"), [("old", "new"), ("new", "old")])
def test_one_version_carries_on_with_the_other_s_suspects(app, tmp_path_factory, release, first, second):
    versions = {"old": release.unpack(tmp_path_factory.mktemp("release")), "new": {}}
    _, killer = send(app, 5)
    crash_twice(app, worker := app.worker(env=versions[first]), 5)
    app.wait_for("began", 11, timeout=120)
    app.worker(env=versions[second])
    worker.kill()
    (app.directory / "open").touch()
    wait_for_the_end(app, 5, killer)
