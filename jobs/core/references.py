"""What the broker carries in place of a large body: the name of its payload, its size, and a summary."""

from __future__ import annotations

import re
import secrets
from typing import NamedTuple

from jobs.core.errors import InvalidJob

PREFIX = b"jobs:payload:"
HEAD_BYTES = 64  # Enough of a reference to read its name.
# A name is only ever hexadecimal digits, so no message can lead outside the store.
_HEAD = re.compile(PREFIX + rb"([0-9a-f]{32}):([0-9]{1,12}):")


class Reference(NamedTuple):
    name: str
    size: int
    summary: bytes  # The job or the event as it would be stored, with its long values left out.


def make(size: int, summary: bytes) -> bytes:
    return b"%b%b:%d:%b" % (PREFIX, secrets.token_hex(16).encode(), size, summary)


def read(body: bytes) -> Reference | None:
    """None for any other body."""
    if (head := _HEAD.match(body)) is None:
        return None
    return Reference(head[1].decode(), int(head[2]), body[head.end() :])


def parse(body: bytes) -> Reference:
    """For a body that starts with the prefix. Raises InvalidJob."""
    if (reference := read(body)) is None:
        raise InvalidJob("The message is not a valid reference to a payload.")
    return reference
