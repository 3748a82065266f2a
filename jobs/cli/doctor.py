"""`jobsctl doctor`: what is wrong with the set-up, and why a queue is not moving."""

from __future__ import annotations

from collections.abc import Iterator

import click
from msgspec.structs import replace

from jobs import inspection
from jobs.app import loader
from jobs.app.broker import Broker
from jobs.cli.terminal import echo_json, one_line
from jobs.core.errors import Error
from jobs.core.queues import Broadcast
from jobs.core.text import plural
from jobs.execution.plans import Plan
from jobs.inspection import Finding, checks


@click.command("doctor")
@click.argument("modules", nargs=-1, metavar="[MODULE...]")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array of findings.")
def command(modules: tuple[str, ...], as_json: bool) -> None:
    """Check the set-up, and say why a queue is not moving. With modules, check their actors too.

    The exit status is 1 if there is a problem. Notes do not count.
    """
    broker = loader.load(modules)
    found = [*_on_broker(broker), *checks.redis_server(broker.store)]
    found += checks.payload_store(broker.payloads, broker.settings.dead_retention)
    findings = sorted(found, key=lambda finding: finding.level != "problem")
    problems = sum(finding.level == "problem" for finding in findings)
    if as_json:
        echo_json(findings)
    else:
        for finding in findings:
            click.echo(f"{finding.level.capitalize() + ':':<8} {one_line(finding.text, 1000)}")
        unchecked = "" if broker.actors else " Name your modules to have their time limits checked too."
        click.echo(f"Found {plural(problems, 'problem') if problems else 'no problems'}.{unchecked}")
    if problems:
        raise click.exceptions.Exit(1)


def _on_broker(broker: Broker) -> Iterator[Finding]:
    declared = {name for name, queue in broker.queues.items() if not isinstance(queue, Broadcast)}
    try:
        snapshot = inspection.snapshot(sorted(declared | broker.backend.queues().keys()))
    except Error as error:
        yield Finding("problem", "broker", str(error))
        return
    snapshot = replace(snapshot, queues=[q for q in snapshot.queues if q.exists or q.name in declared])
    if not snapshot.queues:
        text = f"The namespace {broker.settings.namespace!r} has no queues yet. Is JOBS_NAMESPACE right?"
        yield Finding("note", "undeclared", text)
    yield from (unfit := list(broker.backend.check()))
    if snapshot.queues and not unfit:  # A misspelt namespace must not get queues of its own.
        yield from broker.backend.check_delays()
    # Redis has a check of its own.
    yield from (finding for finding in inspection.diagnose(snapshot) if finding.code != "redis")
    spans = {
        f"The time limit of {name}": Plan(broker, actor).time_limit / 1000
        for name, actor in broker.actors.items()
    }
    spans["The setting longest_hold"] = broker.settings.longest_hold
    yield from broker.backend.check_holds(spans)
