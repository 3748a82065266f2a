"""Durable workflows on PostgreSQL with several worker processes, on servers of its own."""

import random
from collections.abc import Callable, Sequence

import click

from benchmarks.held.rig import Rig
from benchmarks.options import some_of
from benchmarks.publishing import DOCS, conditions, rewrite
from benchmarks.workflows import faults, rival, speeds

publishing = click.option("--publish", is_flag=True, help="Also rewrite these figures in the docs.")

sizing = click.option("--size", type=click.FloatRange(0.01), default=1.0, help="Scales every count.")


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("faults", help=faults.__doc__)
@click.option("--sagas", type=click.IntRange(1), default=2000, show_default=True)
@click.option("--seed", type=int, default=lambda: random.randrange(1000), help="Decides the faults.")
@publishing
def run_faults(sagas: int, seed: int, publish: bool) -> None:
    where = conditions("sqlalchemy", "psycopg")
    with Rig() as rig:
        click.echo(verdict := faults.run(rig, sagas, seed))
    if publish:
        rewrite(DOCS / "faults.md", "sagas", f"{where}\n\n{verdict}")
    if not verdict.passed:
        raise click.ClickException(f"The logs, the ledger and the records are in {verdict.kept_in}.")


@main.command("dbos", help=rival.__doc__)
@some_of("--set-ups", rival.SET_UPS, "What to run in place of the best of each kind", rival.BEST)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@sizing
@publishing
def run_race(set_ups: tuple[str, ...], rounds: int, size: float, publish: bool) -> None:
    where = conditions("sqlalchemy", "psycopg", *{name.partition("-")[0] for name in set_ups} - {"jobs"})
    with Rig() as rig:
        show("dbos", f"{rival.race(rig, set_ups, size, rounds)}\n\n{where}", publish)


def add_speed(measure: Callable[[Rig, float], str], postgres_config: Sequence[str] = ()) -> None:
    @main.command(measure.__name__, help=measure.__doc__)
    @sizing
    @publishing
    def run(size: float, publish: bool) -> None:
        where = conditions()
        with Rig(postgres_config) as rig:
            show(measure.__name__, f"{measure(rig, size)}\n\n{where}", publish)


def show(section: str, text: str, publish: bool) -> None:
    click.echo(text)
    if publish:
        rewrite(DOCS / "benchmarks.md", section, text)


add_speed(speeds.idle, speeds.COUNTING)
add_speed(speeds.wide)
add_speed(speeds.loop)
main()
