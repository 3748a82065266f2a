"""Whether RabbitMQ is fit for the work, for `jobsctl doctor`. The checks leave no message behind."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from queue import Empty

from jobs.backends.base import mailbox
from jobs.backends.outgoing import Outgoing
from jobs.backends.rabbitmq import delays, probes
from jobs.backends.rabbitmq.amqp import PATIENT, Exchange, Route, Topology
from jobs.backends.rabbitmq.client import Client
from jobs.backends.rabbitmq.names import Names
from jobs.core.durations import format_duration
from jobs.core.errors import Error
from jobs.core.status import Finding

_OWN_TIMEOUT_SINCE = (3, 12)  # Earlier versions ignore a queue's consumer timeout.
_DEFAULT_TIMEOUT = 1800
_TICKS = 3  # Two levels.


def publishing(client: Client, names: Names) -> Iterator[Finding]:
    """RabbitMQ tells of an alarm only when it is sent something, so it is sent a message for no queue."""
    answers = mailbox()
    nowhere = Route(names.work, ":probe", Topology((Exchange(names.work, "direct"),)), optional=True)
    client.publish(nowhere, Outgoing(body=b"{}"), answers.put, client.timeout)
    while not (alarm := client.alarm):
        with suppress(Empty):
            if error := answers.get(timeout=0.05):
                yield Finding("problem", "broker", f"RabbitMQ confirms no message. {error}")
            return
    text = f"RabbitMQ is in alarm ({alarm}), and takes no jobs or retries until it has room again."
    yield Finding("problem", "alarm", text)


def delaying(client: Client, names: Names) -> Iterator[Finding]:
    try:
        client.ensure(delays.topology(names))
        client.converse(partial(probes.round_trip, names))
        seconds = client.converse(partial(probes.round_trip, names, ticks=_TICKS))
    except Error as error:
        yield Finding("problem", "delays", str(error))
        return
    if seconds < (_TICKS - 0.5) * delays.TICK_MS / 1000:
        text = (
            f"A delay of {_TICKS * delays.TICK_MS}ms ended after {seconds * 1000:.0f}ms. Keep any policy that sets "
            f"message-ttl off the queues {names.own('delay.*')}."
        )
        yield Finding("problem", "delays", text)


def consumer_timeout(version: tuple[int, ...], spans: Mapping[str, float]) -> Iterator[Finding]:
    """`spans` names what keeps a job unacked, each with its seconds. AMQP cannot ask for the server's setting."""
    if version >= _OWN_TIMEOUT_SINCE:
        limit = PATIENT["x-consumer-timeout"] / 1000
        spans = {what: seconds for what, seconds in spans.items() if math.isfinite(seconds)}
        timeout, advice = format_duration(limit), "Lower it."
    else:
        limit = _DEFAULT_TIMEOUT
        timeout = f"{format_duration(limit)} by default"
        advice = "Lower it, raise consumer_timeout in rabbitmq.conf, or upgrade to RabbitMQ 3.12."
    for what, seconds in spans.items():
        if seconds > limit:
            span = format_duration(seconds) if math.isfinite(seconds) else "unlimited"
            text = (
                f"{what} is {span}, above RabbitMQ's consumer timeout ({timeout}), after which a job is "
                f"taken back and runs twice. {advice}"
            )
            yield Finding("problem", "consumer_timeout", text)
