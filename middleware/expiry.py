"""`max_age`: a job that has waited too long is dead as `expired`, before any guard spends a turn on it."""

from __future__ import annotations

from typing import Any

import dramatiq
from dramatiq.middleware import AgeLimit, SkipMessage

from jobs.client.hooks import Middleware
from jobs.core.durations import format_duration
from jobs.core.job import Job
from jobs.core.outcomes import Dead, Outcome


class Expiry(Middleware):
    _default: float | None = None

    def applies_to(self, actor: dramatiq.Actor[Any, Any]) -> bool:
        self._default = self.broker.find(AgeLimit).max_age
        return True

    def needs_options(self, actor: dramatiq.Actor[Any, Any]) -> bool:
        return not actor.options.get("max_age", self._default)

    def wants(self, job: Job) -> bool:
        return bool(self._limit(job))

    def admit(self, job: Job) -> Outcome | None:
        age, limit = self.broker.clock() - job.message_timestamp / 1000, self._limit(job) / 1000
        if age < limit:
            return None
        job.stuff_exception(SkipMessage("Message age limit exceeded"))  # Its result, as in Dramatiq.
        return Dead(
            "expired", f"The job is {format_duration(age)} old, and max_age is {format_duration(limit)}."
        )

    def deadline(self, job: Job) -> float | None:
        """When it expires, in seconds since the epoch."""
        limit = self._limit(job)
        return max((job.message_timestamp + limit) / 1000, 1) if limit else None

    def _limit(self, job: Job) -> Any:
        return job.options.get("max_age") or (job.actor and job.actor.options.get("max_age", self._default))
