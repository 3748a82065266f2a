"""`jobsctl migrate`"""

from __future__ import annotations

import json
import signal
import threading
from contextlib import closing
from dataclasses import asdict

import click

from jobs.app import loader
from jobs.app.broker import Broker
from jobs.cli import values
from jobs.core.errors import ConfigError
from jobs.core.queues import check_queue_name
from jobs.migration import moving
from jobs.migration.sources import DEAD, DELAYED, Source, open_source


@click.group("migrate")
def command() -> None:
    """Move messages over from another framework."""


@command.command("dramatiq")
@click.argument("modules", metavar="[MODULE]...", nargs=-1)
@click.option("--queues", "-Q", type=values.names, help="The queues to move, as in: default,emails")
@click.option("--from", "url", metavar="URL", help="Dramatiq's RabbitMQ or Redis, if it is not our RabbitMQ.")
@click.option("--redis-namespace", default="dramatiq", help="The namespace of Dramatiq's RedisBroker.")
@click.option("--dry-run", is_flag=True, help="Count, and move nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the counts as JSON.")
def dramatiq(
    modules: tuple[str, ...],
    queues: list[str] | None,
    url: str | None,
    redis_namespace: str,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Move a stock Dramatiq deployment's queued, delayed and dead messages over.

    It moves the queues of the actors in MODULE, or those of --queues. Stop Dramatiq's workers first. It can be
    interrupted at any time, and run again.
    """
    broker, stop = loader.load(modules), threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):  # The page in hand is finished, so nothing is repeated.
        signal.signal(number, lambda *_: stop.set())
    counts = []
    with closing(open_source(url, broker.settings, redis_namespace.strip())) as source:
        for name in _choose(broker, source, queues):
            if not stop.is_set():
                moved = (
                    moving.survey(source, name) if dry_run else moving.move(broker, source, name, stop.is_set)
                )
                counts.append(moved)
                if not as_json:
                    click.echo(_describe(moved, dry_run))
    if as_json:
        click.echo(json.dumps([asdict(moved) for moved in counts]))
    if stop.is_set():
        raise click.ClickException("Interrupted. Nothing is lost: run it again to move the rest.")
    if not dry_run:
        _check_finished(counts)


def _choose(broker: Broker, source: Source, given: list[str] | None) -> list[str]:
    names = [check_queue_name(name.removesuffix(DELAYED).removesuffix(DEAD)) for name in given or ()]
    if missing := [name for name in names if not moving.exists(source, name)]:
        raise ConfigError(f"Dramatiq has no queue {missing[0]!r} there. Nothing was moved. Is --from right?")
    names = names or [name for name in broker.queues if ":" not in name]
    if not names and (names := source.discover()) is None:  # type: ignore[assignment]
        names = ["default"]
        click.echo(
            "RabbitMQ cannot list its queues to us. For others than 'default', use --queues.", err=True
        )
    found = [name for name in dict.fromkeys(names) if moving.exists(source, name)]
    if names and not found:
        raise ConfigError(f"Dramatiq has none of these queues there: {', '.join(names)}. Is --from right?")
    if not found:
        click.echo("Dramatiq has no messages there.", err=True)
    return found


def _describe(moved: moving.Moved, dry_run: bool) -> str:
    counts = f"{moved.queued:,} queued, {moved.delayed:,} delayed and {moved.dead:,} dead"
    notes = (
        f" {moved.malformed:,} of them are not jobs, and are dead as malformed." if moved.malformed else ""
    )
    notes += " Dramatiq's workers are running, and may hold more." if moved.in_use else ""
    return f"{moved.queue}: {'would move' if dry_run else 'moved'} {counts}.{notes}"


def _check_finished(counts: list[moving.Moved]) -> None:
    if busy := [moved.queue for moved in counts if moved.in_use]:
        raise click.ClickException(
            f"Dramatiq's workers still hold messages of {', '.join(busy)}. Stop them, and run this again."
        )
    if left := sum(moved.left for moved in counts):
        raise click.ClickException(
            f"{left:,} messages are left: they were sent meanwhile, or are due in more than 366 days. "
            "Run this again once nothing sends to Dramatiq."
        )
