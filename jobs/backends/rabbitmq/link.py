"""One connection that comes back by itself, on any of the nodes. It lives on the I/O thread."""

from __future__ import annotations

import logging
import random
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import pika
from pika import exceptions

from jobs.backends.rabbitmq import refusals
from jobs.backends.rabbitmq.acks import AckBatcher
from jobs.backends.rabbitmq.amqp import Topology
from jobs.backends.rabbitmq.connection import Connection
from jobs.backends.rabbitmq.loop import Loop
from jobs.core.errors import BrokerUnavailable, ConfigError, Error
from jobs.core.logs import OutageLog

log = logging.getLogger("jobs.rabbitmq")
T = TypeVar("T")

# A script is given a channel. It yields each call that takes a `callback`, and gets the reply's method back.
Steps = Generator[Callable[..., Any], Any, T]
Script = Callable[[Any], Steps[T]]

_LONGEST_PAUSE = 1.0
_MOST_SPARE = 8


class StartOver(Exception):
    """A script that has lost its channel raises it, with the script to run on a new one."""


def outage_log() -> OutageLog:
    """A process's links share one, since they go and return together."""
    return OutageLog(log, "%s Trying again.", "RabbitMQ is back.")


class Link:
    def __init__(self, loop: Loop, nodes: Sequence[pika.URLParameters], role: str, outage: OutageLog) -> None:
        self.loop = loop
        self.batcher = AckBatcher(loop)
        self.connection: Connection | None = None
        self.declared: set[Topology] = set()
        self.spare: list[Any] = []  # Channels that quick requests have left open.
        self.blocked: str | None = None  # The broker's reason, during an alarm.
        self.refusal: ConfigError | None = None  # Set while every node refuses the login.
        self.closed = False
        self.version: tuple[int, ...] = ()
        self.on_change: Callable[[], None] = lambda: None
        self._nodes = nodes
        self._role = role
        self._outage = outage
        self._alarms = OutageLog(
            log, "RabbitMQ is in alarm and takes no messages: %s.", "RabbitMQ's alarm is over."
        )
        self._index = 0
        self._problems: dict[str, str] = {}
        self._failures = 0
        self._refusals = 0
        self._connecting = False
        self._waiting: list[Callable[[Connection], None]] = []
        self._requests: set[_Request[Any]] = set()

    def when_open(self, action: Callable[[Connection], None]) -> None:
        if self.closed:
            return
        if self.connection is not None and self.connection.is_open:
            action(self.connection)
        else:
            self._waiting.append(action)
            if self.connection is None and not self._connecting:
                self._connect()

    def forget(self, action: Callable[[Connection], None]) -> None:
        if action in self._waiting:
            self._waiting.remove(action)

    def request(self, script: Script[T], timeout: float | None, *, quick: bool = False) -> Future[T]:
        """Run a script on its own channel, from the start again if the connection is lost. Any thread.

        A `quick` one only asks questions, which cost less than a channel. So it passes its channel on.
        """
        request = _Request(self, script, timeout, quick)

        def begin() -> None:
            self._requests.add(request)
            request.future.add_done_callback(lambda _: self._requests.discard(request))
            request.begin()

        self.loop.soon(begin)
        return request.future

    def unavailable(self) -> Error:
        """Why nothing gets through now."""
        if self.refusal is not None:
            return ConfigError(*self.refusal.args)
        if self.blocked is not None:
            return BrokerUnavailable(f"RabbitMQ is in alarm and takes no messages: {self.blocked}.")
        if self.connection is not None or not self._problems:
            return BrokerUnavailable(f"RabbitMQ at {self._address} did not answer in time.")
        problems = "; ".join(f"{node}: {problem}" for node, problem in self._problems.items())
        return BrokerUnavailable(f"RabbitMQ cannot be reached ({problems}). Check JOBS_BROKER_URL.")

    def close(self) -> None:
        self.closed = True
        self._waiting.clear()
        for request in list(self._requests):
            request.fail(BrokerUnavailable("The connection to RabbitMQ was closed."))
        self._hang_up()

    def _hang_up(self) -> None:
        if self.connection is not None and self.connection.is_open:
            self.batcher.flush()
            channels = self.connection.channels
            for channel in channels:
                channel.leave()
            if any(channel.is_open for channel in channels):
                self.loop.later(0.002, self._hang_up)
            else:
                self.connection.close()

    @property
    def _address(self) -> str:
        node = self._nodes[self._index]
        return f"{node.host}:{node.port}"

    def _connect(self) -> None:
        self._connecting = bool(self._waiting)
        if self._connecting:
            Connection(self._nodes[self._index], self._opened, self._failed, self._lost, self.loop.ioloop)

    def _opened(self, connection: Any) -> None:
        self._outage.note(None)
        self.connection, self.refusal = connection, None
        self._connecting, self._failures, self._refusals = False, 0, 0
        self._problems.clear()
        version = str(connection.server_properties.get("version", ""))
        self.version = tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())
        connection.add_on_connection_blocked_callback(lambda _, frame: self._alarm(frame.method.reason))
        connection.add_on_connection_unblocked_callback(lambda _, frame: self._alarm(None))
        waiting, self._waiting = self._waiting, []
        for action in waiting:
            self.when_open(action)
        if self.closed:
            self.close()

    def _failed(self, connection: object, error: BaseException) -> None:
        node, problem = self._nodes[self._index], _describe(error)
        self._problems[self._address] = problem
        self._failures += 1
        self._refusals = self._refusals + 1 if _is_refusal(problem) else 0
        self.refusal = None
        if self._refusals >= len(self._nodes):
            self.refusal = ConfigError(
                f"RabbitMQ at {self._address} refused the login to the virtual host {node.virtual_host!r}: "
                f"{problem}. Check JOBS_BROKER_URL, and percent-encode special characters in its password."
            )
            for request in list(self._requests):
                request.refused(self.refusal)
            if self._refusals == len(self._nodes) and self._outage.problem:  # Waiting will not end this one.
                log.warning("%s", self.refusal)
            self.on_change()
        elif self._failures == len(self._nodes):
            self._outage.note(self.unavailable())
        self._index = (self._index + 1) % len(self._nodes)
        rounds, untried = divmod(self._failures, len(self._nodes))
        pause = 0 if untried else min(0.05 * 2 ** min(rounds, 8), _LONGEST_PAUSE) * random.uniform(0.5, 1)
        self.loop.later(pause, self._connect)

    def _lost(self, connection: object, error: BaseException) -> None:
        if not self.closed:
            lost = f"Lost the {self._role} connection to RabbitMQ at {self._address}: {_describe(error)}."
            # An idle sender's connection is often dropped, and is no outage unless the next one fails.
            log.debug("%s", lost) if self._role == "publishing" else self._outage.note(lost)
        self.connection = self.blocked = self._alarms.problem = None
        # Lasting queues keep their bindings, which may be hundreds. Whoever misses a queue declares it again.
        self.declared -= {each for each in self.declared if each.exclusive_queues}
        self._index = (self._index + 1) % len(self._nodes)
        self._connecting = True
        self.loop.later(0.05, self._connect)

    def _alarm(self, reason: str | None) -> None:
        self.blocked = reason
        self._alarms.note(reason)
        self.on_change()


