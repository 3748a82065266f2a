"""Messages as SQS carries them: a body of text, and one attribute for all the rest."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from jobs.core.events import envelope

Raw = dict[str, Any]  # A message as boto3 gives it.

NOTE, TOPIC = "jobs", "topic"
_ALLOWED = re.compile("[\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]+")


class Note(msgspec.Struct, omit_defaults=True):
    headers: Mapping[str, Any] = {}
    base64: bool = False
    due: float = 0.0
    expires: float = 0.0  # For a dead letter.
    redelivered: bool = False  # For a copy that was made to keep it from the redrive.
    to: dict[str, Any] | None = None  # Its address, while it waits in the queue of delays.


class _Attribute(msgspec.Struct, rename="pascal"):
    type: str
    value: str


class _Wrapped(msgspec.Struct, rename="pascal"):
    """What SNS delivers to a subscription that is not raw."""

    type: Literal["Notification"]
    message_id: str
    topic_arn: str
    message: str
    message_attributes: dict[str, _Attribute] = {}


class _Versioned(msgspec.Struct):
    version: int
    topic: str


def pack(body: bytes, note: Note, topic: str = "") -> tuple[str, dict[str, Any], int]:
    """The body, the attributes, and the bytes that both count for."""
    text = body.decode(errors="surrogateescape")
    if not _ALLOWED.fullmatch(text):
        text, note.base64 = base64.b64encode(body).decode() or "=", True
    values = {NOTE: json.dumps(msgspec.to_builtins(note), separators=(",", ":")), TOPIC: topic}
    attributes = {name: {"DataType": "String", "StringValue": v} for name, v in values.items() if v}
    return text, attributes, (len(text) if note.base64 else len(body)) + len(values[NOTE]) + 256


def unpack(raw: Raw, events: bool) -> tuple[bytes, Note, str]:
    """The body, the note, and the topic that SNS filtered it by. With `events`, any message becomes an event."""
    text, given = raw["Body"], raw.get("MessageAttributes", {})
    found = {name: _Attribute(each["DataType"], each.get("StringValue", "")) for name, each in given.items()}
    identity, source = raw["MessageId"], ""
    if NOTE not in found:
        with suppress(ValueError, RecursionError):
            wrapped = msgspec.json.decode(text, type=_Wrapped)
            text, found, identity = wrapped.message, wrapped.message_attributes, wrapped.message_id
            source = wrapped.topic_arn.rpartition(":")[2].removesuffix(".fifo")
    topic = found[TOPIC].value if TOPIC in found else ""
    if NOTE in found:
        with suppress(ValueError, RecursionError):  # Or else the attribute is a stranger's.
            note = msgspec.json.decode(found[NOTE].value, type=Note)
            return base64.b64decode(text) if note.base64 else text.encode(), note, topic
    values = {name: _value(each) for name, each in found.items() if not each.type.startswith("Binary")}
    body = text.encode(errors="replace")
    if events and (topic or source):
        body = _as_event(body, identity, topic or source, raw["Attributes"], values)
    return body, Note(headers=values), topic


def _value(attribute: _Attribute) -> Any:
    if attribute.type.startswith(("Number", "String.Array")):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(attribute.value)
    return attribute.value


def _as_event(body: bytes, identity: str, topic: str, facts: Raw, attributes: dict[str, Any]) -> bytes:
    """A stranger's JSON or text as the body of an event, unless it is in our format already."""
    with suppress(ValueError, RecursionError):
        if msgspec.json.decode(body, type=_Versioned).version == envelope.VERSION:
            return body
    try:
        content: object = msgspec.json.decode(body, type=msgspec.Raw)
    except (ValueError, RecursionError):
        content = body.decode()
    return msgspec.json.encode(
        {
            "version": envelope.VERSION,
            "id": identity,
            "topic": topic,
            "timestamp": datetime.fromtimestamp(int(facts["SentTimestamp"]) / 1000, UTC),
            "body": content,
            "attributes": {name: value for name, value in attributes.items() if name != TOPIC},
            "key": facts.get("MessageGroupId"),
        }
    )
