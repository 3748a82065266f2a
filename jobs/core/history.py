"""What the history keeps of a job: one entry for each attempt, and one for where it is now."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice, takewhile
from typing import Any, Literal, get_args

import msgspec
from dramatiq import Actor, Message

from jobs.core.arguments import Signature
from jobs.core.functions import signature_of

State = Literal["delayed", "held", "queued", "running", "done", "dead", "cancelled"]
STATES: tuple[str, ...] = get_args(State)
MOST_BYTES = 4096  # Of a job's arguments.
_MOST_BYTES_EACH = 256
_MOST_ITEMS = 50
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)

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
    names = _positional_names(actor)
    named = dict(zip(names, message.args, strict=False))
    for index in range(len(names), len(message.args)):
        named[str(index)] = message.args[index]
    return named | message.kwargs if message.kwargs else named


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


@lru_cache(4096)
def _positional_names(actor: Actor[Any, Any] | None) -> list[str]:
    if actor is None:
        return []
    signature = getattr(actor, "signature", None)
    parameters = (signature if isinstance(signature, Signature) else signature_of(actor.fn)).parameters
    return [each.name for each in takewhile(lambda each: each.kind in _POSITIONAL, parameters.values())]
