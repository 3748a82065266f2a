"""Group commit: calls that arrive while one is at the database go together in the next transaction."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from jobs.core.errors import DatabaseUnavailable, Error

T = TypeVar("T")
R = TypeVar("R")


class Grouped(Generic[T, R]):
    """`write` takes many items, and gives an answer for each. It runs on the thread of one of their callers."""

    def __init__(self, write: Callable[[list[T]], Sequence[R]]) -> None:
        self._write = write
        self._groups: dict[int, tuple[threading.Lock, deque[tuple[T, Future[R]]]]] = {}  # By process.

    def __call__(self, item: T) -> R:
        lock, waiting = self._groups.setdefault(os.getpid(), (threading.Lock(), deque()))
        waiting.append((item, answer := Future[R]()))
        with lock:
            if not answer.done():
                self._serve(waiting)
        return answer.result()

    def _serve(self, waiting: deque[tuple[T, Future[R]]]) -> None:
        calls = list(waiting.copy())
        try:
            for (_, answer), result in zip(calls, self._write([item for item, _ in calls]), strict=True):
                answer.set_result(result)
        except BaseException as error:
            # This thread's time limit or Ctrl-C is not meant for the others.
            shared = (
                error if isinstance(error, Error) else DatabaseUnavailable(f"A write ended in {error!r}.")
            )
            for _, answer in calls:
                if not answer.done():
                    answer.set_exception(shared)
            raise
        finally:
            for _ in calls:
                waiting.popleft()
