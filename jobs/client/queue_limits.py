"""The limits that `jobs.queue()` puts on senders, and each process's credits under a `max_length`."""

from __future__ import annotations

import math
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
from jobs.redis.credits import Tally

_FRESH_SECONDS = 0.1
_SHARE = (
    8  # A measure misses the credits that others have yet to spend, so each takes only this part of the room.
)
_MOST = 200
_LONGEST_REFUSAL = 0.005


class Length(NamedTuple):
    ready: int
    throttled: int


class _Room(NamedTuple):
    """What a measure found, as the highest counts that still fit."""

    own: int  # Of the sends that this process has admitted.
    shared: int | None  # Of the tally. None without Redis.
    until: float


class Credits:
    """The right to add to a queue, so that not every send must measure it. A send is `admitted`, and then `landed`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._left = self._admitted = self._landed = 0
        self._until = 0.0
        self._room = _Room(0, None, 0.0)

    def spend(self) -> bool:
        with self._lock:
            if self._left <= 0 or time.monotonic() > self._until:
                return False
            self._left -= 1
            self._admitted += 1
            return True

    def renew(self, most: int, measure: Callable[[], Length], tally: Tally) -> Length | None:
        """Admit one send if there is room for it. If not, say what fills the queue.

        The last measure serves again, for as long as the room that it found covers all that anybody has claimed.
        """
        room = self._room
        if (
            room.shared is not None
            and time.monotonic() < room.until
            and self._claim(room, tally, fresh=False)
        ):
            return None
        while True:
            # What lands or is claimed from now on may be missing from the measure.
            landed, admitted, claimed = self._landed, self._admitted, tally.read()
            free = most - sum(length := measure())
            shared = None if claimed is None else claimed + free - (admitted - landed)
            room = self._room = _Room(landed + free, shared, time.monotonic() + _FRESH_SECONDS)
            if self._admitted >= room.own:
                return length
            if self._claim(room, tally, fresh=True):
                return None

    def _claim(self, room: _Room, tally: Tally, *, fresh: bool) -> bool:
        if (free := room.own - self._admitted) <= 0:
            return False
        count = min(max(free // _SHARE, 1), _MOST)
        granted = None if room.shared is None else tally.claim(count, room.shared)
        if not (fresh if granted is None else granted):
            return False
        with self._lock:
            if (count := min(count, room.own - self._admitted)) > 0:
                self._grant(count, room.until)
        return count > 0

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
            self._grant(count, time.monotonic() + _FRESH_SECONDS)

    def land(self) -> None:
        with self._lock:
            self._landed += 1

    def _grant(self, count: int, until: float) -> None:
        self._left, self._until = count - 1, until
        self._admitted += 1


class Refusal:
    """The last measure of a full queue. The longer it has refused send after send, the longer that stands."""

    def __init__(self) -> None:
        self._length: Length | None = None
        self._first = self._last = self._until = -math.inf

    @property
    def standing(self) -> Length | None:
        return self._length if time.monotonic() < self._until else None

    def note(self, length: Length | None, now: float) -> None:
        """`now` is the broker's time, which the test kit holds still, so that no refusal stands there."""
        if self._length is None or now - self._last > _FRESH_SECONDS:
            self._first = now
        self._length, self._last = length, now
        self._until = time.monotonic() + min((now - self._first) / _SHARE, _LONGEST_REFUSAL)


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
