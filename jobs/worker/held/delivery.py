"""A held job in a worker's hands. To the executor it is a delivery like the broker's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from jobs.backends.outgoing import OutgoingLetter
from jobs.core import background, dead_letter, retry_state, sensitive
from jobs.core.errors import Error
from jobs.core.job import Job
from jobs.core.lines import HURRIED, RETRY
from jobs.core.queues import WorkQueue
from jobs.database.taking import Return, Taken

if TYPE_CHECKING:
    from jobs.worker.held.gates import Gates, OpenGate

LONGEST_PARK = 300.0  # No line is stranded, even if the change that should wake it is missed.


class HeldDelivery:
    gate: OpenGate | None = None  # None if nothing stands between it and a thread.
    refusal: tuple[float, str] | None = None  # For how long a guard has refused it, and the blocker.
    slot: str | None = None  # The blocker that its end frees.

    def __init__(self, taken: Taken, queue: WorkQueue, gates: Gates, number: int, must_leave: bool) -> None:
        self.id, self.body, self.redelivered = taken.id, taken.body, taken.redelivered
        self.headers: Mapping[str, Any] = msgspec.json.decode(taken.headers)
        self.line, self.key, self.held_at = taken.line, taken.line.key, taken.held_at
        self.cancelled = taken.expires_at == 0
        self.must_leave = must_leave or self.cancelled
        self.queue = queue
        self.number = number  # Counts up as jobs are taken.
        self._turn, self._gates = taken.turn, gates

    @property
    def live(self) -> bool:
        return self._gates.jobs.get(self.id) is self

    @property
    def delayed(self) -> bool:
        """Whether it is due, whatever its own time says."""
        return self.must_leave or HURRIED in self.headers

    @property
    def followed(self) -> bool:
        """Whether another job in this process waits behind the same limits."""
        return self.gate is not None and bool(self.gate.waiting or self.gate.offered)

    def admitted(self, slot: str | None) -> None:
        self.slot = slot
        self._gates.admit(self)

    def keep(self, state: str) -> None:
        """Its next try starts with this retry state."""
        self.headers = {**self.headers, retry_state.HEADER: state}

    def complete(self) -> None:
        self._gates.complete(self)

    def release(self) -> None:
        self._gates.release(self)

    def dead_letter(self) -> None:
        """No letter could be made of its story, so it gets a bare one. If that fails too, it stays held."""

        def confirmed(error: Error | None) -> None:
            self.refusal = None if error is None else (LONGEST_PARK, "broker")
            background.later(0, self.release if error else self.complete)

        broker, name = self._gates.broker, dead_letter.id_for(self.body)
        story = dead_letter.Story(
            id=name, queue=self.queue.name, reason="malformed", error=self.why_moved(), died_at=broker.clock()
        )
        options: dict[str, Any] = {}
        sensitive.mark(options, sensitive.places_in_headers(self.headers))
        letter = OutgoingLetter.of(self.queue, story, self.body, broker.settings.dead_retention, options)
        broker.backend.send(letter, confirmed, None)

    def why_moved(self) -> str:
        return "The worker could not store this held job's own dead letter. Its log says why."

    def as_return(self) -> Return:
        wait, blocker = self.refusal or (None, None)
        wait = wait if wait is None else min(wait, LONGEST_PARK)
        return Return(self.id, msgspec.json.encode(self.headers), self.line.id, self._turn, wait, blocker)

    # An ordered job's retry waits at the front of its line.

    def hold(self, job: Job, seconds: float | None) -> None:
        if seconds is not None:
            self.headers = {name: value for name, value in self.headers.items() if name != HURRIED}
            self.keep(job.state["retry_state"])
            self.refusal = seconds, RETRY
        self.release()

    def finish(self, job: Job) -> None:
        pass
