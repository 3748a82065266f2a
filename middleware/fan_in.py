"""Counts the members of a fan-out as they end, and sends its callback after the last.

The state is closed only once the callback is confirmed, and the member is acked only after that. So after a
crash at any point, the member's next delivery finds the state complete and open, and sends the callback.
"""

from __future__ import annotations

import dataclasses
import logging
from typing import TYPE_CHECKING, Any

import dramatiq
import msgspec

from jobs.client.hooks import Middleware
from jobs.client.sender import Send, capture
from jobs.core import envelope
from jobs.core.arguments import encode_result
from jobs.core.conversion import to_wire
from jobs.core.errors import OUTAGES, Error, InvalidJob
from jobs.core.fan_in import OPTION, DeadMember, Place, Progress, Verdict
from jobs.core.job import Job
from jobs.core.logs import about
from jobs.core.outcomes import Dead, Defer, Done, Outcome
from jobs.core.text import shorten
from jobs.redis.fan_in import FanInState

if TYPE_CHECKING:
    from jobs.app.broker import Broker
    from jobs.database.fan_ins import FanInRows

    State = FanInState | FanInRows

log = logging.getLogger("jobs.job")
MOST_DEAD_LISTED = 1000
_MAX_ERROR = 300
# A worker of the first release sends the stored message whatever became of the members. So where that matters,
# it is a job of this name. Such a worker leaves it to a newer one, which then chooses the callback.
CHOOSER = "fan-out:choose"


class Callback(msgspec.Struct):
    """A fan-out's callback, as it is stored."""

    message: str
    slot: str | None  # The parameter for the report. "*" is after the positional arguments.

    def with_report(self, id: str, progress: Progress, dead: list[DeadMember]) -> dramatiq.Message[Any]:
        message = envelope.decode(self.message.encode())
        report = to_wire({"id": id, **vars(progress), "dead": dead})
        if self.slot == "*":
            return message.copy(args=(*message.args, report))
        return message.copy(kwargs={**message.kwargs, self.slot: report}) if self.slot else message


class Callbacks(Callback, omit_defaults=True):
    """`then`, or the chooser with the two that it stands for."""

    on_success: Callback | None = None
    on_failure: Callback | None = None

    def choose(self, progress: Progress) -> Callback | None:
        if self.on_success is None and self.on_failure is None:
            return self
        return self.on_failure if progress.failed else self.on_success


def state_of(broker: Broker, id: str, *, database: bool) -> State:
    if not database:
        return FanInState(broker.store, id)
    found = broker.database
    from jobs.database.fan_ins import FanInRows

    return FanInRows(found, id)


def send_callback(broker: Broker, state: State) -> bool:
    """False if the fan-out is to stay open, since a replay of its dead members may yet earn the callback."""
    stored, progress = state.callback(), state.progress()
    if not stored or not progress:
        return True
    callback = msgspec.json.decode(stored, type=Callbacks).choose(progress)
    if callback is None:
        if progress.failed:
            text = "The fan-out %r has %d failed members, so its on_success is not sent."
            log.warning(text, state.id, progress.failed)
        return not progress.failed
    dead, now = state.dead(MOST_DEAD_LISTED), int(broker.clock() * 1000)
    while True:
        # For max_age, it is as old as its sending.
        message = dataclasses.replace(callback.with_report(state.id, progress, dead), message_timestamp=now)
        try:
            broker.enqueue(message, delay=message.options.get("delay"))
        except InvalidJob as error:
            if dead:  # The report lists as many as fit.
                dead = dead[: len(dead) // 2]
                continue
            broker.bury(envelope.decode(callback.message.encode()), error)
        return True


class FanIn(Middleware):
    without_actor = True

    def needs_options(self, actor: dramatiq.Actor[Any, Any]) -> bool:
        return True

    def wants(self, job: Job) -> bool:
        return OPTION in job.options

    def admit(self, job: Job) -> Outcome | None:
        if not self.broker.settings.database_url and (place := _place(job.options)) and place.database:
            log.warning("Its fan-out is counted in a database, which this worker lacks.", extra=about(job))
            return Defer(5, "database")
        return Done("chosen") if job.actor_name == CHOOSER else None

    def conclude(self, job: Job, outcome: Outcome) -> Outcome:
        """A success is counted before its idempotency key is used up, or a crash would lose its result."""
        if isinstance(outcome, Done) and not _is_sent_again(job) and (place := _place(job.options)):
            state = self._state(place)
            due = job.actor_name == CHOOSER or self._is_due(place, _count(job, outcome, place, state))
            if due and send_callback(self.broker, state):
                job.state[OPTION] = state
        return outcome

    def commit(self, job: Job, outcome: Outcome) -> None:
        """A death is counted once its letter is stored, where the callback may look for it."""
        if isinstance(outcome, Done) and OPTION in job.state:
            job.state[OPTION].close(self.broker.settings.dead_retention)
        elif isinstance(outcome, Dead) and (place := _place(job.options)):
            self._count_death(place, _dead(place, job.message, outcome.reason, job.error_text(outcome)))

    def wants_send(self, send: Send) -> bool:
        return OPTION in send.message.options

    def after_send(self, send: Send, error: Error | None) -> None:
        if send.status == "dropped" and (place := _place(send.message.options)):
            why = "An equal job was waiting, or its queue was sampling."
            self._count_death(place, _dead(place, send.message, "dropped", why))

    def _state(self, place: Place) -> State:
        return state_of(self.broker, place.id, database=place.database)

    def _count_death(self, place: Place, member: DeadMember) -> None:
        broker, state = self.broker, self._state(place)
        if self._is_due(place, state.died(member)):
            with capture() as sends:
                ended = send_callback(broker, state)
            try:
                broker.sender.store(sends)
            except OUTAGES:
                raise
            except Error as error:
                broker.bury(sends[0].message, error)
            if ended:
                state.close(broker.settings.dead_retention)

    @staticmethod
    def _is_due(place: Place, verdict: Verdict) -> bool:
        if verdict == "unknown" and not place.gather:
            log.warning("The count of the fan-out %r is gone, so no callback follows its members.", place.id)
        return verdict == "complete" and not place.gather


def _place(options: dict[str, Any]) -> Place | None:
    try:
        return msgspec.convert(options[OPTION], Place)
    except msgspec.ValidationError as error:
        log.warning("A job's option %r is not one of ours, and is ignored: %s", OPTION, error)
        return None


def _is_sent_again(job: Job) -> bool:
    """An application's own Retries ends a failed attempt as done, and sends the next itself."""
    return any(send.message.message_id == job.id for send in job.follow_ups)


def _count(job: Job, outcome: Done, place: Place, state: State) -> Verdict:
    if outcome.reason == "cancelled":
        return state.died(_dead(place, job.message, "cancelled", ""))
    if job.options.get("pipe_target") and not outcome.reason:
        return state.passed(place.index, job.id)
    try:
        result = encode_result(job.result)
    except ValueError as error:
        if place.gather:
            return state.died(_dead(place, job.message, "result", f"The answer cannot be kept: {error}"))
        log.warning("The job succeeded, but its result cannot be kept: %s", error, extra=about(job))
        result = encode_result(None)
    return state.succeeded(place.index, result, job.id)


def _dead(place: Place, message: dramatiq.Message[Any], reason: str, error: str) -> DeadMember:
    return DeadMember(place.index, message.message_id, message.actor_name, reason, shorten(error, _MAX_ERROR))
