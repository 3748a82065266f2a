"""Measure sends near a queue's max_length, beside sends to a queue that has none."""

import logging
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

import jobs
from benchmarks.publishing import conditions, number, table
from jobs.dev.servers import RabbitMQ, Redis
from support.app import App

TASKS = """
    import jobs

    def nothing(): ...

    names = "free small smaller full dropping".split()
    on = {name: jobs.actor(nothing, actor_name=name, queue_name=name) for name in names}
"""
# Each case's queue and limits. A worker drains the first three queues, and the others are filled.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "No limit": ("free", {}),
    "max_length=100, block": ("small", {"max_length": 100, "when_full": "block"}),
    "max_length=10, block": ("smaller", {"max_length": 10, "when_full": "block"}),
    "Full at 1,000, reject": ("full", {"max_length": 1000}),
    "Full at 1,000, drop_oldest": ("dropping", {"max_length": 1000, "when_full": "drop_oldest"}),
}


def rate(send: Callable[[], object], seconds: float, *, bulk: bool) -> float:
    """Sends a second, whether stored or refused."""
    count, began = 0, time.perf_counter()
    with jobs.bulk() if bulk else nullcontext():
        while time.perf_counter() - began < seconds:
            count += 1
            with suppress(jobs.QueueFull):
                send()
    return count / (time.perf_counter() - began)


@click.command(help=__doc__)
@click.option("--seconds", type=click.FloatRange(0.1), default=2.0, help="The length of each round.")
@click.option("--rounds", type=click.IntRange(1), default=3)
def main(seconds: float, rounds: int) -> None:
    about, rows = conditions(), []
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        rabbitmq = RabbitMQ(directory / "rabbitmq").start()
        stack.callback(rabbitmq.kill)
        redis = stack.enter_context(Redis(directory / "redis"))
        app = stack.enter_context(closing(App(directory, rabbitmq.url, redis.url, "limits")))
        app.write(TASKS)
        app.cli("declare", "tasks", check=True)
        app.worker("--queues", "free,small,smaller")
        actors = app.load().on
        for title, (queue, limits) in CASES.items():
            with jobs.bulk():
                for _ in range(1000):
                    actors[queue].send()
            jobs.queue(queue, **limits)
            measure = partial(rate, actors[queue].send, seconds)
            medians = [statistics.median(measure(bulk=bulk) for _ in range(rounds)) for bulk in (False, True)]
            rows.append([title, *map(number, medians)])
            actors[queue].broker.flush(queue)
    click.echo(f"{table(['Queue', 'Sends/s, one at a time', 'In bulk()'], rows)}\n\n{about}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*BlockingConnection")
    logging.getLogger("jobs.job").disabled = True  # It has a line for each dropped job.
    main()
