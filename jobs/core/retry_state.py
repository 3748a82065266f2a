"""What a job keeps from one try to the next. It travels in a header, so the job's own bytes never change."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

import msgspec
from dramatiq import Message

from jobs.core import encryption
from jobs.core.envelope import check_options
from jobs.core.errors import InvalidJob

log = logging.getLogger("jobs.worker")

HEADER = "x-jobs-carry"
_MAX_BYTES = 64_000  # All headers must fit one frame of 128 KiB.
_OURS = {
    "retries", "eta", "unknown_since", "quarantined", "redelivered", "order_key", "idempotency_key", "priority",
    "rescheduled",
}  # fmt: skip


class _State(msgspec.Struct, omit_defaults=True):
    id: str
    timestamp: int
    options: dict[str, Any] = {}
    removed: list[str] = []


_decode = msgspec.json.Decoder(_State).decode


def pack(message: Message[Any], original: dict[str, Any]) -> str:
    """The message's identity, and how its options differ from the `original` ones in its bytes."""
    changed = {}
    for name, value in message.options.items():
        if name not in original or original[name] != value:
            try:
                changed[name] = msgspec.Raw(msgspec.json.encode(value))
            except (TypeError, ValueError, RecursionError):
                log.warning(
                    "The option %r of job %s is not JSON, and is left behind.", name, message.message_id
                )
    removed = [name for name in original if name not in message.options]
    state = _State(message.message_id, message.message_timestamp, changed, removed)
    if len(packed := msgspec.json.encode(state)) > _MAX_BYTES:
        log.warning(
            "Middleware added too much to the options of job %s. It is left behind.", message.message_id
        )
        state.options = {name: changed[name] for name in _OURS if name in changed}
        packed = msgspec.json.encode(state)
    return encryption.encrypt(packed).decode()


def apply(message: Message[Any], packed: str | bytes) -> Message[Any]:
    try:
        # A header of any other type raises TypeError.
        data = packed.encode() if isinstance(packed, str) else memoryview(packed).tobytes()
        state = _decode(encryption.decrypt(data))
        message.options.update(state.options)
        for name in state.removed:
            message.options.pop(name, None)
        check_options(message.options)
    except (msgspec.DecodeError, TypeError, ValueError, RecursionError) as error:
        raise InvalidJob(f"The header {HEADER} cannot be read: {error!s:.500}") from error
    return dataclasses.replace(message, message_id=state.id, message_timestamp=state.timestamp)
