"""`jobsctl cancel`, `pause` and `resume`"""

from __future__ import annotations

import shlex

import click

from jobs.app import loader
from jobs.inspection.control import cancel_and_report, id_of, pause, resume
from jobs.inspection.depths import find_queue

_KEY = click.option("--key", help="Only the held jobs of this key, such as one tenant.")


@click.command("cancel")
@click.argument("ids", nargs=-1, required=True)
def cancel_command(ids: tuple[str, ...]) -> None:
    """Cancel jobs by their IDS. A waiting job is dropped when its turn comes, and a running one is interrupted."""
    loader.load(discover=False)
    for message_id in [id_of(each) for each in ids]:
        click.echo(cancel_and_report(message_id))


@click.command("pause")
@click.argument("queues", nargs=-1, required=True)
@_KEY
def pause_command(queues: tuple[str, ...], key: str | None) -> None:
    """Have all workers stop starting the jobs of QUEUES. Running jobs finish, and sends are still accepted."""
    broker = loader.load(discover=False)
    for name in [find_queue(broker, queue) for queue in queues]:
        pause(name, key=key)
        what = name if key is None else shlex.join([name, "--key", key])
        click.echo(f"Paused {_named(name, key)}. To undo it, run: jobsctl resume {what}")


@click.command("resume")
@click.argument("queues", nargs=-1, required=True)
@_KEY
def resume_command(queues: tuple[str, ...], key: str | None) -> None:
    """Let paused QUEUES run again."""
    loader.load(discover=False)
    for queue in queues:
        resume(queue, key=key)
        click.echo(f"Resumed {_named(queue.strip(), key)}.")


def _named(queue: str, key: str | None) -> str:
    return queue if key is None else f"the key {key!r} of {queue}"
