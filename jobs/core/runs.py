"""A workflow's run and its record, as plain values."""

from __future__ import annotations

import logging
from contextvars import ContextVar
from typing import Any, Literal, get_args

import msgspec
from dramatiq import Message

from jobs.core import encryption
from jobs.core.limits import LONGEST_KEY
from jobs.core.text import shorten

log = logging.getLogger("jobs.workflow")

State = Literal[
    "pending",
    "running",
    "waiting",
    "stopped",
    "cancelling",
    "compensating",
    "compensation_failed",
    "done",
    "failed",
    "cancelled",
]
STATES: tuple[str, ...] = get_args(State)
ENDED = ("done", "failed", "cancelled")
ACTIVE = ("running", "waiting", "stopped")  # Its function has yet to end.
OPEN = ("queued", "running")  # The states of a step whose job has not ended.
OPTION = "workflow_step"
MOST_STEPS = 20_000
MOST_BYTES = 64 * 2**20  # Of all the arguments and results in one record.
MOST_SIGNALS = 1000  # That wait for one run.

LEASE = 10.0  # Seconds after which another worker sends what a run's last change called for.
_LONGEST_ERROR = 2000

in_workflow = ContextVar("jobs.in_workflow", default=False)


class Run(msgspec.Struct, gc=False):
    number: int
    id: str
    workflow: str
    queue: str
    state: str
    started_at: float
    updated_at: float
    wake_at: float | None = None  # When a worker is next to look at it: for a timer, or to send again.
    expires_at: float | None = None
    epoch: int = 0  # Rises when its record is cut, so that no worker trusts a copy from before.
    generation: int = 0  # How often it has continued as new.
    open_steps: int = 0
    length: int = 0  # Of its record, in entries.
    size: int = 0
    spares: int = 0  # Done steps that a retry has cut from its record. Their positions are negative.
    patches: str = "[]"
    waits_for: str | None = None  # A signal's name.
    ends_as: str | None = None  # Once it has failed or been cancelled.
    failed_from: int | None = None  # The positions of the call that failed it.
    failed_to: int | None = None
    parent: str | None = None  # A Mark.
    error: str | None = None
    crashes: int = 0  # Of processes while they replayed it, since its last whole replay.

    def become(self, state: str, now: float, wake_at: float | None) -> None:
        self.state, self.updated_at, self.wake_at, self.waits_for = state, now, wake_at, None


class Step(msgspec.Struct, gc=False):
    """One entry of a record. Position 0 is the start, which also gets the run's result."""

    position: int
    kind: str  # start, step, child, undo, sleep, signal or value.
    name: str
    state: str  # queued, running, waiting, done, failed or cancelled. An undo begins as ready.
    created_at: float
    arguments: str | None = None  # A JSON object. This and the result are stored as results are.
    sensitive: str = ""
    job_id: str | None = None
    due_at: float | None = None
    ended_at: float | None = None
    result: str | None = None
    reason: str | None = None
    error: str | None = None
    body: bytes | None = None  # Its job, for as long as it may have to be sent.


class Mark(msgspec.Struct, frozen=True):
    """What a step's job carries. Each send is another `copy`, and only the first to arrive runs."""

    run: int
    run_id: str
    position: int
    job_id: str
    copy: str | None = None
    has_result: bool = True  # Nobody reads a compensation's.
    generation: int = 0


class Ending(msgspec.Struct, frozen=True):
    """How an attempt at a step ended. With the state "queued", another follows."""

    mark: Mark
    state: str
    result: str | None = None
    reason: str | None = None
    error: str | None = None


def mark_of(message: Message[Any]) -> Mark | None:
    try:
        return msgspec.convert(message.options.get(OPTION), Mark | None)
    except msgspec.ValidationError as error:
        log.warning("A job's option %r is not one of ours, and is ignored: %s", OPTION, error)
        return None


def check_name(name: object, what: str, error: type[Exception]) -> str:
    text = name.strip() if isinstance(name, str) else ""
    if not (0 < len(text) <= LONGEST_KEY and text.isprintable()):
        raise error(f"{name!r:.80} cannot name {what}. Use 1 to {LONGEST_KEY} printable characters.")
    return text


def stored_error(text: str) -> str:
    return encryption.encrypt(shorten(text, _LONGEST_ERROR).replace("\0", "\\x00"))
