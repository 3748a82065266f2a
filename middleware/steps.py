"""The jobs that are steps of a workflow: each claims its step before it runs, and is acked once it is recorded."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import dramatiq

from jobs.client.hooks import Middleware
from jobs.core.arguments import checked_result
from jobs.core.errors import ConfigError, DatabaseUnavailable
from jobs.core.grouping import Grouped
from jobs.core.job import Job
from jobs.core.logs import OutageLog, about
from jobs.core.outcomes import Again, Dead, Defer, Done, Outcome
from jobs.core.runs import OPTION, Ending, Mark, mark_of, stored_error

if TYPE_CHECKING:
    from jobs.database.runs import Start

log = logging.getLogger("jobs.job")

_REST = 1.0  # Seconds for which no thread asks a database that has failed.


class Steps(Middleware):
    """It is the last guard: a job that waits for a limit asks nothing, and no key is spent before the record."""

    without_actor = True

    def __init__(self) -> None:
        # A process that advances runs records their steps in the same transaction.
        self.hand_over: Callable[[Ending], Future[None]] | None = None
        self.nudge: Callable[[], None] = lambda: None  # Says that a run has just become due.
        self.create = Grouped(self._create)
        self._claim, self._write = Grouped(self._claim_all), Grouped(self._write_all)
        self._outage = OutageLog(log, "The steps of workflows wait. %s", "The steps of workflows run again.")
        self._resting_until = 0.0

    def needs_options(self, actor: dramatiq.Actor[Any, Any]) -> bool:
        return True

    def wants(self, job: Job) -> bool:
        return OPTION in job.options

    def admit(self, job: Job) -> Outcome | None:
        if job.actor is None or (mark := mark_of(job.message)) is None:
            return None
        if time.monotonic() >= self._resting_until:
            try:
                outcome = None if self._claim(mark) else self._refusal(job, mark)
            except (ConfigError, DatabaseUnavailable) as error:
                self._outage.note(error)
                self._resting_until = time.monotonic() + _REST
            else:
                self._outage.note(None)
                return outcome
        return Defer(random.uniform(1, 2), "database")

    def conclude(self, job: Job, outcome: Outcome) -> Outcome:
        """A failed attempt is noted before its retry is published, which another worker may start at once."""
        if any(send.message.message_id == job.id for send in job.follow_ups):  # By the application's Retries.
            job.state[OPTION] = "unended"
        again = isinstance(outcome, Again) or (isinstance(outcome, Defer) and job.started)
        if (again or job.state.get(OPTION) == "unended") and (mark := mark_of(job.message)):
            self._record(Ending(mark, "queued", error=stored_error(job.error_text(outcome))), wait=True)
        return outcome

    def commit(self, job: Job, outcome: Outcome) -> Future[None] | None:
        if OPTION in job.state or not isinstance(outcome, Done | Dead) or not (mark := mark_of(job.message)):
            return None
        return self._record(_ending(job, mark, outcome), wait=False)

    def reset(self) -> None:
        self._resting_until = 0.0

    def _refusal(self, job: Job, mark: Mark) -> Outcome:
        from jobs.database import steps

        failed = steps.has_failed(self.broker.database, mark)
        job.state[OPTION] = "refused"
        if not failed:
            return Done("duplicate")
        why = (
            f"This step is on record as failed. Retry its run instead: jobsctl workflows retry {mark.run_id}"
        )
        return Dead("rejected", why)

    def _record(self, ending: Ending, *, wait: bool) -> Future[None] | None:
        if self.hand_over is None:
            return self._write(ending)
        return self.hand_over(ending).result() if wait else self.hand_over(ending)

    def _create(self, starts: list[Start]) -> list[bool]:
        from jobs.database import runs

        made = runs.create(self.broker.database, starts)
        self.nudge()
        return made

    def _claim_all(self, marks: list[Mark]) -> list[bool]:
        database = self.broker.database
        from jobs.database import steps

        return steps.claim(database, marks)

    def _write_all(self, endings: list[Ending]) -> list[None]:
        try:
            database = self.broker.database
            from jobs.database import steps

            return steps.record(database, endings)
        except DatabaseUnavailable:
            raise
        except Exception as error:  # Only an outage keeps the job from its ack.
            self._outage.note(error)
            raise DatabaseUnavailable(f"A step could not be recorded. {error}") from error


def _ending(job: Job, mark: Mark, outcome: Done | Dead) -> Ending:
    if isinstance(outcome, Dead) or outcome.reason == "cancelled" or job.error is not None:
        return Ending(mark, "failed", reason=outcome.reason, error=stored_error(job.error_text(outcome)))
    try:
        return Ending(mark, "done", checked_result(job.actor, job.result) if mark.has_result else None)
    except ValueError as error:
        why = job.hide(f"It was skipped, so {error}." if outcome.reason else f"It succeeded, but {error}.")
        log.warning("The step has failed. %s", why, extra=about(job))
        return Ending(mark, "failed", reason=outcome.reason or "result", error=stored_error(why))
