"""`jobsctl cancel`, `pause` and `resume`"""

from __future__ import annotations

import click

from jobs.app import loader
from jobs.inspection.control import cancel_and_report, id_of, pause, resume
from jobs.inspection.depths import find_queue


@click.command("cancel")
@click.argument("ids", nargs=-1, required=True)
def cancel_command(ids: tuple[str, ...]) -> None:
    """Cancel jobs by their IDS. A waiting job is dropped when its turn comes, and a running one is interrupted."""
    loader.load(discover=False)
    for message_id in [id_of(each) for each in ids]:
        click.echo(cancel_and_report(message_id))


@click.command("pause")
@click.argument("queues", nargs=-1, required=True)
def pause_command(queues: tuple[str, ...]) -> None:
    """Have all workers stop starting the jobs of QUEUES. Running jobs finish, and sends are still accepted."""
    broker = loader.load(discover=False)
    for name in [find_queue(broker, queue) for queue in queues]:
        pause(name)
        click.echo(f"Paused {name}. To undo it, run: jobsctl resume {name}")


@click.command("resume")
@click.argument("queues", nargs=-1, required=True)
def resume_command(queues: tuple[str, ...]) -> None:
    """Let paused QUEUES run again."""
    loader.load(discover=False)
    for queue in queues:
        resume(queue)
        click.echo(f"Resumed {queue.strip()}.")
