"""What pages read from the database. Tabs share each reading, and no request waits long for a slow one."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

from jobs.core import background

Read = Callable[..., dict[str, Any]]
_WAIT = 0.5
_AT_ONCE = 3  # Of one kind, so that slow searches leave connections for the other pages.
_SHARED_FOR = 0.5
_REST = 5  # A reading is repeated no sooner than this many times as long as it took.
_LONGEST_REST = 30.0
_GRACE = 5.0  # How long an answer may still be shown once the next one is due.


@dataclass
class _Reading:
    previous: _Reading | None
    answer: Future[dict[str, Any]] = field(init=False)
    took: float = 0.0
    due: float = float("inf")  # While it runs.
    outdated: bool = False

    def run(self, read: Read, arguments: tuple[Hashable, ...]) -> dict[str, Any]:
        started, read_at = time.monotonic(), time.time()
        try:
            return read(*arguments) | {"read_at": read_at}
        finally:
            self.took, self.previous = time.monotonic() - started, None
            self.due = time.monotonic() + min(max(self.took * _REST, _SHARED_FOR), _LONGEST_REST)

    def is_due(self) -> bool:
        return self.answer.done() and (self.outdated or time.monotonic() > self.due)

    def is_expired(self) -> bool:
        return time.monotonic() > self.due + min(self.took, _LONGEST_REST) + _GRACE


class Lookups:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readings: dict[tuple[Read, tuple[Hashable, ...]], _Reading] = {}

    def get(self, read: Read, *arguments: Hashable) -> dict[str, Any] | None:
        """The answer with its `read_at`, or None while there is none yet. Raises what the reading raised."""
        with self._lock:
            readings = {key: each for key, each in self._readings.items() if not each.is_expired()}
            self._readings, reading = readings, readings.get((read, arguments))
            running = sum(kind is read and not each.answer.done() for (kind, _), each in readings.items())
            if (reading is None or reading.is_due()) and running < _AT_ONCE:
                new = reading = readings[read, arguments] = _Reading(reading)
                new.answer = background.start("lookup", lambda: new.run(read, arguments))
        if reading is None:
            return None
        previous = reading.previous
        if wait([reading.answer], _WAIT).done:
            return reading.answer.result()
        return previous.answer.result() if previous and not previous.is_expired() else None

    def outdate(self) -> None:
        """After an action or an outage, so that nothing from before it stays on the page."""
        with self._lock:
            for each in self._readings.values():
                each.outdated = True
