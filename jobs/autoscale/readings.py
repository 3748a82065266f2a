"""What a scaling policy is told, and what it answers. Times are in seconds."""

from dataclasses import dataclass
from typing import Protocol

SHORTEST_COOLDOWN = 3.0
"""Workers report once a second, so a job that has just been taken is in no reading for a while."""


@dataclass(frozen=True, slots=True)
class QueueLoad:
    """One queue at one moment. `finished` and `run_seconds` are running totals."""

    name: str
    ready: int = 0
    running: int = 0
    finished: int = 0
    run_seconds: float = 0.0
    throttled: int = 0
    paused: bool = False
    partitions: int | None = None
    limited: bool = False
    """Whether the queue is known to have an actor with a rate or concurrency limit."""


@dataclass(frozen=True, slots=True)
class Reading:
    """The queues and their workers at the time `at`, on any clock that never goes back."""

    at: float
    queues: tuple[QueueLoad, ...]
    count: int
    """Workers that the platform has been asked for, started or not."""
    online: int
    """Workers that are taking jobs."""
    threads: int
    """Jobs that one worker runs at once."""
    others: int = 0
    """Workers outside the pool that take the same jobs."""


@dataclass(frozen=True, slots=True)
class Decision:
    """How many workers there should be, and why."""

    count: int
    reason: str


@dataclass(frozen=True, slots=True)
class Bounds:
    """The fewest and the most workers allowed."""

    minimum: int
    maximum: int

    def apply(self, count: int, reason: str) -> Decision:
        """Keep a count within the bounds, and say so where that changes it."""
        if count > self.maximum:
            return Decision(self.maximum, f"{reason}; the maximum is {self.maximum}")
        if count < self.minimum:
            return Decision(self.minimum, f"{reason}; the minimum is {self.minimum}")
        return Decision(count, reason)


class Policy(Protocol):
    """Turns a series of readings into decisions, with no I/O and no clock of its own."""

    def decide(self, reading: Reading) -> Decision:
        """Take in the next reading."""

    def interrupt(self) -> None:
        """Note that readings were missed, so that the gap does not count as quiet time."""
