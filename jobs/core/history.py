"""What the history keeps of a job: one entry for each attempt, and one for where it is now."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, Literal, get_args

import msgspec
from dramatiq import Actor, Message

from jobs.core import encryption, references, sensitive
from jobs.core.parameters import positional_names, sensitive_places

State = Literal["delayed", "held", "queued", "running", "done", "dead", "cancelled"]
STATES: tuple[str, ...] = get_args(State)
MOST_BYTES = 4096  # Of a job's arguments.
UNREADABLE = "(unreadable)"  # Stands for all arguments, and its value says why.
_MOST_BYTES_EACH = 256
_MOST_ITEMS = 50

_encode = msgspec.json.Encoder(enc_hook=str).encode


class Entry(msgspec.Struct, omit_defaults=True, gc=False):
    """A job's state from the time `at`. An entry with a `duration` is also the record of an attempt."""

    job_id: str
    queue: str
    actor: str
    state: str
    at: float
    sent_at: float
    attempts: int = 0  # Those begun so far.
    worker: str | None = None
    duration: float | None = None
    reason: str | None = None
    error: str | None = None
    due_at: float | None = None
    body: bytes | None = None  # With the retry state, the message as it waits in the broker's delays.
    retry_state: str | None = None
    arguments: str = "{}"
    id_hash: int = 0


def shown_arguments(actor: Actor[Any, Any] | None, message: Message[Any]) -> dict[str, Any]:
    """The arguments that people may see and search by. One whose name is unknown goes by its position."""
    names = positional_names(actor)
    args: Sequence[Any] = message.args
    kwargs = message.kwargs
    if sensitive.OPTION in message.options or sensitive_places(actor):
        args, kwargs = sensitive.hide(
            args, kwargs, [*sensitive.places_in(message.options), *sensitive_places(actor)]
        )
    named = dict(zip(names, args))  # noqa: B905 (a keyword makes the call twice as slow)
    if len(args) > len(names):
        named |= {str(index): args[index] for index in range(len(names), len(args))}
    return named | kwargs if kwargs else named


def drop_sensitive_body(entry: Entry, message: Message[Any]) -> None:
    """The history keeps the bytes of a job with sensitive arguments only if they are encrypted."""
    if entry.body and sensitive.has_places(message.options):
        reference = references.read(entry.body)
        if not encryption.is_encrypted(reference.summary if reference else entry.body):
            entry.body = None


def pack_arguments(arguments: dict[str, Any]) -> str:
    """As JSON. If they are large, the size of each long value stands in for it."""
    packed, depth = _encode(arguments), 3
    while len(packed) > MOST_BYTES and depth:
        packed, depth = _encode(_abridge(arguments, depth)), depth - 1
    return packed.decode()


def as_text(value: object) -> str:
    """Arguments are compared as text, so that 123 and "123" find each other."""
    return value if isinstance(value, str) else msgspec.json.encode(value, order="sorted").decode()


def matches(arguments: Any, wanted: Mapping[str, Any]) -> bool:
    """A name such as "order.id" reaches into an argument."""
    for path, value in wanted.items():
        found = arguments
        for name in [path] if path in arguments else path.split("."):
            if not isinstance(found, dict) or name not in found:
                return False
            found = found[name]
        if as_text(found) != as_text(value):
            return False
    return True


def _abridge(value: Any, depth: int) -> Any:
    if (size := len(_encode(value))) <= _MOST_BYTES_EACH:
        return value
    if not isinstance(value, dict) or not depth:
        return f"({size:,} bytes)"
    return {str(name)[:100]: _abridge(each, depth - 1) for name, each in islice(value.items(), _MOST_ITEMS)}
