"""A send as plain values, and back to something that a relay can publish without the application."""

from __future__ import annotations

import base64
import hashlib
import time
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from jobs.backends.base import Backend
from jobs.backends.outgoing import Outgoing, OutgoingJob
from jobs.client.sender import Send
from jobs.core import fan_in
from jobs.core.errors import ConfigError, InvalidJob
from jobs.core.queues import WorkQueue
from jobs.core.settings import address
from jobs.middleware import unique
from jobs.outbox.table import Entry
from jobs.payloads.summaries import reference_to

if TYPE_CHECKING:
    from jobs.app.broker import Broker

_LIMITS = ("max_length", "when_full", "sample", "send_rate")
# A large body waits in its row, so that a rollback leaves no file. The relay may not be able to read it.
_REFERENCE = "x-jobs-reference"


class Mark(msgspec.Struct):
    key: str
    redis: str


class Terms(msgspec.Struct, omit_defaults=True):
    """What the sender's guards ask of the relay. They come first in the route, where `limited` finds them."""

    limits: dict[str, Any] | None = None
    unique: Mark | None = None


def entry_of(send: Send, broker: Broker) -> Entry:
    place, headers = broker.backend.dump(send.outgoing)
    if send.large:
        headers = {**(headers or {}), _REFERENCE: base64.b64encode(reference_to(send.outgoing)).decode()}
    terms = msgspec.to_builtins(Terms(limits_of(send.queue), _mark(send, broker)))
    key = send.message.options.get("order_key")
    return Entry(
        message_id=send.message.message_id,
        order_hash=None if key is None else _hash(f"{send.label} {key}"),
        route=msgspec.json.encode({**terms, "namespace": broker.settings.namespace, **place}).decode(),
        headers=msgspec.json.encode(headers).decode() if headers else None,
        body=send.outgoing.body,
        created_at=time.time(),
        due_at=send.outgoing.due,
    )


def message_of(entry: Entry, broker: Broker) -> tuple[Outgoing, Terms | None]:
    try:
        empty, terms = _addressed(entry.route, broker.backend, broker.settings.namespace)
        headers = msgspec.json.decode(entry.headers, type=dict[str, Any]) if entry.headers else None
        body, due = bytes(entry.body), float(entry.due_at)
        reference = base64.b64decode(headers.pop(_REFERENCE, "")) if headers else b""
        message = msgspec.structs.replace(empty, body=body, headers=headers, due=due, reference=reference)
        return message, terms
    except ConfigError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InvalidJob(f"The row cannot be read: {error!s:.200}.") from error


def limits_of(queue: WorkQueue | None) -> dict[str, Any] | None:
    if queue is None or not (queue.options.get("max_length") or queue.options.get("send_rate")):
        return None
    return {"queue": queue.name} | {name: queue.options[name] for name in _LIMITS if name in queue.options}


def limited(queue: str) -> str:
    """How the route of a row under that queue's limits begins."""
    return f'{{"limits":{{"queue":"{queue}",'


def redis_of(broker: Broker) -> str:
    url = broker.settings.redis_url
    path = url.partition("://")[2].partition("?")[0].partition("/")[2]
    return f"{address(url)}/{path.strip('/') or 0}"


def _mark(send: Send, broker: Broker) -> Mark | None:
    """The sender keeps this job's id, and not an equal one's. So a job that it can ask about must run."""
    options, actor = send.message.options, send.actor
    if unique.OPTION not in options or actor is None or fan_in.OPTION in options:
        return None
    if any((actor.options | options).get(name) for name in ("store_results", "track")):
        return None
    return Mark(options[unique.OPTION], redis_of(broker))


@lru_cache(4096)
def _addressed(route: str, backend: Backend, namespace: str) -> tuple[Outgoing, Terms | None]:
    place = msgspec.json.decode(route, type=dict[str, Any])
    if (theirs := place.pop("namespace")) != namespace:
        raise ConfigError(
            f"It was sent in the namespace {theirs!r}, and this relay's is {namespace!r}. "
            "Give the relay the application's settings."
        )
    terms, message = msgspec.convert(place, Terms), backend.load(place)
    return message, (terms if terms != Terms() and isinstance(message, OutgoingJob) else None)


def _hash(key: str) -> int:
    """Keys that collide only wait for each other."""
    return int.from_bytes(hashlib.sha256(key.encode(errors="surrogatepass")).digest()[:8], signed=True)
