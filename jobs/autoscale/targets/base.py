"""What the autoscaler asks of a platform, and the choice of which workers may go."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from jobs.core.errors import Error

TIMEOUT = 10.0
"""Seconds that one call to a platform may take."""

Id = TypeVar("Id", bound=Hashable)


class TargetError(Error):
    """A platform could not be read or changed."""


@dataclass(frozen=True, slots=True)
class Worker:
    """One `jobsctl worker`, with all its processes."""

    host: str
    pid: int
    threads: int = 1
    busy: int = 0
    at_risk: bool = False
    """Whether it runs a job that may outlast the grace period of a stop."""
    queues: frozenset[str] = frozenset()


class Target(ABC):
    """A platform. Its methods raise `TargetError`, and never guess."""

    name: str
    """Names the pool in logs, metrics and the lease. It holds no secret."""
    startup = 20.0
    """Seconds that a new worker is assumed to need, until one has been timed."""
    recheck = 0.0
    """Seconds for which a count may be relied on."""
    patience = 6 * TIMEOUT
    """Seconds that one change may take."""

    def owns(self, worker: Worker) -> bool:
        """Whether a worker of the watched queues is in the pool. Few platforms can rule that out."""
        return True

    @abstractmethod
    def count(self, workers: Sequence[Worker]) -> int:
        """How many workers have been asked for, leaving out those that are stopping."""

    @abstractmethod
    def scale(self, current: int, wanted: int, workers: Sequence[Worker]) -> int:
        """Move towards `wanted` as far as busy workers allow, and return the new count."""

    def stand_down(self) -> None:  # noqa: B027
        """Another autoscaler has taken over."""

    def close(self) -> None:  # noqa: B027
        """The autoscaler is exiting."""


class Unmanaged(Target):
    """Workers that something else scales, for a dry run."""

    def __init__(self, queues: Sequence[str]) -> None:
        self.name = f"unmanaged:{','.join(sorted(queues)) or '*'}"

    def count(self, workers: Sequence[Worker]) -> int:
        return len(workers)

    def scale(self, current: int, wanted: int, workers: Sequence[Worker]) -> int:
        return current


def removable(ids: Sequence[Id], workers: Sequence[Worker], key: Callable[[Worker], Id]) -> list[Id]:
    """The members of a pool that can stop without cutting a job short, the least busy first.

    A member with no heartbeat is normally still starting. But while some worker at risk matches
    no member, it may be that one under another name.
    """
    busy: dict[Id, int] = dict.fromkeys(ids, -1)
    at_risk = {key(worker) for worker in workers if worker.at_risk}
    for worker in workers:
        if key(worker) in busy:
            busy[key(worker)] = max(busy[key(worker)], 0) + worker.busy
    if at_risk - busy.keys():
        at_risk |= {member for member in ids if busy[member] < 0}
    return sorted((member for member in reversed(ids) if member not in at_risk), key=busy.__getitem__)


def trim_from_end(hosts: Sequence[str], wanted: int, workers: Sequence[Worker]) -> int:
    """The count that spares workers at risk, where the platform removes the last host first."""
    free = set(removable(hosts, workers, lambda worker: worker.host))
    count = len(hosts)
    while count > wanted and hosts[count - 1] in free:
        count -= 1
    return count
