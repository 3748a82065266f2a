"""A race's results as Markdown and as a chart."""

import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.publishing import number, spread, table
from benchmarks.race.contenders import CONTENDERS
from benchmarks.race.rows import ROWS
from benchmarks.race.targets import Results, Verdict, verdicts


class Column(NamedTuple):
    title: str
    row: str
    figure: str
    more_is_better: bool = True

    def values(self, results: Results) -> dict[str, list[float]]:
        return {name: figures[self.figure] for name, figures in results.get(self.row, {}).items()}


WORKERS = [
    Column("No-op jobs drained a second", "drain", "rate"),
    Column("100 ms waits finished a second", "async", "rate"),
    Column("Send to start, p50 in ms", "latency", "p50", more_is_better=False),
    Column("Send to start, p99 in ms", "latency", "p99", more_is_better=False),
    Column("Memory of the process in MB", "drain", "memory", more_is_better=False),
    Column("The same without mapped files", "drain", "heap", more_is_better=False),
    Column("Worker CPU per no-op job in µs", "drain", "cpu", more_is_better=False),
]
PRODUCERS = [
    Column("Sends a second, in bulk", "bulk", "rate"),
    Column("Sends a second, one thread", "send", "rate"),
    Column("Sends a second, 16 threads", "threads", "rate"),
]


def markdown(results: Results) -> str:
    sections = {
        "Targets": _targets(results),
        "Workers": _comparison(results, WORKERS),
        "Producers": _comparison(results, PRODUCERS),
        "Our worker on other work": "\n\n".join(filter(None, [_shapes(results), _million(results)])),
    }
    return "\n\n".join(f"### {title}\n\n{text}" for title, text in sections.items() if text)


def draw(results: Results, path: Path) -> None:
    """A bar for each median, with a line from the lowest run to the highest."""
    import matplotlib  # Slow to load, and only this needs it.
    from matplotlib.figure import Figure

    columns = [column for column in (*WORKERS, *PRODUCERS) if column.values(results)]
    lines = max(1, (len(columns) + 1) // 2)
    figure = Figure(figsize=(10, 2.7 * lines), layout="constrained")
    for place, column in enumerate(columns, start=1):
        values = column.values(results)
        medians = [statistics.median(runs) for runs in values.values()]
        lows, highs = [min(runs) for runs in values.values()], [max(runs) for runs in values.values()]
        colours = [{"jobs": "#1a66c2", "pika": "#d4d4d4"}.get(name, "#93a1b0") for name in values]
        axes = figure.add_subplot(lines, 2, place)
        axes.barh(list(values), medians, color=colours)
        axes.hlines(list(values), lows, highs, color="#222222", linewidth=1)
        for name, median, high in zip(values, medians, highs, strict=True):
            axes.annotate(number(median), (high, name), (4, 0), textcoords="offset points", va="center")
        better = "more" if column.more_is_better else "less"
        axes.set_title(f"{column.title} ({better} is better)", loc="left", fontsize=10, fontweight="bold")
        axes.set(xlim=(0, max(highs) * 1.18), xticks=[])
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "race"}):
        figure.savefig(path, metadata={"Date": None})


def _targets(results: Results) -> str:
    def line(verdict: Verdict) -> list[str]:
        target = verdict.target
        return [
            target.work,
            target.against + (f" ({verdict.rival})" if len(target.rivals) > 1 else ""),
            f"{'at most' if target.at_most else 'at least'} {target.bound:g}x",
            spread(verdict.ratios, "x"),
            "yes" if verdict.reached else "**no**",
        ]

    lines = [line(verdict) for verdict in verdicts(results)]
    return table(["Work", "Against", "Target", "Measured", "Reached"], lines) if lines else ""


def _comparison(results: Results, columns: list[Column]) -> str:
    measured = {column.title: values for column in columns if (values := column.values(results))}
    lines = [
        [name, *(spread(values[name]) if name in values else "" for values in measured.values())]
        for name in CONTENDERS
        if any(name in values for values in measured.values())
    ]
    return table(["", *measured], lines) if lines else ""


def _shapes(results: Results) -> str:
    lines = [
        [ROWS[key].title, spread(figures["rate"]), spread(figures["cpu"])]
        for key, row in results.items()
        if "cpu" in (figures := row.get("jobs", {}))
    ]
    return table(["Work", "Jobs a second", "Worker CPU per job in µs"], lines) if lines else ""


def _million(results: Results) -> str:
    if "million" not in results:
        return ""
    figures = results["million"]["jobs"]
    return (
        f"In the long run the worker process had {spread(figures['early'])} MB after a tenth of the jobs, "
        f"and at most {spread(figures['late'])} MB in the second half."
    )
