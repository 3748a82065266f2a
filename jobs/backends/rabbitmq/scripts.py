"""Short conversations with the broker, for `Link.request`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pika.exceptions import ChannelClosedByBroker

from jobs.backends.base import Depth
from jobs.backends.rabbitmq.amqp import Binding, Exchange, Part, Queue, Required, Topology, Writable
from jobs.backends.rabbitmq.link import StartOver, Steps
from jobs.backends.rabbitmq.refusals import LOCKED, NOT_FOUND
from jobs.core.errors import ConfigError

_DIFFERENCE = re.compile(r"inequivalent arg '(.+?)' .*: received (.+) but current is (.+)", re.DOTALL)


def declare(topology: Topology, channel: Any) -> Steps[None]:
    for part in topology.parts:
        try:
            yield _declaration(part, channel)
        except ChannelClosedByBroker as error:
            if isinstance(part, Exchange) and part.fallback:
                other = replace(part, arguments=part.fallback, fallback=None)
                parts = tuple(other if each is part else each for each in topology.parts)
                raise StartOver(partial(declare, Topology(parts))) from None
            if isinstance(part, Required) and error.reply_code == NOT_FOUND:
                raise ConfigError(part.missing) from None
            if isinstance(part, Queue | Exchange) and "inequivalent arg" in error.reply_text:
                raise ConfigError(_conflict(part, error.reply_text)) from None
            raise


def exist(topology: Topology, channel: Any) -> Steps[bool]:
    """Whether all its lasting queues are there already."""
    for queue in topology.queues:
        if not queue.exclusive and (yield from depth(queue.name, channel)) is None:
            return False
    return True


def depth(queue: str, channel: Any) -> Steps[Depth | None]:
    try:
        reply = yield partial(channel.queue_declare, queue, passive=True)
    except ChannelClosedByBroker as error:
        if _is_missing(error):
            return None
        raise
    return Depth(reply.message_count, reply.consumer_count)


def depths(queues: Sequence[str], found: list[Depth | None], channel: Any) -> Steps[None]:
    """Go on filling `found`, up to the first missing queue, which costs the channel."""
    for queue in queues[len(found) :]:
        found.append((yield from depth(queue, channel)))
        if found[-1] is None:
            return


def purge(queue: str, channel: Any) -> Steps[int]:
    try:
        reply = yield partial(channel.queue_purge, queue)
    except ChannelClosedByBroker as error:
        if _is_missing(error):
            return 0
        raise
    return int(reply.message_count)


def delete(part: Exchange | Queue | Binding, channel: Any) -> Steps[None]:
    if isinstance(part, Queue):
        yield partial(channel.queue_delete, part.name)
    elif isinstance(part, Exchange):
        yield partial(channel.exchange_delete, part.name)
    else:
        unbind = channel.exchange_unbind if part.to_exchange else channel.queue_unbind
        yield partial(unbind, part.destination, part.source, part.key, dict(part.arguments))


def lock(name: str, channel: Any) -> Steps[bool]:
    """An exclusive queue is a lock that the broker frees when its holder's connection ends."""
    try:
        yield _declaration(Queue(name, {}, exclusive=True), channel)
    except ChannelClosedByBroker as error:
        if error.reply_code in (LOCKED, NOT_FOUND):
            return False
        raise
    return True


def _is_missing(error: ChannelClosedByBroker) -> bool:
    """A queue whose node is down also answers 404, and must not pass for an empty one."""
    return error.reply_code == NOT_FOUND and "no queue" in error.reply_text


def _declaration(part: Part, channel: Any) -> partial[Any]:
    if isinstance(part, Required):
        return partial(channel.exchange_declare, part.name, passive=True)
    if isinstance(part, Writable):  # Removing an absent binding takes that right, and changes nothing.
        return partial(channel.exchange_unbind, part.name, part.name, ":none")
    arguments = dict(part.arguments)
    if isinstance(part, Exchange):
        return partial(channel.exchange_declare, part.name, part.kind, durable=True, arguments=arguments)
    if isinstance(part, Queue):
        if part.exclusive:
            arguments["x-queue-type"] = "classic"  # Whatever the virtual host's default is.
        lifetime = {"durable": not part.exclusive, "exclusive": part.exclusive}
        return partial(channel.queue_declare, part.name, arguments=arguments, **lifetime)
    bind = channel.exchange_bind if part.to_exchange else channel.queue_bind
    return partial(bind, part.destination, part.source, part.key, arguments)


def _conflict(part: Queue | Exchange, reply: str) -> str:
    kind, found = type(part).__name__.lower(), _DIFFERENCE.search(reply)
    if isinstance(part, Exchange) and part.conflict and found:
        return part.conflict.format(current=re.sub(r"\D", "", found[3].rpartition("=")[2]))
    difference = f"its {found[1]} is {found[3]}, and we need {found[2]}" if found else reply
    return (
        f"The {kind} {part.name!r} exists with other arguments: {difference}. Nothing was deleted. "
        f"Use another queue name or JOBS_NAMESPACE, or move its messages away and delete the {kind}."
    )
