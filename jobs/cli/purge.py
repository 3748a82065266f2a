"""`jobsctl purge`"""

from __future__ import annotations

import click

from jobs.app import loader
from jobs.app.broker import Broker
from jobs.backends.base import Depth
from jobs.client.hooks import Middleware
from jobs.core.errors import ConfigError
from jobs.core.queues import WorkQueue, queue_named
from jobs.core.text import plural, suggest
from jobs.inspection import limits
from jobs.middleware.holding import Holding


@click.command("purge")
@click.argument("queue")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--key", help="Drop only the held jobs of this key.")
def command(queue: str, yes: bool, key: str | None) -> None:
    """Delete the jobs that are ready or held in QUEUE. Running, delayed and dead ones stay."""
    broker = loader.load(discover=False)
    found, depth = existing_queue(broker, queue)
    if key is not None:
        name = limits.keyed_queue(found.name)
        if not yes:
            click.confirm(f"Drop the held jobs of {key!r} in {name}?", abort=True)
        click.echo(
            f"Cancelled {plural(limits.drop_key(name, key), 'job')} of {key!r}. Workers drop them now."
        )
        return
    held = held_count(broker, found)
    if not yes:
        click.confirm(f"Delete {depth.ready + held:,} jobs from {found.name}?", abort=True)
    deleted = broker.purge(found)
    for each in broker.middleware:
        if isinstance(each, Middleware):
            each.after_purge(found.name)
    click.echo(f"Deleted {deleted:,} jobs from {found.name}.")


def existing_queue(broker: Broker, name: str) -> tuple[WorkQueue, Depth]:
    name, known = name.strip(), broker.backend.queues()
    found = queue_named(name, known.get(name, 0))
    if name.endswith(":dead") or len(name) > 150 or not (depth := broker.backend.depths([found])[0]):
        namespace = broker.settings.namespace
        raise ConfigError(f"There is no queue {name!r} in the namespace {namespace!r}.{suggest(name, known)}")
    return found, depth


def held_count(broker: Broker, queue: WorkQueue) -> int:
    return sum(each.held for each in broker.find(Holding).backlogs(queue.name).values())
