"""Work in the background: an action that repeats, and actions for later."""

from __future__ import annotations

import heapq
import itertools
import logging
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import TypeVar

from jobs.core.errors import OUTAGES

log = logging.getLogger("jobs")

T = TypeVar("T")
Action = Callable[[], object]
Later = Callable[[float, Action], object]

_PATIENCE = 0.1
_MOST_THREADS = 64
_IDLE_SECONDS = 10.0


def attempt(name: str, action: Action) -> None:
    try:
        action()
    except OUTAGES as error:
        log.debug("The %s thread met an outage. %s", name, error)
    except Exception:
        log.exception("Unexpected error on the %s thread.", name)


def start(name: str, action: Callable[[], T]) -> Future[T]:
    """Run an action on a new thread, in a copy of the caller's context. No exit waits for it."""
    future, context = Future[T](), copy_context()
    future.set_running_or_notify_cancel()
    threading.Thread(
        target=context.run, args=[fill, future, action], name=f"jobs-{name}", daemon=True
    ).start()
    return future


def fill(future: Future[T], action: Callable[[], T]) -> None:
    try:
        future.set_result(action())
    except BaseException as error:
        future.set_exception(error)


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Ask less often as time passes, down to twice a second."""
    began = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - began) >= seconds:
            return False
        time.sleep(min(0.01 + waited / 10, 0.5, seconds - waited))
    return True


class Periodic:
    """Repeats an action on a thread of its own, with a pause after each round, and outlasts its errors."""

    def __init__(
        self, name: str, action: Action, pause: float | Callable[[], float], first: float = 0
    ) -> None:
        self._stopped = threading.Event()
        self._once_more = False

        def repeat() -> None:
            seconds = first
            while not self._stopped.wait(seconds):
                attempt(name, action)
                seconds = pause() if callable(pause) else pause
            if self._once_more:
                attempt(name, action)

        self._thread = threading.Thread(target=repeat, name=f"jobs-{name}", daemon=True)

    @property
    def running(self) -> bool:
        """False before its start, after its stop, and after a fork."""
        return self._thread.is_alive() and not self._stopped.is_set()

    def start(self) -> Periodic:
        self._thread.start()
        return self

    def stop(self, last_round: float = 0) -> None:
        """With `last_round`, it runs once more, and is given that many seconds."""
        self._once_more = wait = bool(last_round) and self.running
        self._stopped.set()
        if wait:
            self._thread.join(last_round)


class _Scheduler:
    """One thread runs the actions as they come due. When one has to wait for another, more threads join in."""

    def __init__(self) -> None:
        self._timers: queue.SimpleQueue[tuple[float, int, Action]] = queue.SimpleQueue()
        self._due: queue.SimpleQueue[Action] = queue.SimpleQueue()
        self._due_since: deque[float] = deque()
        self._numbers = itertools.count()
        self._threads: list[threading.Thread] = []
        self._add_threads(1)
        threading.Thread(target=self._keep_time, name="jobs-timers", daemon=True).start()

    def later(self, seconds: float, action: Action) -> None:
        if seconds > 0:
            self._timers.put((time.monotonic() + seconds, next(self._numbers), action))
        else:
            self._due_since.append(time.monotonic())
            self._due.put(action)

    def _keep_time(self) -> None:
        timers: list[tuple[float, int, Action]] = []
        grown = 0.0
        while True:
            with suppress(queue.Empty):
                wait = max(timers[0][0] - time.monotonic(), 0) if timers else _PATIENCE
                heapq.heappush(timers, self._timers.get(timeout=min(wait, _PATIENCE)))
            now = time.monotonic()
            while timers and timers[0][0] <= now:
                self.later(0, heapq.heappop(timers)[2])
            with suppress(IndexError, RuntimeError):  # Nothing waits, or no more threads can be had.
                if now - max(self._due_since[0], grown) > _PATIENCE:
                    self._threads, grown = [each for each in self._threads if each.is_alive()], now
                    count = len(self._threads)
                    self._add_threads(min(count, self._due.qsize(), _MOST_THREADS - count))

    def _add_threads(self, count: int) -> None:
        for _ in range(count):
            idle = _IDLE_SECONDS if self._threads else None
            thread = threading.Thread(target=self._work, args=[idle], name="jobs-background", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _work(self, idle: float | None) -> None:
        with suppress(queue.Empty):
            while True:
                action = self._due.get(timeout=idle)
                self._due_since.popleft()
                attempt("background", action)
                del action  # It may hold a job's body.


_schedulers: dict[int, _Scheduler] = {}  # By process, since a fork leaves the threads behind.


def later(seconds: float, action: Action) -> None:
    """Run an action off the I/O thread and on no job's thread. A slow one holds up no other."""
    pid = os.getpid()
    (_schedulers.get(pid) or _schedulers.setdefault(pid, _Scheduler())).later(seconds, action)