class _Request(Generic[T]):
    def __init__(self, link: Link, script: Script[T], timeout: float | None, quick: bool) -> None:
        self.future: Future[T] = Future()
        self._link = link
        self._script = script
        self._timeout = timeout
        self._quick = quick
        self._timer: Any = None
        self._channel: Any = None
        self._steps: Steps[T] | None = None

    def begin(self) -> None:
        self._wind()
        self._link.when_open(self._open)

    def refused(self, error: Error) -> None:
        if self._timeout is not None:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        if not self.future.done():
            self._end()
            self.future.set_exception(error)

    def _wind(self) -> None:
        """The timeout is for silence, so a long script that makes progress goes on."""
        if self._timer is not None:
            self._link.loop.cancel(self._timer)
        if self._timeout is not None:
            self._timer = self._link.loop.later(self._timeout, lambda: self.fail(self._link.unavailable()))

    def _open(self, connection: Connection) -> None:
        if self.future.done():
            return
        spare = self._link.spare = [each for each in self._link.spare if each.staying]
        if self._quick and spare:
            self._channel = spare.pop()
            self._channel.on_close = self._closed
            self._start(self._channel)
        else:
            self._channel = connection.channel(on_open_callback=self._start)
            self._channel.on_close = self._closed
            self._channel.add_on_close_callback(lambda channel, error: channel.on_close(channel, error))

    def _start(self, channel: Any) -> None:
        steps = self._steps = self._script(channel)
        self._advance(lambda: next(steps))

    def _reply(self, frame: Any) -> None:
        steps = self._steps
        if steps is not None and not self.future.done():
            self._wind()
            self._advance(lambda: steps.send(frame.method))

    def _closed(self, channel: object, error: Exception) -> None:
        steps, self._steps = self._steps, None
        if self.future.done():
            return
        if steps is not None and isinstance(error, exceptions.ChannelClosedByBroker):
            self._advance(lambda: steps.throw(error))
        else:
            self._link.loop.later(
                0.1, lambda: None if self.future.done() else self._link.when_open(self._open)
            )

    def _advance(self, step: Callable[[], Callable[..., Any]]) -> None:
        if self.future.done():
            self._end()
            return
        try:
            step()(callback=self._reply)
        except StopIteration as end:
            if self._quick and len(self._link.spare) < _MOST_SPARE:
                self._link.spare.append(self._channel)
                self._channel = None
            self._end()
            self.future.set_result(end.value)
        except StartOver as again:
            (self._script,) = again.args
            self._link.when_open(self._open)
        except exceptions.ChannelClosedByBroker as error:
            self.fail(refusals.of_request(error))
        except Exception as error:
            self.fail(error)

    def _end(self) -> None:
        self._link.forget(self._open)
        if self._timer is not None:
            self._link.loop.cancel(self._timer)
            self._timer = None
        if self._channel is not None:
            self._channel.leave()


def _is_refusal(problem: str) -> bool:
    return "ACCESS_REFUSED" in problem or "NOT_ALLOWED" in problem


def _describe(error: BaseException) -> str:
    """The innermost cause, from under pika's layers of wrapping."""
    inner = getattr(error, "exceptions", None) or [getattr(error, "exception", None) or error.__cause__]
    cause = inner[-1] or next((arg for arg in error.args if isinstance(arg, BaseException)), None)
    if cause is not None:
        return _describe(cause)
    return str(getattr(error, "reply_text", None) or getattr(error, "strerror", None) or error) or repr(error)
