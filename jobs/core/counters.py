"""Running totals of one process. Under the GIL each addition is whole, so they need no lock."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter

import msgspec

# Upper bounds in seconds. A histogram has one count more, for everything beyond the last.
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)
UNKNOWN_ACTOR = "(unknown)"
MOST_TOPICS = 1_000
OTHER_TOPICS = "(other topics)"


def _histogram() -> list[int]:
    return [0] * (len(BUCKETS) + 1)


class ActorCounts(msgspec.Struct):
    """One actor on one queue. The histograms count attempts that started, each in one bucket."""

    queue: str
    actor: str
    outcomes: dict[str, int] = {}  # By "kind:reason", such as "done:", "retried:error" or "dead:crash".
    run: list[int] = msgspec.field(default_factory=_histogram)
    run_seconds: float = 0.0
    wait: list[int] = msgspec.field(default_factory=_histogram)
    wait_seconds: float = 0.0

    def count_run(self, waited: float, ran: float) -> None:
        self.run[bisect_left(BUCKETS, ran)] += 1
        self.wait[bisect_left(BUCKETS, waited)] += 1
        self.run_seconds += ran
        self.wait_seconds += waited

    def count_outcome(self, kind: str, reason: str) -> None:
        key = f"{kind}:{reason}"
        self.outcomes.setdefault(key, 0)
        self.outcomes[key] += 1


class Counters:
    def __init__(self) -> None:
        self._actors: dict[tuple[str, str], ActorCounts] = {}
        self._sends: dict[tuple[str, str], int] = {}
        self.unrouted = Counter[str]()  # The events that nobody subscribed to, by topic.

    def of(self, queue: str, actor: str) -> ActorCounts:
        return self._actors.get((queue, actor)) or self._actors.setdefault(
            (queue, actor), ActorCounts(queue, actor)
        )

    def count_send(self, queue: str, status: str) -> None:
        key = queue, status
        self._sends.setdefault(key, 0)
        self._sends[key] += 1

    def count_unrouted(self, topic: str) -> None:
        topic = topic if topic in self.unrouted or len(self.unrouted) < MOST_TOPICS else OTHER_TOPICS
        self.unrouted.setdefault(topic, 0)
        self.unrouted[topic] += 1

    def actors(self) -> list[ActorCounts]:
        """A copy that no thread changes."""
        return [
            msgspec.structs.replace(each, outcomes=each.outcomes.copy(), run=each.run[:], wait=each.wait[:])
            for each in list(self._actors.values())
        ]

    def sends(self) -> list[tuple[str, str, int]]:
        """The queue, or ":events"; sent, unrouted, dropped, refused or failed; and how many."""
        return [(queue, status, count) for (queue, status), count in self._sends.copy().items()]
