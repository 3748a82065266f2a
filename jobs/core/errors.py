"""The exceptions that applications catch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class Error(Exception):
    """The base of every error that this package raises."""


class ConfigError(Error, ValueError):
    """A setting, a declaration or something on the broker is wrong."""


class InvalidJob(Error, ValueError, TypeError):
    """The job cannot be sent as it is. Nothing was stored."""


class QueueFull(Error):
    """The queue is at its limit. Nothing was stored."""


class BrokerUnavailable(Error):
    """The broker could not be reached, or takes no messages now. `messages` were not stored."""

    def __init__(self, text: str, messages: Sequence[Any] = ()) -> None:
        super().__init__(text)
        self.messages = list(messages)


class SendTimeout(Error):
    """`messages` were written but never confirmed, so they may or may not run.

    After `bulk()`, `unsent` holds those that are known not to be stored.
    """

    def __init__(self, text: str, messages: Sequence[Any] = (), unsent: Sequence[Any] = ()) -> None:
        super().__init__(text)
        self.messages = list(messages)
        self.unsent = list(unsent)


class RedisUnavailable(Error):
    """Redis could not be reached, or takes no writes now."""


class DatabaseUnavailable(Error):
    """The database could not be reached, or takes no work now."""


class StepFailed(Error):
    """A workflow's step is dead. `reason` is its dead letter's, and `error` the text of its exception."""

    def __init__(self, step: str, reason: str, error: str = "") -> None:
        super().__init__(step, reason, error)
        self.step, self.reason, self.error = step, reason, error

    def __str__(self) -> str:
        why = "" if self.reason == "failed" else f" ({self.reason})"
        return f"The step {self.step} has failed{why}. {self.error}".strip()


class RunFailed(Error):
    """The run of a workflow has no result, as it has failed or was cancelled."""


class WaitTimeout(Error, TimeoutError):
    """A signal, or the end of a run, did not come in time."""


OUTAGES = (DatabaseUnavailable, RedisUnavailable, BrokerUnavailable, SendTimeout)

for _kind in (Error, *Error.__subclasses__()):
    _kind.__module__ = "jobs.errors"  # Tracebacks, spans and stored task results name them so.
