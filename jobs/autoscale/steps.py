"""The `steps` policy: a table from queue depth to worker count."""

import re
from dataclasses import dataclass
from itertools import pairwise

from jobs.autoscale.readings import SHORTEST_COOLDOWN, Bounds, Decision, Reading
from jobs.autoscale.window import Peak
from jobs.core.errors import ConfigError

DEFAULT_TABLE = "100:2,500:5,1000:10,5000:20,*:50"

_STEP = re.compile(r"(\*|[0-9]{1,12})\s*[:=]\s*([0-9]{1,6})")


@dataclass(frozen=True, slots=True)
class Table:
    """Pairs of a greatest depth and its workers, and the workers beyond the last pair."""

    steps: tuple[tuple[int, int], ...]
    beyond: int

    @classmethod
    def parse(cls, text: str) -> "Table":
        """Read a table such as `100:2,500:5,*:10`."""
        pairs = []
        for part in text.strip().rstrip(",").split(","):
            match = _STEP.fullmatch(part.strip())
            if match is None:
                raise ConfigError(
                    f"--steps: {part.strip()!r} is not DEPTH:WORKERS. Write the table as "
                    f"{DEFAULT_TABLE}, with no separators inside a number."
                )
            pairs.append((match[1], int(match[2])))
        *bounded, (last, beyond) = pairs
        if last != "*" or any(depth == "*" for depth, _ in bounded):
            raise ConfigError("--steps must end with one *:WORKERS, for any greater depth.")
        steps = tuple((int(depth), workers) for depth, workers in bounded)
        if any(a >= b for (a, _), (b, _) in pairwise(steps)):
            raise ConfigError("--steps: each depth must be greater than the one before it.")
        if any(a > b for (_, a), (_, b) in pairwise(pairs)):
            raise ConfigError("--steps: a greater depth cannot have fewer workers.")
        return cls(steps, beyond)

    def workers(self, depth: int) -> int:
        """Look up a depth."""
        return next((workers for limit, workers in self.steps if depth <= limit), self.beyond)


class StepPolicy:
    """Moves to another step once the depth has stayed there for long enough."""

    def __init__(
        self, bounds: Bounds, table: Table, *, up_after: float = 300, down_after: float = 900
    ) -> None:
        self._bounds = bounds
        self._table = table
        self._highest = Peak(max(down_after, SHORTEST_COOLDOWN))
        self._lowest = Peak(up_after)  # holds negated counts

    def interrupt(self) -> None:
        """Start both waits again."""
        self._highest.clear()
        self._lowest.clear()

    def decide(self, reading: Reading) -> Decision:
        """Look up the jobs that are running, or ready in a queue that is not paused."""
        depth = sum(q.running + (0 if q.paused else q.ready) for q in reading.queues)
        step = self._table.workers(depth)
        if not self._highest:
            # The unseen past counts as having called for the present number of workers.
            self._highest.add(reading.at, reading.count)
            self._lowest.add(reading.at, -reading.count)
        at_most = self._highest.add(reading.at, step)
        at_least = max(-self._lowest.add(reading.at, -step), self._table.workers(0))
        count = max(min(reading.count, at_most), at_least)
        reason = f"a depth of {depth:,} is the step of {step} workers"
        if count != step:
            reason += ", but it has not stayed there for long enough"
        return self._bounds.apply(count, reason)
