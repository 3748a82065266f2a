"""`jobsctl check`"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import click

from jobs.app import loader
from jobs.cli import terminal, values
from jobs.core.text import plural
from jobs.inspection.deploy_check import MOST_READ, Place, Report, check

_UNSEEN = {
    "delayed": "delayed or waiting for a retry, in any queue",
    "parked": "that came due while their queue was missing",
    "ordered": "in the partitions of {queue}",
    "unread": f"in {{queue}} that workers took first, or that are behind its first {MOST_READ:,}",
    "in_workers": "of {queue} that workers are running or have fetched",
}


@click.command("check")
@click.argument("modules", nargs=-1, metavar="MODULE...")
@click.option(
    "--queues", "-Q", type=values.names, metavar="A,B", help="Only these, and not the whole namespace."
)
@click.option("--strict", is_flag=True, help="Also fail if there are jobs that it could not see.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object.")
def command(modules: tuple[str, ...], queues: list[str] | None, strict: bool, as_json: bool) -> None:
    """Fail if these modules lack the actor of a waiting job, or cannot take its arguments. Nothing is consumed."""
    report = check(loader.load(modules), queues or ())
    if as_json:
        terminal.echo_json(report)
    else:
        click.echo("\n".join(_lines(report)))
    if report.problems or (strict and report.unseen):
        raise SystemExit(1)


def _lines(report: Report) -> Iterator[str]:
    for each in report.problems:
        whose = f" of {each.actor}" if each.actor else ""
        yield terminal.one_line(f"{_counted(each.counts)}{whose} in {each.queue} would fail.", 600)
        yield f"  Why: {terminal.one_line(each.why, 600)}"
        yield f"  For example: {terminal.one_line(each.example, 600)}"
    failing = sum(count for each in report.problems for count in each.counts.values())
    yield f"Checked {_counted(report.checked)}: {f'{failing:,}' if failing else 'none'} would fail."
    for unseen in report.unseen:
        if unseen.count is None:
            yield "Not seen: the jobs that workers are running or have fetched. Redis cannot say how many."
        else:
            yield f"Not seen: {plural(unseen.count, 'job')} {_UNSEEN[unseen.what].format(queue=unseen.queue)}."


def _counted(counts: Mapping[Place, int]) -> str:
    places = ", ".join(f"{count:,} {place}" for place, count in counts.items())
    return plural(sum(counts.values()), "job") + (f" ({places})" if places else "")
