"""A renamed actor keeps its jobs, and actors may be named by their module."""

import dramatiq
import pytest
import sqlalchemy as sa

import jobs
from jobs.app import runtime
from jobs.contrib.sqlalchemy import add_tables, first_time


def old_message(name, *args, **options):
    return dramatiq.Message("default", name, args, {}, options)


@pytest.mark.parametrize("declare", [jobs.actor, dramatiq.actor])
def test_a_job_of_the_old_name_runs_under_the_guards_and_its_sender_gets_the_result(harness, declare):
    broker = jobs.configure()
    guards = {"rate_limit": "1/m", "concurrency": 1, "breaker": jobs.Breaker(), "order_by": "{n}"}
    options = {"store_results": True, "max_retries": 0, "idempotency_key": "{n}", **guards}
    declare(lambda n: 6 // n, actor_name="new", aliases=["old"], **options)
    harness.drain()
    good, bad = broker.enqueue(old_message("old", 2)), broker.enqueue(old_message("old", 0))
    ran = harness.run_all()
    assert (ran.succeeded, ran.dead, {run.actor_name for run in ran.runs}) == (1, 1, {"new"})
    assert "rate_limit" in {run.reason for run in ran.runs}
    assert good.get_result() == 3
    with pytest.raises(dramatiq.results.ResultFailure):
        bad.get_result()
    jobs.dead.replay(actor="new", args=[3])
    assert harness.run_all().runs[-1].result == 2


def test_the_old_name_works_wherever_an_actor_is_named(harness):
    @jobs.actor(aliases=["old"], queue_name="other")
    def new(count: int | dict | jobs.DeadJob, result=None): ...

    jobs.send("old", [1])
    with pytest.raises(jobs.InvalidJob, match="argument 'count'"):
        jobs.send("old", ["one"])
    jobs.actor(lambda: 1 / 0, actor_name="task", max_retries=0, on_failure="old", on_dead="old").send()
    assert harness.drain(queues="default").dead == 1
    assert harness.drain(queues="other").succeeded == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"aliases": "older"}, "takes a list of names"),
        ({"aliases": [""]}, "takes a list of names"),
        ({"aliases": ["second"]}, "own name"),
        ({"aliases": ["first"]}, "Both first and second go by the name 'first'"),
        ({"aliases": ["free", "old"]}, "Both first and second go by the name 'old'"),
        ({"actor_name": "old"}, "Both first and old go by the name 'old'"),
    ],
)
def test_a_name_belongs_to_one_actor(harness, options, cause):
    first = jobs.actor(lambda: None, actor_name="first", aliases=["old"])
    with pytest.raises(jobs.ConfigError, match=cause):
        jobs.actor(lambda: None, **{"actor_name": "second"} | options)
    assert (first.broker.actors, first.broker.aliases) == ({"first": first}, {"old": first})


def test_the_inbox_knows_a_job_under_either_name(harness):
    engine, metadata = sa.create_engine("sqlite://"), sa.MetaData()
    add_tables(metadata)
    metadata.create_all(engine)

    def record(key):
        with engine.begin() as connection:
            return first_time(connection, key)

    for aliases, name, keys in [([], "old", [1]), (["old"], "new", [1, 2]), ([], "old", [2, 3])]:
        runtime.get_broker().actors.clear()
        runtime.get_broker().aliases.clear()
        actor = jobs.actor(record, actor_name=name, aliases=aliases)
        for key in keys:
            actor.send(key)
        assert [run.result for run in harness.drain().runs] == [False, True][-len(keys) :]


RENAMED = """
import jobs, ledger

@jobs.actor(idempotency_key="{{order}}", aliases={aliases})
def {name}(order: int):
    ledger.record("{name}", order=order)
"""


@pytest.mark.slow
def test_after_a_rename_waiting_jobs_run_and_spent_keys_stay_spent(app):
    app.write(RENAMED.format(name="bill", aliases=[]))
    bill, worker = app.load().bill, app.worker()
    bill.send(1)
    app.wait_for("bill")
    worker.stop()
    bill.send(1)
    jobs.send("charge", [1])
    bill.send(2)
    app.write(RENAMED.format(name="charge", aliases=["bill"]))
    worker = app.worker("--threads", "1")
    app.wait_for("charge", order=2)
    worker.stop()
    assert (len(app.records("charge")), app.depth()) == (1, 0)


TWIN = """
import jobs, ledger

@jobs.actor
def sync():
    ledger.record("synced", module=__name__)

@jobs.subscriber("things", group=__name__)
def heard(event): ...

@jobs.actor(actor_name=f"own {__name__}")
def named(): ...

if __name__ == "__main__":
    print(sync.send().actor_name, heard.actor_name, named.actor_name)
"""


@pytest.mark.slow
def test_named_by_module_two_functions_may_share_a_name_and_a_script_may_send(app):
    app.env["JOBS_ACTOR_NAMES"] = "module"
    for name in ("users", "shop.orders"):
        app.write(TWIN, name)
    app.worker(modules=("users", "shop.orders"))
    app.load("shop.orders", actor_names="module").sync.send()
    done = app.run("import runpy; runpy.run_path('users.py', run_name='__main__')")
    assert done.stdout.split() == ["users.sync", "users.heard", "own", "__main__"]
    assert {record["module"] for record in app.wait_for("synced", 2)} == {"users", "shop.orders"}


def test_the_way_of_naming_cannot_change_once_it_has_named_an_actor(harness):
    @jobs.actor
    def early(): ...

    with pytest.raises(jobs.ConfigError, match="before they are imported, or set JOBS_ACTOR_NAMES"):
        jobs.configure(actor_names="module")
    assert "actor_names" not in runtime.get_broker().given
