"""A server that the dashboard reads. One that hangs must not leave its last figures on the screen."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from jobs.core import background
from jobs.core.errors import Error

T = TypeVar("T")
_GLANCE = 0.3
_LEAST_PATIENCE = 2.5
_MOST_PATIENCE = 60.0


class Source:
    def __init__(self, name: str, effect: str, *, optional: bool = False) -> None:
        """Once an `optional` server is down, it is given little time, so that the other figures stay fresh."""
        self._optional = optional
        self.outage: dict[str, Any] | None = None
        self.took = 0.0  # Seconds, for the last reading that succeeded.
        self._name, self._effect = name, effect
        self._reading: Future[Any] | None = None
        self._asked = 0.0
        self._read_at: float | None = None

    @property
    def patience(self) -> float:
        """A server that is far away, or has many queues, is slow without being down."""
        return min(_LEAST_PATIENCE + 2 * self.took, _MOST_PATIENCE)

    @property
    def error(self) -> str:
        return self.outage["error"] if self.outage else ""

    def read(self, action: Callable[[], T]) -> T | None:
        """None, with an `outage`, if it fails or takes too long. A late answer is out of date, and dropped."""
        if self._reading is None or self._reading.done():
            self._asked = time.monotonic()
            self._reading = reading = background.start(self._name, lambda: self._timed(action))
            hurried = self._optional and self.outage is not None
            if wait([reading], _GLANCE + 2 * self.took if hurried else self.patience).done:
                try:
                    result = reading.result()
                except Error as error:
                    self._fail(str(error))
                    return None
                self.outage, self._read_at = None, time.time()
                return result
        if (silence := time.monotonic() - self._asked) >= _LEAST_PATIENCE or self.outage is None:
            self._fail(f"It has not answered for {silence:.0f} s.")
        return None

    def _timed(self, action: Callable[[], T]) -> T:
        result = action()
        self.took = time.monotonic() - self._asked
        return result

    def _fail(self, error: str) -> None:
        self.outage = {"server": self._name, "effect": self._effect, "error": error, "read_at": self._read_at}
