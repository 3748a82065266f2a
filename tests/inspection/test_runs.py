"""Workflow runs as an operator sees and steers them."""

import json
import uuid

import pytest
from click.testing import CliRunner

import jobs
from jobs import inspection
from jobs.autoscale.ticks import WithTicks
from jobs.cli import main
from support import wait_until
from support.scraping import Scrape

CARD = "4111-1111-1111-1111"
TASKS = """
    import os
    import jobs

    @jobs.actor(max_retries=0)
    def do(tag: str, name: str) -> str:
        if os.path.exists(f"break-{tag}-{name}"):
            raise ValueError(f"[red]{name}[/red] is \\x1b[2Jbroken")
        return name

    @jobs.actor(sensitive=["card"], max_retries=1, min_backoff="10ms", max_backoff="10ms")
    def charge(card: str, amount: int) -> str:
        if jobs.current().attempt == 1:
            raise ConnectionError(card)
        return f"{amount} from {card}"

    @jobs.actor
    def echo(value):
        return value

    @jobs.workflow(sensitive=["card"])
    def pay(flow, card: str, amount: int):
        flow.run(charge, card, amount)
        flow.run(echo, f"card {card}")
        flow.run(echo, "x" * 10_000)
        return card

    @jobs.workflow
    def order(flow, tag):
        flow.undo_with(do, tag, "release")
        answer = flow.wait_for("approval", timeout="3d")
        flow.run(do, tag, "ship")
        return answer

    @jobs.workflow(queue_name="nights")
    def sleeper(flow):
        flow.sleep("1h")

    @jobs.workflow
    def fragile(flow, tag):
        flow.undo_with(do, tag, "release")
        flow.wait_for("other" if os.path.exists(f"break-{tag}-code") else "go")

    @jobs.workflow
    def guardian(flow, tag):
        return flow.run(order.with_options(id=f"{tag}-child"), tag)
"""


@pytest.fixture(scope="module")
def tasks(module_database_app):
    module_database_app.write(TASKS)
    module_database_app.worker()
    return module_database_app.load()


@pytest.fixture
def tag():
    return uuid.uuid4().hex


@pytest.fixture
def broken(module_database_app, tag):
    """`broken(name)` breaks a step of this test's runs, and gives what mends it."""

    def set_broken(name):
        (path := module_database_app.directory / f"break-{tag}-{name}").touch()
        return path.unlink

    return set_broken


def cli(*arguments, status=0):
    done = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def shown(id, *options):
    return json.loads(cli("workflows", "show", id, "--json", *options))


def listed(*options):
    return [each["id"] for each in json.loads(cli("workflows", "--json", *options))]


def reaches(run, state):
    wait_until(lambda: run.state == state, message=lambda: f"It is {run.state}.")
    return run


def waiting(tasks, tag, id=None):
    return reaches(tasks.order.with_options(id=id or tag).start(tag), "waiting")


def test_runs_are_listed_latest_first_and_filtered(tasks, tag):
    first, second = waiting(tasks, tag, f"{tag}-50%"), waiting(tasks, tag, f"{tag}-[bold]500")
    first.cancel()
    reaches(first, "cancelled")
    assert listed("--id", tag.upper()) == [second.id, first.id]
    assert listed("--id", tag, "--state", "cancelled") == listed("--id", "50%") == [first.id]
    assert listed("--id", tag, "--workflow", "order", "--limit", "1") == [second.id]
    text = cli("workflows", "list", "--id", tag, "--limit", "1")
    assert second.id in text and "for 'approval' until 20" in text and "There may be more" in text
    assert cli("workflows", "--id", tag, "--workflow", "pay") == "No run matches.\n"
    assert "Options go after" in cli("workflows", "--state", "done", "cancel", second.id, status=2)


def test_a_run_is_shown_with_its_attempts_and_without_its_sensitive_values(tasks):
    run = reaches(tasks.pay.start(CARD, 5), "done")
    printed = cli("workflows", "show", run.id, "--json")
    details = json.loads(printed)
    assert (details["arguments"], details["result"]) == ({"card": "[hidden]", "amount": 5}, "[hidden]")
    charge, echo, long = details["steps"]
    assert (charge["arguments"], charge["result"]) == ({"card": "[hidden]", "amount": 5}, "5 from [hidden]")
    assert (charge["state"], charge["attempts"], len(charge["failures"])) == ("done", 2, 1)
    assert (echo["result"], long["result"]) == ("card [hidden]", "(10,002 bytes)")
    assert details["actions"] == [] and details["run"]["ended_at"]
    text = cli("workflows", "show", run.id)
    assert charge["job_id"] in text and "5 from [hidden]" in text and CARD not in text + printed

    assert [each["position"] for each in shown(run.id, "--from", "2", "--limit", "1")["steps"]] == [2]
    assert "--from 3" in cli("workflows", "show", run.id, "--limit", "2")
    assert "has no step 4" in cli("workflows", "show", run.id, "--from", "4", status=1)


