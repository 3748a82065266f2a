"""The one I/O thread of a process."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from pika.adapters.select_connection import IOLoop

from jobs.backends.rabbitmq.connection import disable
from jobs.core.background import attempt

_THREAD_NAME = "jobs-io"


class Loop:
    def __init__(self) -> None:
        self.ioloop: Any = IOLoop()
        self._running = True
        _quiet_pika()
        self._thread = threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True)
        self._thread.start()

    def soon(self, action: Callable[[], object]) -> None:
        """Run `action` on the I/O thread. Any thread may call this."""
        if self._running:
            self.ioloop.add_callback_threadsafe(partial(attempt, "I/O", action))

    def later(self, seconds: float, action: Callable[[], object]) -> Any:
        """For the I/O thread alone. Returns a handle for `cancel`. Unguarded, an error would drop other timers."""
        return self.ioloop.call_later(seconds, partial(attempt, "I/O", action))

    def cancel(self, timer: Any) -> None:
        self.ioloop.remove_timeout(timer)

    def stop(self) -> None:
        self.soon(lambda: setattr(self, "_running", False))
        self._thread.join(2)

    def abandon(self) -> None:
        """In a forked child. Under gevent the thread is a greenlet, which lives on and must touch nothing."""
        self._running = False
        disable(self.ioloop)

    def _run(self) -> None:
        self.ioloop.activate_poller()
        while self._running:
            attempt("I/O", self.ioloop.poll)
            attempt("I/O", self.ioloop.process_timeouts)
        self.ioloop.deactivate_poller()
        self.ioloop.close()


def _not_ours(record: logging.LogRecord) -> bool:
    return record.threadName != _THREAD_NAME


def _quiet_pika() -> None:
    """pika logs a traceback for each lost connection. We recover from those, and say so once ourselves."""
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("pika."):
            logging.getLogger(name).addFilter(_not_ours)
