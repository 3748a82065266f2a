"""Rates as people write them."""

from __future__ import annotations

import re
from typing import NamedTuple

from jobs.core.durations import MAX_DELAY, parse_duration
from jobs.core.errors import ConfigError

_RATE = re.compile(r"([0-9][0-9_]{0,14}(?:\.[0-9]{1,9})?)\s*(?:/|\sper\s)\s*(\S.{0,40})", re.IGNORECASE)
_FASTEST = 1_000_000


class Pace(NamedTuple):
    """`starts` in each `period`, which is in seconds."""

    starts: int
    period: float

    @property
    def interval(self) -> float:
        return self.period / self.starts


def parse_rate(value: object, name: str) -> Pace:
    """Read "100/s", "5/m", "1000/hour" or "10/30s"."""
    unreadable = ConfigError(f'{name}={value!r:.60} is not a rate. Write "100/s", "5/m", "2/h" or "10/30s".')
    found = _RATE.fullmatch(value.strip()) if isinstance(value, str) else None
    if found is None:
        raise unreadable
    count, span = float(found[1].replace("_", "")), found[2]
    try:
        period = parse_duration(f"1{span}" if span[0].isalpha() else span, name).total_seconds()
    except ConfigError:
        raise unreadable from None
    if not count or not period:
        raise ConfigError(f"{name}={value!r} must be more than zero. To stop a queue, run: jobsctl pause")
    if not 1 / _FASTEST <= period / count <= MAX_DELAY.total_seconds():
        raise ConfigError(f"{name}={value!r} must be between one a year and {_FASTEST:,} a second.")
    starts = max(int(count), 1)
    return Pace(starts, period * starts / count)
