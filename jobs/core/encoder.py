"""The application's own Dramatiq encoder, and the way of events and results through it."""

from __future__ import annotations

import base64
from contextlib import suppress
from typing import Any

import dramatiq
import msgspec

from jobs.core import encryption
from jobs.core.errors import ConfigError, InvalidJob

CARRIER = ":encoded"  # The queue and the actor of a message that only carries a value.
_PREFIX = "jobs:encoded:"


def custom() -> dramatiq.Encoder | None:
    encoder = dramatiq.get_encoder()
    if type(encoder) is dramatiq.JSONEncoder:
        return None
    if isinstance(encoder, dramatiq.PickleEncoder):
        raise ConfigError("PickleEncoder is refused: whoever can publish a message could run code. Use JSON.")
    return encoder


def encode(json: bytes) -> bytes | None:
    """Encoders expect a message, so the value goes as the argument of one. None if it would stay plain JSON."""
    if (encoder := custom()) is None:
        return None
    carrier = dramatiq.Message[Any](CARRIER, CARRIER, (msgspec.json.decode(json),), {}, {}, CARRIER, 0)
    plain = msgspec.json.decode(msgspec.json.encode(vars(carrier)))  # The encoder may change what it gets.
    try:
        encoded = encoder.encode(vars(carrier))
    except Exception as error:  # It may raise anything.
        raise InvalidJob(f"{type(encoder).__name__} cannot encode it: {error!r:.200}") from error
    with suppress(msgspec.DecodeError, ValueError):
        if msgspec.json.decode(encoded) == plain:
            return None
    return encoded


def decode(encoded: bytes) -> bytes:
    """The JSON that `encode` was given. Raises InvalidJob."""
    if (encoder := custom()) is None:
        raise InvalidJob("It was stored by an encoder that this process has not set.")
    try:
        return msgspec.json.encode(encoder.decode(encoded)["args"][0])
    except Exception as error:
        raise InvalidJob(f"{type(encoder).__name__} cannot decode it: {error!r:.200}") from error


def to_stored(json: bytes) -> str:
    """A result as text for Redis: encoded, and then encrypted."""
    encoded = encode(json)
    return encryption.encrypt(
        json.decode() if encoded is None else _PREFIX + base64.b64encode(encoded).decode()
    )


def from_stored(stored: str) -> bytes:
    text = encryption.decrypt(stored)
    return decode(base64.b64decode(text.removeprefix(_PREFIX))) if text.startswith(_PREFIX) else text.encode()