def test_a_signal_reaches_a_child_that_names_its_parent(tasks, tag):
    parent = tasks.guardian.start(tag)
    child = reaches(jobs.workflow_run(f"{tag}-child"), "waiting")
    assert "still waits for 'approval'" in cli("workflows", "signal", child.id, "aproval")
    details = shown(child.id)
    assert (details["run"]["parent"], details["run"]["waits_for"]) == (parent.id, "approval")
    assert (details["signals"], details["actions"]) == (["aproval"], ["signal", "cancel"])
    assert details["run"]["due_at"] == details["steps"][1]["due_at"] is not None
    assert shown(parent.id)["steps"][0]["job_id"] == child.id
    assert "not the JSON" in cli("workflows", "signal", child.id, "approval", "yes", status=2)
    cli("workflows", "signal", f" {child.id} ", "approval", '{"by": "Zoë"}')
    assert parent.result("30s") == {"by": "Zoë"}
    assert "has ended" in cli("workflows", "signal", child.id, "approval", status=1)


def test_a_signal_is_kept_for_a_run_that_has_yet_to_start_only_if_asked(tasks, tag):
    assert "--before-start" in cli("workflows", "signal", tag, "approval", "1", status=1)
    assert listed("--id", tag) == []
    cli("workflows", "signal", tag, "approval", "2", "--before-start")
    assert "approval (not yet taken)" in cli("workflows", "show", tag)
    assert "--before-start" in cli("workflows", "signal", tag, "approval", "3", status=1)
    assert tasks.order.with_options(id=tag).start(tag).result("30s") == 2


@pytest.mark.parametrize("command", ["show", "cancel", "retry"])
def test_a_mistyped_id_is_refused(tasks, command):
    assert "There is no run 'nobody'" in cli("workflows", command, "nobody", status=1)
    assert "cannot name a run" in cli("workflows", command, "a\0b", status=2)


def test_a_run_is_cancelled_once(tasks, tag):
    run = waiting(tasks, tag)
    assert "nothing to retry" in cli("workflows", "retry", tag, status=1)
    cli("workflows", "cancel", tag)
    reaches(run, "cancelled")
    assert [each["state"] for each in shown(tag)["steps"]] == ["done", "cancelled"]
    assert "is cancelled, so there is nothing" in cli("workflows", "cancel", tag, status=1)


def test_a_compensated_run_is_retried_only_with_force(tasks, tag, broken):
    mend = broken("ship")
    jobs.signal(tag, "approval", 1)
    run = reaches(tasks.order.with_options(id=tag).start(tag), "failed")
    for text in (cli("workflows", "show", tag), cli("workflows", "--id", tag)):
        assert "[red]ship[/red] is" in text and "\x1b" not in text and "[2Jbroken" in text
    assert (shown(tag)["actions"], shown(tag)["compensated"]) == (["retry"], True)
    mend()
    assert "has been compensated" in cli("workflows", "retry", tag, status=1)
    cli("workflows", "retry", tag, "--force")
    assert run.result("30s") == 1


def test_stopped_runs_and_failed_compensations_are_named_and_counted(tasks, tag, broken):
    def metrics():
        return Scrape(cli("metrics"))

    run = reaches(tasks.fragile.with_options(id=tag).start(tag), "waiting")
    broken("code"), broken("release")
    jobs.signal(tag, "go")
    reaches(run, "stopped")
    assert "fragile has 1 run stopped by code that does not fit. Run:" in cli("status")
    assert shown(tag)["actions"] == ["signal", "cancel", "retry"] and "'other'" in shown(tag)["run"]["error"]
    assert metrics()("jobs_runs_open", workflow="fragile", state="stopped") == 1

    cli("workflows", "cancel", tag)
    reaches(run, "compensation_failed")
    stuck = {"workflow": "fragile", "state": "compensation_failed", "count": 1}
    assert json.loads(cli("status", "--json"))["stuck_runs"] == [stuck]
    (finding,) = [each for each in inspection.diagnose(inspection.snapshot()) if "run_" in each.code]
    assert finding.code == "run_compensation_failed"
    assert tag in cli(*finding.text.partition("Run: jobsctl ")[2].split())

    assert "Gave up the failed compensation" in cli("workflows", "cancel", tag)
    reaches(run, "cancelled")
    scrape = metrics()
    ended = [
        scrape("jobs_runs_ended_total", workflow="fragile", state=each) for each in ("cancelled", "done")
    ]
    assert (ended, scrape("jobs_runs_open", workflow="fragile")) == ([1, 0], 0)
    assert inspection.snapshot().stuck_runs == []


def test_a_queue_needs_a_worker_only_while_a_run_is_due_or_about_to_be(tasks):
    def ready(ahead):
        (queue,) = WithTicks(tasks.echo.broker, ["nights"], ahead)().queues
        return queue.ready

    reaches(tasks.sleeper.start(), "waiting")
    assert (ready(60), ready(3600)) == (0, 1)
