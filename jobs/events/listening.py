"""`listen()`: a live subscription, on a queue that ends with its connection."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, Self

from jobs.app.broker import Broker
from jobs.app.runtime import get_broker
from jobs.backends.base import Delivery, mailbox
from jobs.core.errors import BrokerUnavailable, ConfigError, InvalidJob
from jobs.core.events import envelope
from jobs.core.events.envelope import Event
from jobs.core.events.interest import Interest
from jobs.core.functions import afinish, finish, is_async

log = logging.getLogger("jobs.events")
Callback = Callable[[Event[Any]], object]


class Subscription:
    """Close it, or use it in a `with` block."""

    def __init__(self, broker: Broker, interest: Interest, callback: Callback) -> None:
        self._interest = interest
        self._callback = callback
        self._payloads = broker.payloads
        self._closed = False
        self._inbox: SimpleQueue[Delivery | None] = mailbox()
        self._stop = broker.backend.listen(interest, self._inbox.put)
        threading.Thread(target=self._run, name="jobs-listener", daemon=True).start()

    def close(self) -> None:
        """No further call begins, and the queue is deleted."""
        if not self._closed:
            self._closed = True
            self._inbox.put(None)
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self) -> None:
        while (delivery := self._inbox.get()) is not None and not self._closed:
            delivery.complete()
            try:
                event = envelope.decode(delivery.body)
                if isinstance(event, envelope.Summary) and self._interest.accepts(event):
                    event = envelope.decode(self._payloads.read(delivery.body))
            except (InvalidJob, BrokerUnavailable) as error:
                log.warning("A listener skipped a message. %s", error)
                continue
            try:
                if self._interest.accepts(event):
                    finish(self._callback(event.event()), self._callback)
            except Exception:
                log.exception("A listener failed on the event %s.", event.id)


def listen(
    pattern: str | Sequence[str],
    callback: Callback,
    *,
    where: Mapping[str, Any] | None = None,
    where_body: Mapping[str, Any] | None = None,
) -> Subscription:
    """Call `callback` with each matching event published from now on, one at a time, on a thread of its own.

    An async callback runs on the event loop that called `listen`.
    """
    interest = Interest.of("listen()", pattern, where, where_body)
    if not callable(callback):
        raise ConfigError(f"listen() takes a function of one argument, the event, and got {callback!r:.80}.")
    if is_async(callback):
        callback = _on_this_loop(callback)
    return Subscription(get_broker(), interest, callback)


def _on_this_loop(callback: Callable[[Event[Any]], Any]) -> Callback:
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        raise ConfigError("listen() with an async callback must be called from async code.") from None

    async def call(event: Event[Any]) -> None:
        await afinish(callback(event))

    return lambda event: asyncio.run_coroutine_threadsafe(call(event), loop).result()
