"""A signal to the worker's whole process group also ends the jobs' subprocesses, which is no fault of theirs."""

import signal
import time

from jobs.core.job import Job

# As Python reports a death by signal, and as a shell does.
_STATUSES = [status for n in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP) for status in (-n, 128 + n)]
_PATIENCE = 0.5

_signalled_at = 0.0


def note_group_signal() -> None:
    global _signalled_at
    _signalled_at = time.monotonic()


def was_hit(job: Job) -> bool:
    """Whether such a signal came while a job ran that has now failed."""
    causes = job.error, getattr(job.error, "__context__", None)
    if any(getattr(each, "returncode", None) in _STATUSES for each in causes):
        deadline = time.monotonic() + _PATIENCE  # The subprocess may have died before our handler ran.
        while _signalled_at < job.started and time.monotonic() < deadline:
            time.sleep(0.01)
    return _signalled_at >= job.started
