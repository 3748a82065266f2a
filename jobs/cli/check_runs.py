"""The deploy check's part for workflows: whether the open runs can go on with the code in this process."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from jobs.app.broker import Broker
from jobs.core.errors import InvalidJob
from jobs.core.queues import queue_named
from jobs.core.runs import ACTIVE, ENDED, STATES, Run, Step
from jobs.core.sensitive import Secrets
from jobs.inspection.deploy_check import Check
from jobs.workflows.durable.cursor import Cursor
from jobs.workflows.durable.record import Entry
from jobs.workflows.durable.replay import TIME_LIMIT, Stopped, Waits, replay_in_time
from jobs.workflows.durable.starting import Starter, check_database, starters

_STARTED = [state for state in STATES if state not in (*ENDED, "pending")]
_EXAMPLES = 3
_MOST_RUNS, _MOST_BYTES = 20, 2**20  # Of the records that are read together. A larger one is read alone.
_PARTICULARS = re.compile(r"^At step [\d,]+|a wait for (['\"]).*?\1|: .*", re.DOTALL)

Kind = Literal["workflow", "replay", "job"]


@dataclass
class RunProblem:
    """The runs of one workflow that have the same cause. `why` is the first one's."""

    workflow: str
    kind: Kind
    why: str
    count: int = 0
    examples: list[str] = field(default_factory=list)


@dataclass
class RunReport:
    checked: int = 0
    problems: list[RunProblem] = field(default_factory=list)
    skipped: int = 0  # Each would cost the whole time limit, as an earlier run of its workflow has.


def check_runs(broker: Broker, check: Check) -> RunReport:
    """It locks nothing and changes nothing."""
    check_database(broker, [each for each in starters(broker.served()) if check.covers(each.queue_name)])
    return _RunCheck(broker, check).run() if broker.settings.database_url else RunReport()


class _RunCheck:
    def __init__(self, broker: Broker, check: Check) -> None:
        self._broker, self._check = broker, check
        self._problems: dict[tuple[str, Kind, str], RunProblem] = {}
        self._hanging: set[str] = set()

    def run(self) -> RunReport:
        report = RunReport()
        for run, steps in _records(self._broker):
            if run.workflow in self._hanging:
                report.skipped += 1
                continue
            entries, ours = [*map(Entry, steps)], self._covers(run)
            misfit = (ours and self._misfit_of_code(run, entries)) or self._misfit_of_jobs(entries, ours)
            report.checked += bool(ours or misfit)
            if misfit:
                self._note(run, entries, *misfit)
        report.problems = sorted(self._problems.values(), key=lambda each: -each.count)
        return report

    def _covers(self, run: Run) -> bool:
        """By the queue that it began on, or the one that its workflow has now."""
        starter = self._broker.actor_named(run.workflow)
        return self._check.covers(run.queue) or (
            starter is not None and self._check.covers(starter.queue_name)
        )

    def _misfit_of_code(self, run: Run, entries: Sequence[Entry]) -> tuple[Kind, str] | None:
        if not isinstance(self._broker.actor_named(run.workflow), Starter):
            return "workflow", f"There is no workflow {run.workflow!r}."
        if run.state not in ACTIVE:  # What is on record is compensated, whatever the function does now.
            return None
        cursor, began = Cursor(self._broker, run, entries, self._broker.clock()), time.monotonic()
        (verdict,) = replay_in_time([cursor])
        if isinstance(verdict, Stopped):
            if time.monotonic() - began > TIME_LIMIT:
                self._hanging.add(run.workflow)
            return "replay", verdict.why
        if isinstance(verdict, Waits) and cursor.replaying:  # A worker would learn it once the steps end.
            return "replay", cursor.explain("the code waits for the steps before it")
        return None

    def _misfit_of_jobs(self, entries: Sequence[Entry], ours: bool) -> tuple[Kind, str] | None:
        """Open steps and compensations are sent as they were recorded, and not as the new code calls them."""
        for entry in (each for each in entries[1:] if each.step.body is not None):
            what = f"Its {'compensation' if entry.step.kind == 'undo' else 'step'} {entry.step.name}"
            try:
                message = entry.message()
            except InvalidJob as error:
                if ours:
                    return "job", f"{what} cannot be read. {error}"
                continue
            queue = self._broker.queues.get(message.queue_name) or queue_named(message.queue_name)
            if self._check.covers(queue.name) and (misfit := next(self._check.misfits(queue, message), None)):
                return "job", f"{what} would fail. {misfit[1]}"
        return None

    def _note(self, run: Run, entries: Sequence[Entry], kind: Kind, why: str) -> None:
        cause = run.workflow, kind, _PARTICULARS.sub("", why)
        if cause not in self._problems:
            shown = _without_values(why, entries) if kind == "replay" else why
            self._problems[cause] = RunProblem(run.workflow, kind, shown)
        problem = self._problems[cause]
        problem.count += 1
        problem.examples = [*problem.examples, run.id][:_EXAMPLES]


def _records(broker: Broker) -> Iterator[tuple[Run, list[Step]]]:
    """No transaction stays open while the application's code runs."""
    database, last = broker.database, ""
    from jobs.database import runs, steps

    while True:
        with database.transaction(write=False) as connection:
            page = runs.page_after(connection, database, last, _STARTED)
        if not page:
            return
        for batch in _batches(page):
            yield from steps.records(database, batch)
        last = page[-1].id


def _batches(page: Sequence[Run]) -> Iterator[Sequence[Run]]:
    for first in range(0, len(page), _MOST_RUNS):
        batch = page[first : first + _MOST_RUNS]
        yield from [batch] if sum(run.size for run in batch) <= _MOST_BYTES else ([run] for run in batch)


def _without_values(why: str, entries: Sequence[Entry]) -> str:
    """After the colon comes an exception's text, which may quote any of them. A deploy's log is not private."""
    values: list[Any] = []
    with suppress(InvalidJob):
        start = entries[0].message()
        values += start.args, start.kwargs
    for entry in entries:
        with suppress(InvalidJob):
            values.append(entry.arguments)
            values.append(entry.result())
    ours, colon, quoted = why.partition(": ")
    return ours + colon + Secrets([values], {}, ["0"]).hide(quoted)
