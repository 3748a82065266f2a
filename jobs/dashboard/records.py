"""Records of the database, as the page gets them."""

from __future__ import annotations

import hashlib
from datetime import datetime
from typing import Any

import msgspec

Row = dict[str, Any]


def plain(record: object) -> Row:
    """Its public fields, with times in seconds since the epoch."""
    fields = msgspec.structs.asdict(record) if isinstance(record, msgspec.Struct) else vars(record)
    return {
        name: value.timestamp() if isinstance(value, datetime) else value
        for name, value in fields.items()
        if not name.startswith("_")
    }


def json_text(value: object, indent: int = 2) -> str:
    """JSON for the page to show. As a value, JavaScript would round its large integers."""
    return msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()


def version_of(facts: object) -> str:
    """What an action names, so that it is refused once these facts have changed."""
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16]
