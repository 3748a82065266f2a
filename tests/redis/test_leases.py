"""A lease is renewed and freed only by its holder."""

import pytest

from jobs.redis.leases import Lease
from support import wait_until

TASKS = """
    import pathlib, time, dramatiq, jobs, ledger

    jobs.subscriber("news", group="slow", actor_name="read")(lambda event: None)
    jobs.queue("group:slow", max_length=1, when_full="drop_oldest")

    class Stall(dramatiq.Middleware):
        def before_nack(self, broker, message):
            ledger.record("trimming")
            while not pathlib.Path("go").exists():
                time.sleep(0.01)

        def after_nack(self, broker, message):
            ledger.record("trimmed")

    jobs.configure(middleware=[Stall()])
"""


def test_a_lease_outlasts_its_term_while_it_is_kept_and_is_freed_by_its_holder_alone(app):
    store = app.configure().store
    ours, theirs, clock = (Lease(store, key, "it", 2000) for key in ("test:a", "test:a", "test:b"))
    assert ours.take() == ours.keep().token == theirs.take()
    clock.take()
    wait_until(lambda: not store.client.exists(clock.key))
    theirs.release()
    assert theirs.take() == ours.token
    ours.release()
    assert theirs.take() == theirs.token


@pytest.mark.slow
def test_trimming_leaves_a_turn_that_another_process_has_taken(app):
    app.write(TASKS)
    app.cli("declare", "tasks", check=True)
    client = app.configure().store.client
    app.run("import jobs\nfor _ in range(2): jobs.publish('news')")
    app.cli("pause", "slow", check=True)
    worker = app.worker()
    app.wait_for("trimming")
    client.set("test:trimming:group:slow", "another")
    (app.directory / "go").touch()
    app.wait_for("trimmed")
    wait_until(lambda: app.depth("group:slow") == 1)
    worker.stop()
    assert client.get("test:trimming:group:slow") == "another"
