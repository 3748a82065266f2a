"""Jobs on one long-lived worker: arguments, delays, retries and dead letters."""

import asyncio
import itertools
import json
import time
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import uuid4
from zoneinfo import ZoneInfo

import pytest

import jobs
from support.letters import dead_letters

TASKS = """
from __future__ import annotations

import asyncio, dataclasses, enum, logging, sys
from datetime import date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import msgspec, pydantic
import jobs, ledger

class Colour(enum.Enum):
    RED = "red"

@dataclasses.dataclass
class Line:
    price: Decimal

class Address(msgspec.Struct):
    since: date

class Customer(pydantic.BaseModel):
    id: UUID

@jobs.actor
def note(tag: str):
    logging.getLogger("shop").info("noted %s", tag)
    ledger.record(tag, id=jobs.current().id)

@jobs.actor(min_backoff=1)
def typed(a: UUID, b: datetime, c: date, d: Decimal, e: Colour, f: bytes, g: list[Line], *,
          h: dict[UUID, Address], i: Customer | None, j: tuple[int, timedelta]):
    ledger.record("typed", seen=repr([a, b.isoformat(), c, d, e, f, g, h, i, j]))
    g.clear()
    if jobs.current().attempt == 1:
        raise jobs.Retry()

@jobs.actor(queue_name="failing", max_retries=4, min_backoff="250ms", max_backoff="250ms")
def failing(tag: str):
    ledger.record(tag, attempt=jobs.current().attempt, id=jobs.current().id)
    raise ValueError("card declined")

@jobs.actor
def patient():
    ledger.record("patient")
    if jobs.current().attempt == 1:
        raise jobs.Retry(delay="700ms")

@jobs.actor(queue_name="odd", throws=KeyError, retry_when=lambda retries, error: 1 / 0)
def odd(kind: str):
    raise {"reject": jobs.Reject("no such shop"), "throws": KeyError("k"), "other": OSError("disk")}[kind]

@jobs.actor(queue_name="exits", max_retries=0)
def exits():
    sys.exit(3)

@jobs.actor(queue_name="exits", max_retries=0)
async def exits_async():
    sys.exit(4)

@jobs.actor(queue_name="raw")
def count(number: int):
    ledger.record("count", number=number)

@jobs.actor(queue_name="old", max_age="1s")
def stale():
    ledger.record("stale")

@jobs.actor(queue_name="slow", time_limit="200ms", max_retries=0)
def spins():
    while True:
        pass

@jobs.actor(queue_name="slow", time_limit="200ms", max_retries=0)
async def sleeps():
    try:
        await asyncio.sleep(3600)
    finally:
        ledger.record("cleaned up")

arrived = []

@jobs.actor(queue_name="crowd")
async def meets(size: int):
    own = jobs.current().id
    arrived.append(own)
    while len(arrived) < size:
        await asyncio.sleep(0.05)
    ledger.record("met", same=own == jobs.current().id)
"""


@pytest.fixture(scope="module")
def worker(module_app):
    module_app.write(TASKS)
    return module_app.worker()


@pytest.fixture
def app(module_app, worker):
    return module_app


@pytest.fixture
def tasks(app):
    return app.load()


def test_a_job_runs_and_its_log_lines_carry_its_id(app, tasks, worker):
    message = tasks.note.send("first")
    assert app.wait_for("first")[0]["id"] == message.message_id
    assert f"[note {message.message_id}]: noted first" in worker.log


def test_every_way_to_send(app, tasks):
    asyncio.run(tasks.note.asend("ways"))
    tasks.note.send_with_options(args=("ways",), delay=10)
    jobs.send("note", kwargs={"tag": "ways"})
    app.run("import jobs; jobs.send('note', ['ways'])")
    app.cli("send", "note", '"ways"', "--delay", "10ms", check=True)
    with jobs.bulk():
        for _ in range(2500):
            tasks.note.send("ways")
    assert len({record["id"] for record in app.wait_for("ways", 2505)}) == 2505


def test_arguments_come_back_as_they_went_on_every_attempt(app, tasks):
    when = datetime(2026, 11, 1, 1, 30, 0, 123456, ZoneInfo("America/New_York"), fold=1)
    args = [
        uuid4(),
        when,
        date(2026, 1, 2),
        Decimal("1.10"),
        tasks.Colour.RED,
        b"\x00\xff",
        [tasks.Line(Decimal("0.30"))],
    ]
    kwargs = {
        "h": {uuid4(): tasks.Address(date(2020, 2, 29))},
        "i": tasks.Customer(id=uuid4()),
        "j": (1, timedelta(days=2)),
    }
    tasks.typed.send(*args, **kwargs)
    expected = repr([args[0], when.isoformat(), *args[2:], *kwargs.values()])
    assert [record["seen"] for record in app.wait_for("typed", 2)] == [expected, expected]


