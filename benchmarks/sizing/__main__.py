"""Measure what a job costs the broker, Redis, the producer and the worker."""

import json
import math
import shutil
import time
import warnings
from collections.abc import Iterator

import click

from benchmarks import ROOT
from benchmarks.options import some_of
from benchmarks.publishing import DOCS, RESULTS, commit, conditions, number, rewrite, table
from benchmarks.race.track import STEP, Figures, open_track
from benchmarks.sizing.costs import Case, flowing, resting

# 990 ms is 8 ticks of the delay queues, and 1,865 ms is 15: one bit set, and four.
FLOWING = {
    "plain": Case("A small job, sent in bulk", 20_000),
    "single": Case("A small job, sent singly at 200/s", 300, rate=200),
    "large": Case("A job of 10 kB", 3000, {"payload": 10_000}),
    "one_hop": Case("Delayed, one hop", 2000, {"delay": "990ms"}),
    "four_hops": Case("Delayed, four hops", 2000, {"delay": "1865ms"}),
    "retried": Case("Retried once, one hop", 2000, {"retries": 1}),
    "ordered": Case("Ordered", 6000, {"options": {"order_by": "{key}"}}),
    "idempotent": Case("With an idempotency key", 3000, {"options": {"idempotency_key": "{key}"}}),
    "one_group": Case("An event for one group", 6000, {"groups": 1}),
    "four_groups": Case("An event for four groups", 2500, {"groups": 4}),
}
REPLICATED = {"replicated": Case("A small job in bulk, on three nodes", 15_000)}
RESTING = {
    "queued": Case("A small job in its queue", 10_000),
    "queued_large": Case("A job of 10 kB in its queue", 2000, {"payload": 10_000}),
    "dead": Case("A dead letter with a short traceback", 1500, {"dies": True}),
    "waiting": Case("A small job, delayed by an hour", 10_000, {"delay": "1h"}),
}
CASES = FLOWING | RESTING | REPLICATED
SAVED = ROOT / "build" / "sizing.json"
COLUMNS = {
    "broker_cpu": "Broker CPU, µs",
    "disk_bytes": "Disk bytes written",
    "entries": "Log entries",
    "syncs": "Disk syncs",
    "producer_cpu": "Producer CPU, µs",
    "worker_cpu": "Worker CPU, µs",
}
GOAL = 100_000
HEADROOM = 2


def measure(names: tuple[str, ...], size: float) -> Iterator[tuple[str, Figures]]:
    for nodes, cases in ((1, FLOWING | RESTING), (3, REPLICATED)):
        if chosen := {name: case for name, case in cases.items() if name in names}:
            with open_track(nodes) as track:
                for name, case in chosen.items():
                    how, started = resting if name in RESTING else flowing, time.monotonic()
                    figures = how(track, case, STEP * max(1, round(case.count * size / STEP)))
                    shown = ", ".join(f"{figure} {number(value)}" for figure, value in figures.items())
                    click.echo(f"{name:13}{time.monotonic() - started:5.1f} s  {shown}", err=True)
                    yield name, figures


def measured(results: dict[str, Figures]) -> str:
    flows = [
        [case.title, *(number(results[name][column]) for column in COLUMNS)]
        for name, case in (FLOWING | REPLICATED).items()
    ]
    rests = [
        [case.title, number(results[name]["disk"]), number(results[name]["memory"])]
        for name, case in RESTING.items()
    ]
    hop = (results["four_hops"]["broker_cpu"] - results["one_hop"]["broker_cpu"]) / 3
    group = (results["four_groups"]["broker_cpu"] - results["one_group"]["broker_cpu"]) / 3
    key = results["idempotent"]
    return "\n\n".join(
        [
            table(["From send to ack, for each", *COLUMNS.values()], flows),
            f"So each further hop of a delay costs the broker {number(hop)} µs, and each further group of an "
            f"event {number(group)} µs. An idempotency key costs Redis {number(key['redis_cpu'])} µs, and "
            f"{number(key['redis_bytes'])} bytes until it expires.",
            table(["While it waits, for each", "Disk bytes", "Bytes of broker memory"], rests),
        ]
    )


def on_paper(results: dict[str, Figures]) -> str:
    job, queued, key = results["replicated"], results["queued"], results["idempotent"]

    def cores(micros: float) -> int:
        return math.ceil(micros / 1e6 * GOAL * HEADROOM)

    def gigabytes(each: float, seconds: float) -> str:
        return f"{number(each * GOAL * seconds / 1e9)} GB"

    lines = [
        ["Broker cores, all nodes together", cores(job["broker_cpu"]), "broker CPU on three nodes"],
        ["Queues", math.ceil(GOAL * HEADROOM / job["rate"]), f"the {number(job['rate'])} jobs/s of one here"],
        [
            "Disk writes, for each of three replicas",
            f"{number(job['disk_bytes'] * GOAL / 1e6)} MB/s",
            "disk bytes",
        ],
        ["Producer processes", cores(job["producer_cpu"]), "producer CPU, in bulk"],
        ["Worker processes, before the jobs' own work", cores(job["worker_cpu"]), "worker CPU"],
        ["Disk for a ten-minute backlog, each replica", gigabytes(queued["disk"], 600), "a waiting job"],
        ["Memory for that backlog, each replica", gigabytes(queued["memory"], 600), "a waiting job"],
        ["Redis cores, if every job had an idempotency key", cores(key["redis_cpu"]), "Redis CPU"],
        ["Redis memory for an hour of such keys", gigabytes(key["redis_bytes"], 3600), "bytes for a key"],
    ]
    return table([f"For {GOAL:,} small jobs a second", "On paper", "From"], lines)


@click.command(help=__doc__)
@click.option("--size", type=click.FloatRange(0.001), default=1.0, help="Scales the number of jobs.")
@some_of("--cases", CASES, "Measure only these, and keep the last figures of the others")
@click.option("--publish", is_flag=True, help="Also rewrite the figures in docs/sizing.md.")
def main(size: float, cases: tuple[str, ...], publish: bool) -> None:
    if publish and size < 1:
        raise click.UsageError("--publish needs the full size.")
    record = {"conditions": conditions("pika", "dramatiq"), "size": size, "results": {}}
    if len(cases) < len(CASES) and SAVED.exists() and (last := json.loads(SAVED.read_text()))["size"] == size:
        again = f"{last['conditions']} Measured again at commit `{commit()}`: {', '.join(cases)}."
        record = last | {"conditions": again}
    results = record["results"]
    SAVED.parent.mkdir(exist_ok=True)
    for name, figures in measure(cases, size):
        results[name] = figures
        SAVED.write_text(json.dumps(record) + "\n")
    if missing := [name for name in CASES if name not in results]:
        raise click.ClickException(f"The tables also need --cases {','.join(missing)}")
    sections = {"figures": f"{record['conditions']}\n\n{measured(results)}", "plan": on_paper(results)}
    click.echo("\n\n".join(sections.values()))
    if publish:
        RESULTS.mkdir(exist_ok=True)
        shutil.copy(SAVED, RESULTS)
        for section, text in sections.items():
            rewrite(DOCS / "sizing.md", section, text)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*BlockingConnection")
    main()
