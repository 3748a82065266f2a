"""An event, and its bytes: versioned JSON that names no actor."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, TypeVar

import msgspec

from jobs.core import encoder, encryption, references
from jobs.core import envelope as job_envelope
from jobs.core.envelope import MAX_DEPTH, MAX_KEY_BYTES, deeper_than
from jobs.core.errors import InvalidJob
from jobs.core.events.operators import scalar
from jobs.core.events.topics import MAX_BYTES as MAX_TOPIC_BYTES

VERSION = 1
MAX_ATTRIBUTE_VALUES = 256  # Each is a header, and all headers must fit one frame.

if TYPE_CHECKING:  # A bare `Event` passes a strict type check.
    import typing_extensions

    T_co = typing_extensions.TypeVar("T_co", covariant=True, default=Any)
else:
    T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, kw_only=True)
class Event(Generic[T_co]):
    """What a subscriber receives. With `Event[Order]`, the body is an Order."""

    id: str = field(default_factory=job_envelope.new_id)
    topic: str
    timestamp: datetime = field(default_factory=lambda: datetime.now(UTC))
    body: T_co
    attributes: dict[str, Any] = field(default_factory=dict)
    key: str | None = None


_FIELDS = tuple(Event.__dataclass_fields__)


class Envelope(msgspec.Struct, kw_only=True, gc=False):
    version: Literal[1]
    id: Annotated[str, msgspec.Meta(min_length=1, max_length=255)]
    topic: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_TOPIC_BYTES)]
    timestamp: Annotated[datetime, msgspec.Meta(tz=True)]
    body: Any = None
    attributes: dict[str, Any] = {}
    key: str | None = None
    decimals: list[list[str | int]] = []  # Where the body has a number written as text.
    options: dict[str, Any] = {}  # For middleware: the idempotency key, a trace's context.

    def fields(self) -> dict[str, Any]:
        """Those of its Event, as JSON values."""
        return {name: getattr(self, name) for name in _FIELDS} | {"timestamp": self.timestamp.isoformat()}

    def event(self) -> Event[Any]:
        return Event(**{name: getattr(self, name) for name in _FIELDS})


class Summary(Envelope):
    """What a reference says of a large event. Its `body` is not the real one."""


_from_json = msgspec.json.Decoder(Envelope).decode


def encode(fields: Mapping[str, Any], options: Mapping[str, Any]) -> bytes:
    """Encode an event whose fields are JSON values, or raise InvalidJob."""
    topic = fields["topic"]
    try:
        body = job_envelope.to_json({"version": VERSION, **fields, "options": options}).encode()
    except RecursionError:
        raise too_deep(topic) from None
    except (TypeError, ValueError) as error:
        raise InvalidJob(f"{topic}: the event cannot be encoded: {error}.") from error
    if body.count(b"[") + body.count(b"{") > MAX_DEPTH and deeper_than(fields["body"], MAX_DEPTH):
        raise too_deep(topic)
    return to_stored(body, f"{topic}: the event")


def to_stored(json: bytes, subject: str) -> bytes:
    """An event's JSON, encoded and then encrypted."""
    job_envelope.check_size(body := encoder.encode(json) or json, subject)
    return encryption.encrypt(body)


def from_stored(body: bytes) -> bytes:
    """An event's JSON. One that was published without the encoder is read without it."""
    job_envelope.check_size(body := encryption.decrypt(body))
    if encoder.custom() is None:
        return body
    try:
        _from_json(body)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return encoder.decode(body)
    return body


def decode(body: bytes) -> Envelope:
    """Decode an event, or raise InvalidJob."""
    if body.startswith(references.PREFIX):
        return Summary(**msgspec.structs.asdict(_decode(references.parse(body).summary)))
    return _decode(body)


def _decode(body: bytes) -> Envelope:
    body = from_stored(body)
    try:
        read = _from_json(body)
        if read.options:
            job_envelope.check_options(read.options)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidJob(f"The message is not an event of version {VERSION}: {error!s:.500}") from error
    return read


def check_attributes(topic: str, attributes: object) -> dict[str, Any]:
    if not isinstance(attributes, Mapping) or not all(isinstance(name, str) and name for name in attributes):
        raise InvalidJob(
            f'{topic}: attributes takes a dict with text as its keys, such as {{"region": "US"}}.'
        )
    sizes = (len(value) if isinstance(value, list | tuple) else 1 for value in attributes.values())
    if sum(sizes) > MAX_ATTRIBUTE_VALUES:
        raise InvalidJob(f"{topic}: the attributes are past the limit of {MAX_ATTRIBUTE_VALUES} values.")
    checked = {}
    for name, value in attributes.items():
        try:
            several = isinstance(value, list | tuple)
            checked[str(scalar(name))] = list(map(scalar, value)) if several else scalar(value)
        except ValueError as error:
            raise InvalidJob(f"{topic}: the attribute {name!r:.80} cannot be sent: {error}.") from None
    return checked


def check_key(topic: str, name: str, key: object) -> str:
    text = str(key)
    encoded = text.encode(errors="replace")
    if not 0 < len(encoded) <= MAX_KEY_BYTES or encoded.decode() != text:
        raise InvalidJob(f"{topic}: {name} must be 1 to {MAX_KEY_BYTES:,} bytes of UTF-8.")
    return text


def too_deep(topic: str) -> InvalidJob:
    return InvalidJob(
        f"{topic}: the body holds itself, or nests deeper than the limit of {MAX_DEPTH} levels."
    )
