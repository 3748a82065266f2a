"""The log of our commands: readable lines or JSON, each with the id of the job that wrote it."""

from __future__ import annotations

import json
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from jobs.core.text import shorten

_LONGEST_TEXT = 16_000
_OF_A_JOB = ("job_id", "actor", "attempt")
_SECRETS = "_jobs_secrets"
_NOT_EXTRA = {*vars(logging.makeLogRecord({})), *_OF_A_JOB}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a job must not move the cursor of whoever reads it."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


class _Formatter(logging.Formatter):
    def formatTime(self, record: logging.LogRecord, datefmt: str | None = None) -> str:
        """In UTC, since an application may move its own processes to another zone than their parent's."""
        return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")

    def formatException(self, ei: Any) -> str:
        return shorten(super().formatException(ei), _LONGEST_TEXT)


class _Readable(_Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        job = f" [{getattr(record, 'actor', '')} {record.job_id}]" if hasattr(record, "job_id") else ""
        line = f"{self.formatTime(record)} {record.levelname:<7} [{record.process}] {record.name}{job}: "
        return (line + record.message).replace("\n", "\n    ")

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class _Json(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = {
            "time": self.formatTime(record),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        fields |= {name: getattr(record, name) for name in _OF_A_JOB if hasattr(record, name)}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        elif record.exc_text:
            fields["traceback"] = record.exc_text
        return json.dumps(fields, default=str)


class _Console(logging.StreamHandler):  # type: ignore[type-arg]
    """Our handler, which leaves out what one of the application's has already written to the console."""

    def __init__(self, style: str) -> None:
        super().__init__()
        self.setFormatter(_Json() if style == "json" else _Readable())

    def emit(self, record: logging.LogRecord) -> None:
        logger = logging.getLogger(record.name)
        while logger.parent is not None:
            if any(record.levelno >= each.level and each.filter(record) for each in _consoles(logger)):
                return
            logger = logger.parent
        super().emit(record)


def about(job: Any) -> dict[str, Any]:
    """The `extra` of a log record about a job."""
    facts = {"job_id": job.id, "actor": job.actor_name, "attempt": job.attempt}
    return facts | {_SECRETS: job.secrets} if job.secrets else facts


def _hide_secrets(record: logging.LogRecord) -> bool:
    """Handlers format an exception anew, and may show its frames' variables, so they get only its text."""
    if (secrets := vars(record).pop(_SECRETS, None)) is None:
        return True
    try:
        text = record.getMessage()
    except Exception:  # The handler would print the format and its arguments.
        text, record.args = f"{record.msg} (its arguments do not fit)", ()
    if (hidden := secrets.hide(text)) != text:
        record.msg, record.args = hidden, ()
    if record.exc_info:
        text = logging.Formatter().formatException(record.exc_info)
        if (hidden := secrets.hide(text)) != text or _is_ours(record.name):
            record.exc_info, record.exc_text = None, shorten(hidden, _LONGEST_TEXT)
    for name in vars(record).keys() - _NOT_EXTRA:
        setattr(record, name, secrets.hide_within(getattr(record, name)))
    return True


for _name in ("jobs.job", "jobs.worker"):  # Jobs also end outside workers, as in the test kit.
    logging.getLogger(_name).addFilter(_hide_secrets)


def set_up(level: str = "info", style: str = "text") -> None:
    """Log to standard error. An application that has set up logging itself keeps its handlers."""
    root, ours = logging.getLogger(), _Console(style)
    root.handlers[:] = [each for each in root.handlers if not isinstance(each, _Console)]
    if not root.handlers:
        root.addHandler(ours)
        root.setLevel(level.upper())
    for logger in [root, *root.manager.loggerDict.values()]:
        if isinstance(logger, logging.Logger):
            for each in _consoles(logger):
                if each.formatter is None or (style == "json" and type(each.formatter) is logging.Formatter):
                    each.setFormatter(ours.formatter)
            # dictConfig silences existing loggers unless told not to.
            logger.disabled &= not _is_ours(logger.name)
    if not logging.getLogger("jobs").level:
        logging.getLogger("jobs").setLevel(level.upper())
    logging.getLogger("pika").setLevel(logging.WARNING)
    if not logging.getLogger("botocore").level:
        logging.getLogger("botocore").setLevel(logging.WARNING)  # Its debug lines hold session tokens.


@contextmanager
def while_loading(style: str) -> Iterator[None]:
    """Give what is logged at import our format, and leave the application free to set up logging itself.

    `logging.warning()` would set it up in passing, by a bare `basicConfig()`.
    """
    before = logging.basicConfig, logging.lastResort

    def basic_config(**options: Any) -> None:
        if options:
            before[0](**options)

    logging.basicConfig, logging.lastResort = basic_config, _Console(style)
    try:
        yield
    finally:
        logging.basicConfig, logging.lastResort = before


def name_jobs(running_job: Callable[[], Any]) -> None:
    """Have every record name the running job, whichever handler gets it. Ours are also cut to size.

    A record factory would not do: `extra` may not overwrite what that has set.
    """
    make = logging.Logger.makeRecord

    def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        if (job := running_job()) is not None:
            if not hasattr(record, "job_id"):
                vars(record).update(about(job) | vars(record))
            elif job.secrets:
                vars(record).setdefault(_SECRETS, job.secrets)
        _hide_secrets(record)
        if _is_ours(record.name):
            if len(text := record.getMessage()) > _LONGEST_TEXT:
                record.msg, record.args = shorten(text, _LONGEST_TEXT), ()
            if record.exc_info:
                record.exc_text = _Formatter().formatException(record.exc_info)
        return record

    logging.Logger.makeRecord = make_record  # type: ignore[method-assign]


def _consoles(logger: logging.Logger) -> list[logging.Handler]:
    return [each for each in logger.handlers if getattr(each, "stream", None) in (sys.stdout, sys.stderr)]


def _is_ours(name: str) -> bool:
    return name.partition(".")[0] == "jobs"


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
