"""`jobsctl purge`"""

from __future__ import annotations

import click

from jobs.app import loader
from jobs.client.hooks import Middleware
from jobs.core.errors import ConfigError
from jobs.core.queues import queue_named
from jobs.core.text import suggest


@click.command("purge")
@click.argument("queue")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def command(queue: str, yes: bool) -> None:
    """Delete the jobs that are ready in QUEUE. Running, delayed and dead ones stay."""
    broker, queue = loader.load(discover=False), queue.strip()
    known = broker.backend.queues()
    found = queue_named(queue, known.get(queue, 0))
    if queue.endswith(":dead") or len(queue) > 150 or not (depth := broker.backend.depths([found])[0]):
        namespace = broker.settings.namespace
        raise ConfigError(
            f"There is no queue {queue!r} in the namespace {namespace!r}.{suggest(queue, known)}"
        )
    if not yes:
        click.confirm(f"Delete {depth.ready:,} jobs from {queue}?", abort=True)
    deleted = broker.backend.purge(found)
    for each in broker.middleware:
        if isinstance(each, Middleware):
            each.after_purge(queue)
    click.echo(f"Deleted {deleted:,} jobs from {queue}.")
