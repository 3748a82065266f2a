"""The summary in a reference: enough of a job or an event to route, order, count and list it."""

from __future__ import annotations

import dataclasses
from typing import Any

import msgspec

from jobs.backends.outgoing import Outgoing, OutgoingJob
from jobs.core import envelope, references
from jobs.core.events import envelope as events
from jobs.core.history import pack_arguments
from jobs.core.queues import EventQueue

_OPTIONS_BYTES = 16_000


def reference_to(message: Outgoing) -> bytes:
    """A reference with a new name. Raises InvalidJob."""
    is_job = isinstance(message, OutgoingJob) and not isinstance(message.queue, EventQueue)
    return references.make(len(message.body), (_of_job if is_job else _of_event)(message.body))


def _of_job(body: bytes) -> bytes:
    job = envelope.decode(body)
    args = tuple(_abridged({str(index): each for index, each in enumerate(job.args)}).values())
    short = dataclasses.replace(job, args=args, kwargs=_abridged(job.kwargs), options=_shortest(job.options))
    return envelope.encode(short)


def _of_event(body: bytes) -> bytes:
    event = events.decode(body)
    return events.encode(event.fields() | _abridged({"body": event.body}), _shortest(event.options))


def _abridged(values: dict[str, Any]) -> dict[str, Any]:
    """As the history shows them."""
    return msgspec.json.decode(pack_arguments(values), type=dict[str, Any])


def _shortest(options: dict[str, Any]) -> dict[str, Any]:
    """As many as fit. What is left out, such as a pipeline's later steps, is not needed before the job runs."""
    sizes = {name: len(msgspec.json.encode({name: value}, enc_hook=str)) for name, value in options.items()}
    kept, room = {}, _OPTIONS_BYTES
    for name in sorted(sizes, key=sizes.__getitem__):
        if (room := room - sizes[name]) >= 0:
            kept[name] = options[name]
    return kept
