"""A job as bytes: Dramatiq's JSON message, with limits and with every field checked on the way in."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from dramatiq import Message

from jobs.core import encryption
from jobs.core.encoder import custom as custom_encoder
from jobs.core.errors import InvalidJob
from jobs.core.hints import Hints

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 64
MAX_KEY_BYTES = 1024
IDEMPOTENCY_HEADER = "x-idempotency-key"
_LIMIT = f"{MAX_BYTES:,} (8 MiB)"
TOO_LARGE = "Set payload_url (JOBS_PAYLOAD_URL) to keep large bodies in S3 or a shared folder."
MAX_STEPS = 200
_MAX_OPTIONS_DEPTH = 2 * MAX_STEPS + MAX_DEPTH + 1  # Each step of a pipeline nests two levels.

any_size: Callable[[], bool] = bool  # The broker says here whether its settings have a `payload_url`.

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=255)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_Millis = Annotated[float, msgspec.Meta(ge=0)]


class _Envelope(msgspec.Struct, gc=False):
    queue_name: _Name
    actor_name: _Name
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]
    message_id: _Name | None = None
    message_timestamp: _Count | Annotated[float, msgspec.Meta(ge=0, le=2**53)] | None = None


class _Options(msgspec.Struct, gc=False):
    """The options that the worker itself acts on. Any others pass through."""

    retries: _Count = 0
    max_retries: int | None = None
    min_backoff: _Millis | None = None
    max_backoff: _Millis | None = None
    time_limit: _Millis | None = None
    max_age: _Millis | None = None
    eta: _Millis = 0
    unknown_since: _Millis = 0
    quarantined: bool = False
    priority: int = 0
    order_key: str | None = None
    idempotency_key: str | None = None
    on_success: str | None = None
    on_failure: str | None = None
    on_retry_exhausted: str | None = None
    pipe_target: dict[str, Any] | None = None
    argument_hints: Hints = {}


# Unlike msgspec's, the standard encoder refuses what it cannot bring back, such as NaN or a UUID.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, ensure_ascii=False).encode
_from_json = msgspec.json.Decoder(_Envelope).decode


@lru_cache(maxsize=1)
def _spare_bytes(pid: int, second: int) -> list[str]:
    """Neither a fork nor a machine restored from a snapshot gets the ones that were left over."""
    return []


def new_id() -> str:
    """A version 4 UUID. Random bytes are drawn for many at once, as each draw hands over the interpreter."""
    spare = _spare_bytes(os.getpid(), int(time.time()))
    try:
        x = spare.pop()
    except IndexError:
        x, *others = os.urandom(16 * 128).hex(" ", 16).split()
        spare += others
    return f"{x[:8]}-{x[8:12]}-4{x[13:16]}-{'89ab'[int(x[16], 16) & 3]}{x[17:20]}-{x[20:]}"


def encode(message: Message[Any]) -> bytes:
    """Encode a job, or raise InvalidJob."""
    name, encoder = message.actor_name, custom_encoder()
    fields = vars(message)
    try:
        body = encoder.encode(fields) if encoder else to_json(fields).encode()
        if message.options:
            msgspec.convert(message.options, _Options)
    except RecursionError:
        _check_steps(message)
        raise too_deep(name) from None
    except (TypeError, ValueError, msgspec.ValidationError) as error:
        raise InvalidJob(f"{name}: the job cannot be encoded: {error}.") from error
    _check_limits(message, body)
    return encryption.encrypt(body)


def decode(body: bytes, headers: Mapping[str, Any] | None = None) -> Message[Any]:
    """Decode a job, or raise InvalidJob."""
    check_size(body := encryption.decrypt(body))
    encoder = custom_encoder()
    try:
        read = msgspec.convert(encoder.decode(body), _Envelope) if encoder else _from_json(body)
        if headers and IDEMPOTENCY_HEADER in headers:
            key = headers[IDEMPOTENCY_HEADER]
            read.options["idempotency_key"] = key.decode() if isinstance(key, bytes) else str(key)
        if read.options:
            msgspec.convert(read.options, _Options)
    except Exception as error:  # An application's own encoder may raise anything.
        raise InvalidJob(f"The message is not a job: {error!s:.500}") from error
    read.message_id, made = read.message_id or new_id(), read.message_timestamp
    read.message_timestamp = int(time.time() * 1000 if made is None else made)
    message: Message[Any] = object.__new__(Message)  # It is frozen, so its own `__init__` is slow.
    object.__setattr__(message, "__dict__", msgspec.structs.asdict(read))
    return message


def check_size(body: bytes, subject: str = "The message") -> None:
    if len(body) > MAX_BYTES and not any_size():
        raise InvalidJob(f"{subject} has {len(body):,} bytes, and the limit is {_LIMIT}. {TOO_LARGE}")


def check_options(options: dict[str, Any]) -> None:
    """Raises ValueError if an option that the worker acts on has the wrong type."""
    msgspec.convert(options, _Options)


def headers_of(options: Mapping[str, Any]) -> dict[str, Any] | None:
    """The headers of a job. They are made afresh for every send, as those that a broker adds can trap a copy."""
    key = options.get("idempotency_key")
    return None if key is None or len(key) > MAX_KEY_BYTES else {IDEMPOTENCY_HEADER: key}


def deeper_than(value: object, limit: int) -> bool:
    level = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return False
        level = [
            child for item in containers for child in (item.values() if isinstance(item, dict) else item)
        ]
    return True


def too_deep(name: str) -> InvalidJob:
    return InvalidJob(
        f"{name}: an argument holds itself, or nests deeper than the limit of {MAX_DEPTH} levels."
    )


def _check_limits(message: Message[Any], body: bytes) -> None:
    name = message.actor_name
    check_size(body, f"{name}: the job")
    if not (
        0 < len(name) < 256 and isinstance(message.message_id, str) and 0 < len(message.message_id) < 256
    ):
        raise InvalidJob("An actor's name and a job's id are text of 1 to 255 characters.")
    made = message.message_timestamp
    if not (
        type(made) is int and 0 <= made <= 2**53 and type(message.kwargs) is type(message.options) is dict
    ):
        decode(body)  # What a worker would find malformed is refused here.
    key = message.options.get("idempotency_key")
    if key is not None and not 0 < len(key.encode()) <= MAX_KEY_BYTES:
        raise InvalidJob(f"{name}: an idempotency key has 1 to {MAX_KEY_BYTES:,} bytes.")
    if body.count(b"[") + body.count(b"{") > MAX_DEPTH:
        if deeper_than([*message.args, *message.kwargs.values()], MAX_DEPTH + 1):
            raise too_deep(name)
        _check_steps(message)
        if deeper_than(message.options, _MAX_OPTIONS_DEPTH):
            raise InvalidJob(
                f"{name}: the options nest deeper than the limit of {_MAX_OPTIONS_DEPTH} levels."
            )


def _check_steps(message: Message[Any]) -> None:
    options: Any = message.options
    count = 1
    while isinstance(options, dict) and isinstance(step := options.get("pipe_target"), dict):
        count, options = count + 1, step.get("options")
    if count > MAX_STEPS:
        raise InvalidJob(
            f"{message.actor_name}: the pipeline has {count:,} steps, and the limit is {MAX_STEPS}."
        )
