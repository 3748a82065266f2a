"""The limits that `jobs.queue()` puts on senders, and each process's credits under a `max_length`."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from jobs.core.durations import parse_duration
from jobs.core.errors import ConfigError
from jobs.core.options import check_count
from jobs.core.rates import Pace, parse_rate

_FRESH_SECONDS = 0.1
_SHARE = 8  # Senders do not know of each other, so each takes only this part of the room that it finds.
_MOST = 200


class Length(NamedTuple):
    ready: int
    throttled: int


class Credits:
    """The right to add to a queue, so that not every send must measure it. A send is `admitted`, and then `landed`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._left = self._admitted = self._landed = 0
        self._until = 0.0

    def spend(self) -> bool:
        with self._lock:
            if self._left <= 0 or time.monotonic() > self._until:
                return False
            self._left -= 1
            self._admitted += 1
            return True

    def renew(self, most: int, measure: Callable[[], Length]) -> Length | None:
        """Measure the queue, and admit one send if there is room for it. If not, say what fills the queue."""
        landed = self._landed  # What lands from now on may be missing from the measure.
        room = most - sum(length := measure())
        with self._lock:
            room -= self._admitted - landed
            if room > 0:
                self._grant(min(max(room // _SHARE, 1), _MOST))
            return None if room > 0 else length

    @contextmanager
    def reserving(self, count: int) -> Iterator[None]:
        """While a thread makes room, the others must not take it."""
        with self._lock:
            self._admitted += count
        try:
            yield
        finally:
            with self._lock:
                self._landed += count

    def grant(self, count: int) -> None:
        """Admit one send, having made room for `count`."""
        with self._lock:
            self._grant(count)

    def land(self) -> None:
        with self._lock:
            self._landed += 1

    def _grant(self, count: int) -> None:
        self._left, self._until = count - 1, time.monotonic() + _FRESH_SECONDS
        self._admitted += 1


WHEN_FULL = ("reject", "block", "drop_oldest", "sample")
DEFAULT_SAMPLE = 0.1


@dataclass(frozen=True)
class Limits:
    max_length: int | None
    when_full: str
    sample: float
    pace: Pace | None
    block_timeout: float | None  # Seconds.

    @property
    def evicts(self) -> bool:
        return self.when_full in ("drop_oldest", "sample")


def read_limits(options: Mapping[str, Any]) -> Limits | None:
    """None for a queue without any."""
    max_length, rate, timeout = map(options.get, ("max_length", "send_rate", "block_timeout"))
    when_full = str(options.get("when_full", "reject")).strip().lower()
    sample = options.get("sample", DEFAULT_SAMPLE)
    if when_full not in WHEN_FULL:
        raise ConfigError(f"when_full={options['when_full']!r:.60} is not one of {', '.join(WHEN_FULL)}.")
    if type(sample) not in (int, float) or not 0 < sample <= 1:
        raise ConfigError(f"sample={sample!r:.60} must be a share above 0 and up to 1, such as 0.1.")
    if max_length is not None:
        check_count(max_length, "max_length")
    elif "when_full" in options:
        raise ConfigError("when_full needs a max_length, or the queue is never full.")
    pace = None if rate is None else parse_rate(rate, "send_rate")
    seconds = None if timeout is None else parse_duration(timeout, "block_timeout").total_seconds()
    return Limits(max_length, when_full, sample, pace, seconds) if max_length or pace else None
