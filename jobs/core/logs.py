"""The log of our commands: readable lines or JSON, each with the id of the job that wrote it."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a job must not move the cursor of whoever reads it."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


class _Readable(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        job = f" [{record.actor} {record.job_id}]" if hasattr(record, "job_id") else ""  # type: ignore[attr-defined]
        line = f"{self.formatTime(record)} {record.levelname:<7} [{record.process}] {record.name}{job}: "
        return (line + record.message).replace("\n", "\n    ")

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        fields |= {
            name: getattr(record, name) for name in ("job_id", "actor", "attempt") if hasattr(record, name)
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields, default=str)


def about(job: Any) -> dict[str, Any]:
    """The `extra` of a log record about a job."""
    return {"job_id": job.id, "actor": job.actor_name, "attempt": job.attempt}


def set_up(level: str = "info", style: str = "text", running_job: Callable[[], Any] = lambda: None) -> None:
    """Log to standard error. An application that has set up logging itself keeps its handlers."""

    def name_the_job(record: logging.LogRecord) -> bool:
        if not hasattr(record, "job_id") and (job := running_job()) is not None:
            vars(record).update(about(job))
        return True

    root = logging.getLogger()
    for handler in [each for each in root.handlers if isinstance(each.formatter, _Readable | _Json)]:
        root.removeHandler(handler)
    if not root.handlers:
        root.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(_Json() if style == "json" else _Readable())
        root.setLevel(level.upper())
    for handler in root.handlers:
        handler.addFilter(name_the_job)
    for name, logger in list(root.manager.loggerDict.items()):
        if name.partition(".")[0] == "jobs" and isinstance(logger, logging.Logger):
            logger.disabled = False  # dictConfig silences existing loggers unless told not to.
    if not logging.getLogger("jobs").level:
        logging.getLogger("jobs").setLevel(level.upper())
    logging.getLogger("pika").setLevel(logging.WARNING)


class OutageLog:
    """Logs a trouble once when it begins, and once when it ends."""

    def __init__(self, log: logging.Logger, begins: str, ends: str) -> None:
        self.problem: str | None = None
        self._log, self._begins, self._ends = log, begins, ends

    def note(self, problem: object) -> None:
        """The present trouble, or None."""
        before, self.problem = self.problem, None if problem is None else str(problem)
        if before is None and problem is not None:
            self._log.warning(self._begins, problem)
        elif before is not None and problem is None:
            self._log.info(self._ends)
