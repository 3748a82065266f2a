"""A large job's life in real workers."""

import io
import json
import os
from pathlib import Path

import dramatiq
import pytest

import jobs
from support import wait_until
from support.dashboard import start_dashboard
from support.letters import dead_letters
from support.payloads import TASKS, text

slow, long = pytest.mark.slow, pytest.mark.long


def start(app, more="", *flags, **options):
    app.write(TASKS + more)
    return app.load(), app.worker(*flags, **options)


def take_a_copy(app):
    with app.channel() as channel:
        return channel.basic_get("test.default")[2]


@pytest.mark.parametrize(
    ("app_fixture", "store"),
    [
        pytest.param("app", "folder", marks=long),
        *(pytest.param(each, "s3", marks=slow) for each in ("app", "sqs_app")),
    ],
    indirect=["store"],
)
def test_50_mb_survive_a_retry_a_dead_letter_and_a_replay_and_leave_no_file(request, app_fixture, store):
    """`app_fixture` gives an application on some broker. Nothing here is particular to one."""
    app = request.getfixturevalue(app_fixture)
    tasks, worker = start(app, "", "--log-level", "debug")
    data = text(50_000_000)
    id = tasks.work.send("big", data, needs="mended").message_id
    worker.wait_for_log("Dead as error")
    (listed,) = jobs.dead.search()
    assert (listed.id, listed.attempts, listed.abridged, listed.args) == (id, 2, True, None)
    assert json.loads(listed.body)["args"] == ["big", "(50,000,002 bytes)"]
    whole = jobs.dead.get(id)
    assert (tasks.digest(whole.args[1]), whole.version) == (tasks.digest(data), listed.version)
    assert len(store.bodies()) == 1

    (app.directory / "mended").touch()
    assert jobs.dead.replay(id).count == 1
    app.wait_for("done", timeout=60)
    tries = [(each["attempt"], each["digest"]) for each in app.records("tried")]
    assert tries == [(attempt, tasks.digest(data)) for attempt in (1, 2, 1)]
    store.wait_until_empty()
    assert "dummy-token" not in worker.log


@slow
def test_a_missing_payload_is_a_duplicate_if_its_job_has_ended_and_else_a_dead_letter(app, store):
    app.write(TASKS + "@jobs.actor(store_results=True)\ndef count(data: str): return len(data)")
    tasks = app.load()
    ended = tasks.count.send(data := text())
    copy = take_a_copy(app)
    tasks.work.send("mislaid", data)
    (path,) = (Path(each) for each in store.files() if b"mislaid" in Path(each).read_bytes()[:200])
    path.rename(aside := app.directory / "aside")
    worker = app.worker("--threads", "1")
    assert ended.get_result(block=True, timeout=60_000) == len(data)
    worker.wait_for_log("Dead as payload_missing")
    store.wait_until_empty()

    app.publish_raw("default", copy)
    tasks.work.send("after", "x")
    app.wait_for("done", label="after")
    assert ended.get_result() == len(data)
    (letter,) = jobs.dead.search()
    assert "not in the store" in jobs.dead.replay(all=True).skipped[letter.id]
    aside.rename(path)
    assert jobs.dead.replay(all=True).count == 1
    app.wait_for("done", label="mislaid", digest=tasks.digest(data))
    store.wait_until_empty()


@long
def test_a_reference_cannot_name_a_file_outside_the_store(app, store):
    tasks, _ = start(app)
    job = tasks.work.message("forged", "x").encode()
    (outside := store.path / "outside").write_bytes(job)
    (store.path / "test/bodies").mkdir(parents=True)
    for name in ("../../outside", str(outside), "0" * 32 + "/../../../outside"):
        app.publish_raw("default", b"jobs:payload:%b:%d:%b" % (name.encode(), len(job), job))
    assert [letter["reason"] for letter in dead_letters(app, 3)] == ["malformed"] * 3
    assert jobs.dead.discard(all=True).count == 3
    assert (app.records(), store.files()) == ([], [str(outside)])


