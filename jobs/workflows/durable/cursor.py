"""One pass of a workflow's function over its run's record: where it stands, and what it adds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import msgspec
from dramatiq import Actor, Message

from jobs.app.broker import Broker
from jobs.core import encryption
from jobs.core.errors import InvalidJob
from jobs.core.runs import MOST_BYTES, MOST_STEPS, Run, Step, stored_error
from jobs.workflows.durable.record import Entry

_WORDS = {
    "step": "the step {}",
    "child": "the child workflow {}",
    "undo": "the compensation {}",
    "sleep": "a sleep",
    "signal": "a wait for {!r}",
    "value": "flow.{}()",
}
_REFUSAL = "refusal"
_ADVICE = "Let a step do more work, use child workflows, or call flow.continue_as_new()."


class Halt(BaseException):
    """Leaves the function, past its `except Exception`. With no `misfit` and no `successor`, the run waits."""

    def __init__(self, misfit: str = "", successor: Message[Any] | None = None) -> None:
        super().__init__(misfit)
        self.misfit, self.successor = misfit, successor


class Cursor:
    """It reads no database, and changes neither the run nor its entries."""

    def __init__(self, broker: Broker, run: Run, entries: Sequence[Entry], now: float) -> None:
        self.broker, self.run, self.entries, self.now = broker, run, entries, now
        self.position = 1  # Of the next call.
        self.new: list[Step] = []
        self.size = run.size
        self.patches = dict.fromkeys(msgspec.json.decode(run.patches), True)
        self.halted: Halt | None = None
        self.failures: list[tuple[Exception, int, int]] = []  # Each with the positions of its call.
        self.inherited: dict[str, Any] = {}  # The options that every step gets.

    @property
    def replaying(self) -> bool:
        return self.position < len(self.entries)

    def next(self, kind: str, name: str) -> Entry | None:
        """The entry of this call, or None if the call is new."""
        if self.halted is not None:  # A `finally` block must not go on where the function was left.
            raise self.halted
        if self.position >= len(self.entries):
            return None
        entry = self.entries[self.position]
        step = entry.step
        if step.kind == "value" and step.name == _REFUSAL:
            self.position += 1
            raise self.failure(InvalidJob(encryption.readable(step.error or "")))
        if step.kind != kind or (step.name != name and not self._is_alias(step, name)):
            self.misfit(f"the code has {_WORDS[kind].format(name)}")
        self.position += 1
        return entry

    def next_job(
        self, kind: str, name: str, actor: Actor[Any, Any] | None, given: dict[str, Any]
    ) -> Entry | None:
        if (entry := self.next(kind, name)) is None:
            return None
        try:
            changed = entry.changed_argument(actor, given)
        except InvalidJob as error:
            self.misfit(f"its arguments cannot be read. {error}", entry)
        if changed is not None:
            self.misfit(f"the code gives it another {changed!r}", entry)
        return entry

    def result(self, entry: Entry, actor: object = None) -> Any:
        try:
            return entry.result(actor)
        except (InvalidJob, ValueError) as error:
            self.misfit(str(error), entry)

    def add(self, make: Callable[[], Sequence[Step]]) -> None:
        """Add a call's steps, or else its refusal, which the function may catch and so must meet in each replay."""
        try:
            self._append(self._allowed(make()))
        except InvalidJob as error:
            refusal = Step(0, "value", _REFUSAL, "failed", self.now, ended_at=self.now, reason="rejected")
            refusal.error = stored_error(str(error))
            self._append([refusal])
            self.failure(error)
            raise

    def failure(self, error: Exception, count: int = 1) -> Exception:
        """Note that the last `count` entries gave this error, so that a retry knows where to begin."""
        self.failures.append((error, self.position - count, self.position - 1))
        return error

    def halt(self, halt: Halt) -> NoReturn:
        self.halted = self.halted or halt
        raise self.halted

    def misfit(self, why: str, entry: Entry | None = None) -> NoReturn:
        self.halt(Halt(self.explain(why, entry)))

    def explain(self, why: str, entry: Entry | None = None) -> str:
        step = (entry or self.entries[self.position]).step
        what = _WORDS[step.kind].format(step.name)
        return f"At step {step.position:,} the record has {what}, but {why.removesuffix('.')}."

    def _allowed(self, new: Sequence[Step]) -> Sequence[Step]:
        """A run that is being cancelled may only note how to undo what it has done."""
        if self.run.ends_as is not None and any(step.kind not in ("undo", "value") for step in new):
            self.halt(Halt())
        if self.position + len(new) > MOST_STEPS + 1:
            raise InvalidJob(f"The run would pass the limit of {MOST_STEPS:,} steps. {_ADVICE}")
        if self.size + sum(len(step.arguments or "") for step in new) > MOST_BYTES:
            raise InvalidJob(f"The run's record would pass the limit of {MOST_BYTES // 2**20} MiB. {_ADVICE}")
        return new

    def _append(self, new: Sequence[Step]) -> None:
        for step in new:
            step.position, self.position = self.position, self.position + 1
            self.size += len(step.arguments or "")
        self.new += new

    def _is_alias(self, step: Step, name: str) -> bool:
        actor = self.broker.actor_named(step.name) if step.job_id else None
        return actor is not None and actor is self.broker.actor_named(name)
