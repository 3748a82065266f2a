"""Turning a dead letter back into a job."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from dramatiq import Message

from jobs.app.broker import Broker
from jobs.backends.outgoing import OutgoingJob
from jobs.core import envelope, retry_state
from jobs.core.arguments import arguments_of, loosely
from jobs.core.errors import InvalidJob
from jobs.core.queues import queue_named
from jobs.dead.letter import Letter

# Our own retries travel in a header, but a message from Dramatiq or another sender has them in its body.
_HISTORY = ("retries", "traceback", "requeue_timestamp", "unknown_since", "quarantined")


class Replayer:
    """Makes the jobs that take letters back to their own queue, and to no other group."""

    def __init__(
        self,
        broker: Broker,
        partitions: Mapping[str, int],
        args: Sequence[Any] | None,
        kwargs: Mapping[str, Any] | None,
    ) -> None:
        if not isinstance(args, list | tuple | None) or not isinstance(kwargs, Mapping | None):
            raise InvalidJob("args takes a list, and kwargs a dict.")
        wire_args, wire_kwargs = loosely("replay", args or (), kwargs or {})
        self._changes: dict[str, Any] = {} if args is None else {"args": wire_args}
        self._changes |= {} if kwargs is None else {"kwargs": wire_kwargs}
        self._broker = broker
        self._partitions = partitions

    def job(self, letter: Letter) -> OutgoingJob:
        """Raises InvalidJob if the corrected arguments do not fit."""
        body, options = self._event(letter) if _is_event(letter) else self._job(letter)
        state = None
        if letter.reason != "malformed":
            # It keeps its id, and its age starts anew, or max_age would condemn it again.
            fresh = {name: value for name, value in options.items() if name not in _HISTORY}
            now = int(self._broker.clock() * 1000)
            state = retry_state.pack(Message("", "", (), {}, fresh, letter.id, now), options)
        key = options.get("order_key") if self._partitions.get(letter.queue) else None
        options = options | {"order_key": key, "idempotency_key": letter.idempotency_key}
        queue = self._broker.queues.get(letter.queue) or queue_named(letter.queue)
        return OutgoingJob.of(queue, body, options, state=state)

    def _job(self, letter: Letter) -> tuple[bytes, dict[str, Any]]:
        if not self._changes:
            with suppress(InvalidJob):  # A worker may be able to read what this process cannot.
                return letter.body, envelope.decode(letter.body).options
            return letter.body, {}
        message = dataclasses.replace(envelope.decode(letter.body), message_id=letter.id, **self._changes)
        message.options.pop("order_key", None)  # The worker makes it again, from the new arguments.
        arguments_of(self._broker.actors.get(message.actor_name), message)
        return envelope.encode(message), message.options

    def _event(self, letter: Letter) -> tuple[bytes, dict[str, Any]]:
        event = msgspec.json.decode(letter.body)
        options = (letter.options or {}) | {"order_key": event.get("key")}
        if not self._changes:
            return letter.body, options
        if len(self._changes.get("args", ())) != 1 or self._changes.get("kwargs"):
            raise InvalidJob("To correct an event, give its new body as the one item of args.")
        return msgspec.json.encode(event | {"body": self._changes["args"][0]}), options


def _is_event(letter: Letter) -> bool:
    return ":" in letter.queue and letter.topic is not None
