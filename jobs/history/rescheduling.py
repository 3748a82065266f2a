"""Moving a delayed or a held job to another time."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal
from uuid import UUID

import msgspec
from dramatiq import Message

from jobs.app.runtime import get_broker
from jobs.backends.base import raise_first
from jobs.backends.outgoing import OutgoingJob
from jobs.core import retry_state, sensitive
from jobs.core.envelope import new_id
from jobs.core.errors import ConfigError, Error, InvalidJob, RedisUnavailable
from jobs.core.history import Entry, drop_sensitive_body
from jobs.core.options import delay_of
from jobs.core.queues import queue_named
from jobs.history.searching import HISTORY_IS_OFF, held_entry, is_off, up_to_date
from jobs.inspection.control import id_of
from jobs.middleware.control import mark_of
from jobs.middleware.holding import SENT_AT
from jobs.redis import controls, tracks

if TYPE_CHECKING:
    from jobs.database.engine import Database

_NOTICE = 2.0  # The workers must have heard of the copy before the original comes due.
_PATIENCE = 1.0  # For a sender's entry to be written.


def reschedule(
    job_id: str | UUID | Message[Any], *, delay: str | timedelta | None = None, at: datetime | None = None
) -> Literal["delayed", "held"]:
    """Have a waiting job run now, after `delay`, or `at` a time. Returns the state that it was found in.

    A held job that is to run now goes to the front of its line, where its limits still apply.
    """
    job_id, broker = id_of(job_id), get_broker()
    seconds, database = delay_of(delay, at)(broker.clock()), up_to_date()
    from jobs.database import history, lines

    for _ in _tries():
        if _delay_held(database, job_id, seconds) if seconds else lines.hurry(database, job_id):
            return "held"
        if latest := {each.queue: each for each in history.read(database, [job_id], bodies=True)}.values():
            break
        if is_off(database):
            raise ConfigError(
                f"The job {job_id} is not held, and only the history knows delayed jobs. {HISTORY_IS_OFF}"
            )
    if not (delayed := [each for each in latest if each.state == "delayed"]):
        states = " and ".join(sorted({each.state for each in latest})) or "not in the history"
        raise Error(f"The job {job_id} is {states}. Only a delayed or a held job can be rescheduled.")
    for entry in delayed:
        _move_delayed(database, entry, seconds)
    return "delayed"


def _tries() -> Iterator[None]:
    deadline = time.monotonic() + _PATIENCE
    yield
    while time.monotonic() < deadline:
        time.sleep(0.1)
        yield


def _delay_held(database: Database, job_id: str, seconds: float) -> bool:
    """Its row goes only once the broker has confirmed the copy."""
    from jobs.database import history, lines

    entries, known = [], history.read(database, [job_id])
    with lines.removing(database, job_id) as removed:
        for job in removed:
            headers, entry = msgspec.json.decode(job.headers), held_entry(job, known)
            entry.body, entry.retry_state = job.body, headers.get(retry_state.HEADER)
            message = _message(entry, headers)
            sensitive.mark(message.options, sensitive.places_in_headers(headers))
            entries.append(_send_copy(entry, message, seconds))
            drop_sensitive_body(entries[-1], message)
    if entries and not is_off(database):
        history.write(database, entries)
    return bool(entries)


def _move_delayed(database: Database, entry: Entry, seconds: float) -> None:
    """The original is marked only once the copy is confirmed, so a failure may repeat the job but not lose it."""
    from jobs.database import history

    broker, name = get_broker(), f"The job {entry.job_id}"
    if (entry.due_at or 0) < broker.clock() + _NOTICE:
        raise Error(f"{name} is due within {_NOTICE:g} s, which is too soon to reschedule it.")
    if entry.body is None:
        raise Error(
            f"{name} is being rescheduled already, or is the retry of an ordered job or a broadcast, "
            "or has sensitive arguments and is not encrypted."
        )
    message = _message(entry, {})
    mark = mark_of(entry.queue, message, entry.retry_state)
    if controls.cancels_of(broker.store, [message.message_id]):  # It also shows that Redis is there.
        raise Error(f"{name} is cancelled.")
    if not history.set_body(database, entry, None):
        raise Error(f"{name} is being rescheduled already.")
    try:
        copy = _send_copy(entry, message, seconds)
    except Error:
        history.set_body(database, entry, entry.body)
        raise
    try:
        controls.add_cancel(broker.store, mark)
    except RedisUnavailable as error:
        raise RedisUnavailable(
            f"{name} was rescheduled, but may also run at its old time. {error}"
        ) from error
    finally:
        history.write(database, [copy])


def _message(entry: Entry, headers: dict[str, Any]) -> Message[Any]:
    message = queue_named(entry.queue).decode(entry.body or b"", headers)
    if message is None:
        raise InvalidJob(f"The job {entry.job_id} cannot be read.")
    return retry_state.apply(message, entry.retry_state) if entry.retry_state else message


def _send_copy(entry: Entry, message: Message[Any], seconds: float) -> Entry:
    """The same bytes with a retry state that no other delivery has. Returns its entry for the history."""
    assert entry.body is not None
    broker, queue, options = get_broker(), queue_named(entry.queue), message.options
    at = max(broker.clock(), entry.at + 0.001)
    due = at + seconds
    options |= {"eta": int(due * 1000), "rescheduled": new_id()}
    if SENT_AT in options:
        options[SENT_AT] = int(due * 1e6)
    original = queue.decode(entry.body, {})
    state = retry_state.pack(message, original.options if original else {})
    copy = OutgoingJob.of(queue, entry.body, options | {"order_key": None}, due if seconds else 0.0, state)
    raise_first(broker.backend.store([copy], broker.settings.send_timeout))
    with suppress(RedisUnavailable):  # As at a send, a job goes even if it cannot be tracked.
        tracks.write(broker.store, message.message_id, over=tracks.WAITING, due_in=seconds)
    moved = msgspec.structs.replace(entry, at=at, worker=None, duration=None, reason="rescheduled")
    if seconds:
        return msgspec.structs.replace(moved, state="delayed", due_at=due, retry_state=state)
    return msgspec.structs.replace(moved, state="queued", due_at=None, body=None, retry_state=None)
