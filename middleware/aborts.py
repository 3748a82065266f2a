"""Makes dramatiq-abort interrupt a job, where it would interrupt the thread that ran its hook.

For an async job that is a thread which serves other jobs by then.
"""

from __future__ import annotations

import sys
from typing import Any

from jobs.client.hooks import Middleware
from jobs.core.job import Job, running_job


class Aborts(Middleware):
    def before_worker_boot(self, broker: Any, worker: Any) -> None:
        if "dramatiq_abort" in sys.modules:
            from dramatiq_abort import Abortable

            if abortable := broker.find(Abortable):
                _redirect(abortable.manager, worker)


def _redirect(manager: Any, worker: Any) -> None:
    from dramatiq_abort.abort_manager import Abort, AbortRequest

    def abort(job: Job) -> None:
        if not worker.interrupt(job, job.verdict, Abort):  # Its function has yet to start, or has just ended.
            manager.abortable_messages[job.id] = job
            manager.abort_requests[job] = AbortRequest(job.id, 0)

    manager.get_current_thread, manager.do_abort = running_job, abort
