"""A send as plain values, and back to something that a relay can publish without the application."""

from __future__ import annotations

import hashlib
import time
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from jobs.backends.base import Backend
from jobs.backends.outgoing import Outgoing
from jobs.client.sender import Send
from jobs.core.errors import ConfigError, InvalidJob
from jobs.outbox.table import Entry

if TYPE_CHECKING:
    from jobs.app.broker import Broker


def entry_of(send: Send, broker: Broker) -> Entry:
    address, headers = broker.backend.dump(send.outgoing)
    key = send.message.options.get("order_key")
    return Entry(
        message_id=send.message.message_id,
        order_hash=None if key is None else _hash(f"{send.label} {key}"),
        route=msgspec.json.encode({"namespace": broker.settings.namespace, **address}).decode(),
        headers=msgspec.json.encode(headers).decode() if headers else None,
        body=send.outgoing.body,
        created_at=time.time(),
        due_at=send.outgoing.due,
    )


def message_of(entry: Entry, broker: Broker) -> Outgoing:
    try:
        empty = _addressed(entry.route, broker.backend, broker.settings.namespace)
        headers = msgspec.json.decode(entry.headers, type=dict[str, Any]) if entry.headers else None
        return msgspec.structs.replace(
            empty, body=bytes(entry.body), headers=headers, due=float(entry.due_at)
        )
    except ConfigError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InvalidJob(f"The row cannot be read: {error!s:.200}.") from error


@lru_cache(4096)
def _addressed(route: str, backend: Backend, namespace: str) -> Outgoing:
    address = msgspec.json.decode(route, type=dict[str, Any])
    if (theirs := address.pop("namespace")) != namespace:
        raise ConfigError(
            f"It was sent in the namespace {theirs!r}, and this relay's is {namespace!r}. "
            "Give the relay the application's settings."
        )
    return backend.load(address)


def _hash(key: str) -> int:
    """Keys that collide only wait for each other."""
    return int.from_bytes(hashlib.sha256(key.encode(errors="surrogatepass")).digest()[:8], signed=True)
