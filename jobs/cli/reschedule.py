"""`jobsctl reschedule`"""

from __future__ import annotations

from datetime import datetime, timedelta

import click

from jobs.app import loader
from jobs.cli import values
from jobs.core.durations import format_duration
from jobs.history import reschedule


@click.command("reschedule")
@click.argument("job_id", metavar="ID")
@click.option("--delay", type=values.seconds, metavar="TIME", help="Such as 15m.")
@click.option("--at", type=values.instant, metavar="TIME", help="Such as 2030-01-31T09:00Z.")
def command(job_id: str, delay: float | None, at: datetime | None) -> None:
    """Run a delayed or held job now, or at another time."""
    if delay is not None and at is not None:
        raise click.UsageError("Give --delay or --at, not both.")
    broker = loader.load(discover=False)
    was = reschedule(job_id, delay=None if delay is None else timedelta(seconds=delay), at=at)
    if (seconds := at.timestamp() - broker.clock() if at else delay or 0) > 0:
        click.echo(f"{job_id} is due in {format_duration(seconds)}.")
    elif was == "held":
        click.echo(f"{job_id} is tried next. Its limits, a pause and its order still apply.")
    else:
        click.echo(f"{job_id} is queued.")