@long
@pytest.mark.parametrize("store", ["folder", "s3"], indirect=True)
def test_while_the_store_is_down_large_jobs_wait_and_small_ones_run(app, store):
    app.write(TASKS)
    tasks = app.load()
    tasks.work.with_options(max_retries=0).send("large", data := text())
    tasks.work.send("small", "x")
    store.go_down()
    app.worker("--log-level", "debug").wait_for_log("Deferred: payload", 2)
    app.wait_for("done", label="small")
    store.come_back()
    app.wait_for("tried", label="large", attempt=1, digest=tasks.digest(data), timeout=60)
    store.wait_until_empty()
    assert jobs.dead.search() == []


@long
@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_a_worker_with_no_store_or_a_bucket_that_does_not_exist_leaves_the_job_to_another(app, store):
    app.write(TASKS)
    app.load().work.send("large", text())
    for url, cause in ((None, "has no payload_url"), ("s3://no-such-bucket", "NoSuchBucket")):
        worker = app.worker("--log-level", "debug", env={"JOBS_PAYLOAD_URL": url})
        worker.wait_for_log("Deferred: payload")
        assert cause in worker.log
        worker.stop()
    app.worker()
    app.wait_for("tried", attempt=1)
    store.wait_until_empty()


@long
def test_a_large_pipeline_step_waits_for_the_store_and_uses_no_attempt(app, store):
    more = '@jobs.actor(max_retries=0)\ndef first():\n    ledger.record("first")\n    until("go")'
    tasks, worker = start(app, more)
    data = text()
    dramatiq.pipeline(
        [tasks.first.message(), tasks.work.message_with_options(args=("next", data), pipe_ignore=True)]
    ).run()
    app.wait_for("first")
    store.go_down()
    (app.directory / "go").touch()
    worker.wait_for_log("payload store cannot be used")
    store.come_back()
    app.wait_for("done", label="next", digest=tasks.digest(data))
    store.wait_until_empty()
    assert len(app.records("first")) == 1


@long
def test_a_letter_is_exported_whole_and_an_edit_replaces_its_payload(app, store):
    tasks, worker = start(app, "")
    id = tasks.work.send("old", data := text(), needs="nothing").message_id
    worker.wait_for_log("Dead as error")
    (old,) = store.bodies()
    jobs.dead.export(file := io.StringIO())
    assert json.loads(file.getvalue())["args"] == ["old", data]

    jobs.dead.replay(id, map_arguments=lambda letter: (["new", letter.args[1] + "!"], letter.kwargs))
    worker.wait_for_log("Dead as error", 2)
    assert len(app.records("tried", label="new", digest=tasks.digest(data + "!"))) == 2
    (new,) = store.bodies()
    assert new != old and [each.reason for each in jobs.dead.get(id).earlier] == ["error"]

    jobs.dead.replay(id, args=["small", "x"], kwargs={})
    app.wait_for("done", label="small")
    store.wait_until_empty()


@long
def test_a_payload_goes_with_its_expired_letter_and_stays_for_a_waiting_job(app, store):
    app.write(TASKS + 'jobs.queue("later")')
    tasks = app.load()
    tasks.work.with_options(queue_name="later").send("waiting", text())
    waiting = store.files()
    tasks.work.send("expired", text(), needs="nothing")
    app.worker("--queues", "default", env={"JOBS_DEAD_RETENTION": "1s"}).wait_for_log("Dead as error")
    wait_until(lambda: store.files() == waiting, 90)
    app.worker("--queues", "later")
    app.wait_for("done", label="waiting")
    store.wait_until_empty()


@long
def test_a_letter_that_an_interrupted_replay_left_does_not_take_its_jobs_payload_along(app, store):
    tasks, worker = start(app)
    tasks.work.send("job", text(), needs="mended")
    worker.wait_for_log("Dead as error")
    worker.stop()
    with app.channel() as channel:
        _, properties, letter = channel.basic_get("test.default:dead")
    assert jobs.dead.replay(all=True).count == 1
    app.publish_raw("default:dead", letter, headers=properties.headers)
    assert jobs.dead.discard(all=True).count == 1
    (app.directory / "mended").touch()
    app.worker()
    app.wait_for("done")
    store.wait_until_empty()


