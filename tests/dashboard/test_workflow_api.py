"""What the pages of workflows read and do. The browser's tests do it on PostgreSQL."""

import pytest

import jobs
from support import wait_until

pytestmark = pytest.mark.parametrize("module_database_app", ["sqlite"], indirect=True)


def seen(board, id, state, but=None, **parameters):
    """The run's page, once it shows this state in a version other than `but`, with no signal on its way."""

    def shown(found):
        run = found["run"]
        return run and run["state"] == state and run["version"] != but and not found["signals"] and found

    return board.wait("run", shown, id=id, **parameters)


def act(board, verb, page, **order):
    answer = board.act(f"run/{verb}", id=page["run"]["id"], version=page["run"]["version"], **order).json
    return answer.get("message") or f"Refused: {answer['error']}"


def test_a_run_shows_its_attempts_its_wait_and_its_child_and_takes_an_exact_value(orders, runs_board):
    big = 2**64 + 1
    run = orders.order.with_options(id="eu/7 ?&#%<script>").start("5500-secret", 2**53 + 1)
    page = seen(runs_board, run.id, "waiting")
    charge, undo, wait = page["steps"]
    assert (charge["attempts"], len(charge["failures"]), charge["result"]) == (3, 2, str(2**53 + 1))
    assert (undo["state"], wait["due_at"] - wait["created_at"]) == ("ready", pytest.approx(3 * 86400))
    assert "secret" not in str(page) and "[hidden]" in page["arguments"]
    assert "Sent" in act(runs_board, "signal", page, name="approval", value=f'[{big}, 19.90, "0.10"]')
    assert run.result("30s") == [big, 19.9, "0.10"]
    done = seen(runs_board, run.id, "done")
    assert str(big) in done["result"] and done["actions"] == []
    assert seen(runs_board, done["steps"][-1]["job_id"], "done")["run"]["parent"] == run.id
    assert f"From the dashboard: 'Sent the signal approval to {run.id}.'" in runs_board.process.log


def test_a_signal_is_checked_and_is_for_the_wait_that_was_seen(orders, runs_board):
    run = orders.listen.start(2)
    first = seen(runs_board, run.id, "waiting")
    for name, value, cause in [
        ("word", "yes", "not valid JSON"),
        ("word", "NaN", "not valid JSON"),
        ("word", '{"sum": 12345678901234567.89}', "would be rounded"),
        ("word", "1e999", "would be rounded"),
        (" ", "1", "cannot name a signal"),
    ]:
        assert cause in act(runs_board, "signal", first, name=name, value=value)
    assert "Sent" in act(runs_board, "signal", first, name="word", value=" ")
    second = seen(runs_board, run.id, "waiting", but=first["run"]["version"])
    assert "has changed since you saw it" in act(runs_board, "signal", first, name="word", value="1")
    assert "Sent" in act(runs_board, "signal", second, name="word", value="2")
    assert run.result("30s") == [None, 2]


def test_two_people_cannot_answer_one_wait_while_no_worker_runs(runs_board, module_database_app):
    source = (
        "import jobs\nask = jobs.workflow(name='ask', queue_name='asking')(lambda flow: flow.wait_for('yes'))"
    )
    module_database_app.write(source, "asking")
    worker = module_database_app.worker(modules=["asking"])
    page = seen(runs_board, module_database_app.load("asking").ask.start().id, "waiting")
    worker.kill()
    assert "Sent" in act(runs_board, "signal", page, name="yes")
    assert "has changed since you saw it" in act(runs_board, "signal", page, name="yes")


def test_an_old_page_neither_gives_up_a_compensation_nor_forces_a_retry(
    orders, runs_board, module_database_app
):
    run = orders.saga.start(["broken-a", "broken-b"], "broken-c")
    first = seen(runs_board, run.id, "compensation_failed")
    assert first["last_failed"] == 2 and "Gave up" in act(runs_board, "cancel", first)
    second = seen(runs_board, run.id, "compensation_failed", but=first["run"]["version"])
    assert "has changed since you saw it" in act(runs_board, "cancel", first)
    (module_database_app.directory / "broken-a.fixed").touch()
    assert "Retrying" in act(runs_board, "retry", second)
    failed = seen(runs_board, run.id, "failed")
    assert [step["state"] for step in failed["steps"]] == ["done", "cancelled", "failed"]
    assert "Its state is failed. Nothing was done" in act(runs_board, "retry", second, force=True)
    assert failed["compensated"] and "has been compensated" in act(runs_board, "retry", failed)
    (module_database_app.directory / "broken-c.fixed").touch()
    assert "though it was compensated" in act(runs_board, "retry", failed, force=True)
    assert run.result("30s") == "broken-c"


def test_the_list_takes_each_filter_and_counts_the_runs_that_need_a_person(orders, runs_board):
    def found(**filters):
        answer = runs_board.wait("runs", lambda answer: answer, **{"q": " LIST-"} | filters)
        return {run["id"] for run in answer["runs"]}, answer["troubled"]

    runs = {
        "waiting": orders.listen.with_options(id="list-100%").start(1),
        "failed": orders.saga.with_options(id="list-failed").start([], "broken"),
        "stopped": orders.changed.with_options(id="list-stopped").start(),
    }
    wait_until(lambda: [run.state for run in runs.values()] == list(runs))
    troubled = {"stopped": 1, "compensation_failed": 0, "failed": 1}
    assert found() == ({run.id for run in runs.values()}, troubled)
    assert found(state="stopped") == ({"list-stopped"}, troubled)
    assert found(workflow="saga") == ({"list-failed"}, troubled | {"stopped": 0})
    assert found(q="0%")[0] == {"list-100%"}
    page = seen(runs_board, "list-100%", "waiting")
    assert "Cancelling" in act(runs_board, "cancel", page)
    assert "ending already" in act(runs_board, "cancel", seen(runs_board, "list-100%", "cancelled"))


def test_steps_come_in_pages(orders, runs_board):
    run = orders.lengthy.start(120, 129)
    last = seen(runs_board, run.id, "compensation_failed", page=10**30)
    assert (last["page"], last["pages"], last["last_failed"]) == (3, 3, 121)
    assert [step["position"] for step in last["steps"]] == list(range(201, 251))
    assert seen(runs_board, run.id, "compensation_failed", page=-1)["steps"][0]["position"] == 1


def test_an_unknown_run_and_bad_input_are_told_the_cause(runs_board):
    assert runs_board.wait("run", lambda found: found, id="nobody")["run"] is None
    assert "no longer there" in runs_board.act("run/cancel", id="nobody", version="any").json["error"]
    assert jobs.workflow_run("nobody").state == "unknown"
    for query, cause in [("runs?state=faild", "Did you mean 'failed'"), ("run?id=", "cannot name a run")]:
        answer = wait_until(lambda q=query: (got := runs_board.request(f"api/{q}")).text != "null" and got)
        assert answer.status == 400 and cause in answer.json["error"]
