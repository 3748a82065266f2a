"""Judges sagas by the ledger that their steps wrote and by their records. It imports nothing of the product.

Each execution of a step makes a token and returns it. The next step and the compensation are given that token.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

STEPS = 5
PROMISES = (
    "Wrong state",
    "Wrong result",
    "Started after its record",
    "Started after its successor",
    "Wrong steps or compensations",
)


class Line(NamedTuple):
    """The "start" or the "end" of an execution of `name`, such as "do 2" or "undo 0"."""

    event: str
    time: float
    saga: int
    name: str
    attempt: int
    token: str
    given: str | None


class Recorded(NamedTuple):
    ended_at: float
    result: str | None


class Record(NamedTuple):
    state: str
    result: Any
    steps: Mapping[str, Recorded]  # Those that have ended, by name.


def failing_step(saga: int) -> int | None:
    """Every tenth saga fails, at each of its steps in turn."""
    return None if saga % 10 else saga // 10 % STEPS


def check(count: int, ledger: Sequence[Line], records: Mapping[int, Record]) -> dict[str, list[int]]:
    """The sagas that break each promise."""
    lines, broken = defaultdict(list), {promise: [] for promise in PROMISES}
    for line in ledger:
        lines[line.saga].append(line)
    for saga in range(count):
        for promise in set(_broken(saga, lines[saga], records.get(saga, Record("missing", None, {})))):
            broken[promise].append(saga)
    return broken


def repeats(ledger: Sequence[Line]) -> int:
    """Starts of an attempt beyond its first."""
    starts = Counter((line.saga, line.name, line.attempt) for line in ledger if line.event == "start")
    return starts.total() - len(starts)


def _broken(saga: int, lines: list[Line], record: Record) -> Iterator[str]:
    state, result, after_record, after_successor, order = PROMISES
    fails = failing_step(saga)
    done = range(STEPS if fails is None else fails)
    names = [f"do {step}" for step in done]
    names += [] if fails is None else [f"do {fails}", *(f"undo {step}" for step in reversed(done))]
    starts = [line for line in lines if line.event == "start"]
    if record.state != ("done" if fails is None else "failed"):
        yield state
    if list(dict.fromkeys(line.name for line in starts)) != names or record.steps.keys() != set(names):
        yield order
        return

    if any(line.time > record.steps[line.name].ended_at for line in starts):
        yield after_record
    if any(names.index(first.name) > names.index(second.name) for first, second in pairwise(starts)):
        yield after_successor

    tokens = [record.steps[f"do {step}"].result for step in done]
    given = {f"do {step}": token for step, token in enumerate([None, *tokens])}
    given |= {f"undo {step}": token for step, token in enumerate(tokens)}
    if record.result != (tokens if fails is None else None):
        yield result
    if any(line.given != given[line.name] for line in starts):
        yield result
    for name, successor in pairwise([*names, None]):
        began = next((index for index, line in enumerate(lines) if line.name == successor), len(lines))
        ends = [line.token for line in lines[:began] if (line.event, line.name) == ("end", name)]
        if not ends:
            yield order
        elif record.steps[name].result not in (None, *ends):
            yield result
