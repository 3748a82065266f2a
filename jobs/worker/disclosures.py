"""What only a worker process can find out, and tells those who watch."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cached_property

from jobs.app.broker import Broker
from jobs.core.background import Periodic
from jobs.core.outline import Outline, outline_of
from jobs.core.queues import Broadcast, WorkQueue
from jobs.redis import outlines

_GOOD_FOR = 5.0


class Disclosures:
    def __init__(self, broker: Broker, worker_id: str, queues: Sequence[WorkQueue]) -> None:
        self._broker, self._id = broker, worker_id
        self._broadcasts = [queue for queue in queues if isinstance(queue, Broadcast)]
        self._counted: tuple[float, dict[str, int]] = (0.0, {})

    def chores(self) -> list[Periodic]:
        renewal = Periodic(
            "outlines", lambda: outlines.renew(self._broker.store, self._id, self._outlines), 10
        )
        return [renewal, Periodic("backlogs", self._count, 1)] if self._broadcasts else [renewal]

    def backlogs(self) -> dict[str, int]:
        """The ready copies in this process's own queue of each broadcast, as far as they are known."""
        at, counts = self._counted
        return counts if time.monotonic() - at < _GOOD_FOR else {}

    @cached_property
    def _outlines(self) -> dict[str, Outline]:
        partial = bool(self._broker.hooks("before_process_message"))
        actors = self._broker.actors | self._broker.aliases
        return {name: outline_of(actor, partial=partial) for name, actor in actors.items()}

    def _count(self) -> None:
        counts = {queue.name: self._broker.backend.own_backlog(queue) for queue in self._broadcasts}
        self._counted = time.monotonic(), {name: n for name, n in counts.items() if n is not None}
