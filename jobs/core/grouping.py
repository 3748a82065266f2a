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


class _Line(Generic[T, R]):
    def __init__(self) -> None:
        self.waiting: deque[tuple[T, Future[R]]] = deque()
        self.writing = threading.Lock()
        # Each group waits at a gate of its own, so that no caller who has an answer waits for the next write.
        self.gate = threading.Lock()


class Grouped(Generic[T, R]):
    """`write` takes many items, and gives an answer for each. It runs on the thread of one of their callers."""

    def __init__(self, write: Callable[[list[T]], Sequence[R]]) -> None:
        self._write = write
        self._lines: dict[int, _Line[T, R]] = {}  # By process.

    def __call__(self, item: T) -> R:
        line = self._lines.get(pid := os.getpid()) or self._lines.setdefault(pid, _Line())
        line.waiting.append((item, answer := Future[R]()))
        with line.gate:
            if not answer.done():
                with line.writing:
                    if not answer.done():
                        line.gate = threading.Lock()
                        self._serve(line.waiting)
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