@long
def test_a_cancelled_job_is_never_read_and_an_encrypted_one_hides_its_secrets(app, store, monkeypatch):
    monkeypatch.setenv("JOBS_ENCRYPTION_KEYS", "k" * 43 + "=")
    app.write(
        TASKS + '@jobs.actor(sensitive=["card"], max_retries=0)\ndef pay(card: str, scan: str): 1 / card'
    )
    tasks = app.load()
    jobs.cancel(tasks.work.send("cancelled", text()).message_id)
    Path(*store.files()).write_bytes(b"It would be dead, were this read.")
    id = tasks.pay.send("4111-1111", scan := text()).message_id
    app.worker().wait_for_log("Dead as error")
    wait_until(lambda: len(store.bodies()) == 1)
    (listed,) = jobs.dead.search()
    assert json.loads(listed.body)["args"][0] == "[hidden]"
    assert jobs.dead.get(id).args == ["[hidden]", scan]
    jobs.dead.discard(id)
    assert store.files() == []


@long
def test_no_job_is_lost_and_no_file_is_left_while_workers_are_killed(app, store):
    tasks, worker = start(app, "", "--threads", "2")
    data = text()
    with jobs.bulk():
        for number in range(60):
            tasks.work.send(str(number), data)
            if number % 15 == 14:
                worker.kill()
                worker = app.worker("--threads", "2", wait=False)
                app.wait_for("done", len(app.records("done")) + 1, timeout=60)
    wait_until(lambda: len({each["label"] for each in app.records("done")}) == 60, 120)
    assert {each["digest"] for each in app.records("done")} == {tasks.digest(data)}
    store.wait_until_empty()
    assert jobs.dead.search() == []


@long
def test_a_process_stops_reading_payloads_at_512_mib(app, store):
    more = (
        "import asyncio\n@jobs.actor\nasync def hold(data: str):\n    ledger.record('began')\n"
        "    while not os.path.exists('go'):\n        await asyncio.sleep(0.1)"
    )
    tasks, worker = start(app, more, "--log-level", "debug")
    data = "x" * 2**27
    for _ in range(6):
        tasks.hold.send(data)
    app.wait_for("began", 4, timeout=90)
    worker.wait_for_log("Deferred: payload", 4)
    assert len(app.records("began")) == 4
    (app.directory / "go").touch()
    app.wait_for("began", 6, timeout=90)
    store.wait_until_empty()


@long
def test_the_deploy_check_judges_the_real_arguments_and_a_moved_job_keeps_them(app, store):
    app.write(TASKS + "@jobs.actor\ndef total(numbers: list[int]): ledger.record('total', n=len(numbers))")
    app.load().total.send([10**17] * 500_000)
    assert app.cli("check", "tasks").returncode == 0
    app.write("import jobs\n@jobs.actor\ndef total(numbers: str): ...", "changed")
    assert app.cli("check", "changed").returncode == 1
    app.write("import jobs, tasks\njobs.queue('other')", "both")
    app.worker("--queues", "other", modules=["both"])
    app.cli("move", "default", "other", check=True)
    app.wait_for("total", n=500_000)
    store.wait_until_empty()
    assert os.listdir(store.path) == ["test"]


@long
def test_a_fan_outs_members_and_callback_may_be_large(app, store):
    more = "@jobs.actor\ndef then(data: str, report: jobs.FanOutReport): ledger.record('then', digest=digest(data))"
    tasks, _ = start(app, more)
    data = text()
    jobs.fan_out([tasks.work.message(label, data) for label in "ab"], then=tasks.then.message(data))
    app.wait_for("then", digest=tasks.digest(data))
    assert len(app.records("done", digest=tasks.digest(data))) == 2
    store.wait_until_empty()


@long
def test_the_dashboard_shows_a_large_letter_and_replays_it(app, store):
    tasks, worker = start(app)
    id = tasks.work.send("shown", data := text(), needs="mended").message_id
    worker.wait_for_log("Dead as error")
    dashboard = start_dashboard(app)
    letter = dashboard.read("dead/letter", id=id, queue="default")
    (path,) = store.bodies()
    assert (letter["payload"], letter["editable"]) == (Path(path).name, False)
    (app.directory / "mended").touch()
    assert dashboard.act("dead/replay", id=id, queue="default", version=letter["version"]).status == 200
    app.wait_for("done", digest=tasks.digest(data))
    store.wait_until_empty()
