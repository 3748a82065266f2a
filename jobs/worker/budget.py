"""A bound on the bytes of the jobs that a process holds without running them. It lives on the I/O thread."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from jobs.core.job import Job

_RECOUNT = 0.01


class Budget:
    """Arrivals only add to `spent`, so the end of a job costs nothing. The jobs are counted when it runs out."""

    def __init__(self, limit: int, held: Callable[[], Iterable[Job]]) -> None:
        self.limit = limit
        self.spent = 0
        self._held = held
        self._counted = 0.0

    def exceeds(self, share: float) -> bool:
        """Whether more than this share of the limit is held."""
        if self.spent > share * self.limit and time.monotonic() - self._counted > _RECOUNT:
            self.spent = sum(len(job.delivery.body) for job in self._held())
            self._counted = time.monotonic()
        return self.spent > share * self.limit