def test_a_short_delay_overtakes_a_long_one_and_none_is_early(app, tasks):
    tasks.note.with_options(delay="60s").send("minute")
    tasks.note.with_options(delay="366d").send("year")
    due = {}
    for delay in (1, 0.01, 0.13, 0.4):
        sent = time.time()
        due[tasks.note.with_options(delay=timedelta(seconds=delay)).send("soon").message_id] = sent + delay
    at = datetime.now(UTC) + timedelta(seconds=0.6)
    due[tasks.note.with_options(at=at).send("soon").message_id] = at.timestamp()
    due[tasks.note.with_options(at=at - timedelta(days=1)).send("soon").message_id] = 0
    assert all(record["time"] >= due[record["id"]] for record in app.wait_for("soon", 6))
    assert not app.records("minute") and not app.records("year")


def test_five_attempts_with_one_backoff_end_in_a_dead_letter(app, tasks):
    body = (
        b'{"queue_name": "failing", "actor_name": "failing", "args": ["five"], "kwargs": {}, "options": {}}'
    )
    app.publish_raw("failing", body)
    (letter,) = dead_letters(app, queue="failing")
    attempts = app.records("five")
    assert [record["attempt"] for record in attempts] == [1, 2, 3, 4, 5]
    assert {record["id"] for record in attempts} == {letter["id"]}
    assert all(after["time"] - before["time"] >= 0.25 for before, after in itertools.pairwise(attempts))
    assert (letter["reason"], letter["error"], letter["attempts"]) == (
        "error",
        "ValueError: card declined",
        5,
    )
    assert 'raise ValueError("card declined")' in letter["traceback"]
    assert letter["body"] == body
    assert letter["expiration"] == str(14 * 86400 * 1000)


def test_a_job_names_its_own_delay(app, tasks):
    tasks.patient.send()
    first, second = app.wait_for("patient", 2)
    assert second["time"] - first["time"] >= 0.7


def test_rejected_jobs_and_a_failing_retry_when_are_dead_at_once(app, tasks):
    ids = [tasks.odd.send(kind).message_id for kind in ("reject", "throws", "other")]
    letters = {letter["id"]: letter for letter in dead_letters(app, 3, "odd")}
    assert [letters[id]["reason"] for id in ids] == ["rejected", "rejected", "error"]
    assert "no such shop" in letters[ids[0]]["error"]
    assert "retry_when raised ZeroDivisionError" in letters[ids[2]]["error"]


def test_sys_exit_in_a_job_is_only_a_failure(app, tasks, worker):
    tasks.exits.send()
    tasks.exits_async.send()
    assert {letter["error"] for letter in dead_letters(app, 2, "exits")} == {"SystemExit: 3", "SystemExit: 4"}
    assert "Replacing" not in worker.log


def test_bad_messages_are_dead_with_their_bytes_and_the_good_one_runs(app):
    good = {"queue_name": "raw", "actor_name": "count", "args": [1], "kwargs": {}, "options": {}, "extra": 1}
    changes = [{"args": 5}, {"options": {"retries": "many"}}, {"message_id": 7}, {"actor_name": None}]
    malformed = [
        b"\xff\x00 not JSON\n",
        b"",
        b"[1, 2]",
        b"[" * 100_000,
        *(json.dumps(good | each).encode() for each in changes),
    ]
    ill_typed = [json.dumps(good | each).encode() for each in ({"args": ["one"]}, {"args": [1, 2]})]
    for body in (*malformed, *ill_typed, good):
        app.publish_raw("raw", body)
    letters = dead_letters(app, len(malformed) + len(ill_typed), "raw")
    expected = dict.fromkeys(malformed, "malformed") | dict.fromkeys(ill_typed, "schema")
    assert {letter["body"]: letter["reason"] for letter in letters} == expected
    assert [record["number"] for record in app.wait_for("count")] == [1]


def test_a_job_past_its_max_age_is_dead_unrun(app, tasks):
    app.publish_raw("old", tasks.stale.message().copy(message_timestamp=1).asdict())
    assert dead_letters(app, queue="old")[0]["reason"] == "expired"
    assert not app.records("stale")


def test_a_time_limit_ends_a_thread_and_a_task(app, tasks):
    tasks.spins.send()
    tasks.sleeps.send()
    assert [letter["reason"] for letter in dead_letters(app, 2, "slow")] == ["timeout", "timeout"]
    assert app.records("cleaned up")


def test_hundreds_of_async_jobs_run_at_once_each_in_its_own_context(app, tasks):
    with jobs.bulk():
        for _ in range(500):
            tasks.meets.send(500)
    assert all(record["same"] for record in app.wait_for("met", 500))
