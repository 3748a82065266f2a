"""When a cron expression or an interval ticks. Times are seconds since the epoch."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from datetime import datetime, tzinfo
from itertools import count, takewhile
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from jobs.core.durations import parse_duration
from jobs.core.errors import ConfigError
from jobs.core.text import suggest

GRACE = 10  # Seconds by which a tick may be late before it counts as missed.
_LONGEST_TEXT = 500
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_EVERY = "@every "
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
# For each field, from the last: its unit, its span, and how often it ticks with a step that is longer.
_SPANS = [
    ("d", 7, "weekly"),
    ("", 12, "yearly"),
    ("d", 31, "monthly"),
    ("h", 24, "daily"),
    ("m", 60, "hourly"),
    ("s", 60, "once a minute"),
]
# Sunday is both 0 and 7, and cronsim takes its name for 0 even where it ends a range.
_UP_TO_SUNDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|[1-7])-(?:sun|0)\b", re.IGNORECASE)


class Ticks(ABC):
    text: str
    zone: ZoneInfo
    surprise: str | None = None  # How it differs from what its author probably meant.

    @abstractmethod
    def after(self, moment: float) -> Iterator[int]:
        """Every tick later than `moment`, in order."""

    def next_after(self, moment: float) -> int:
        return next(self.after(moment))

    def due(self, last: float, now: float) -> list[int]:
        """The ticks to send, when all up to `last` are dealt with. Missed ones collapse into the latest."""
        if self.next_after(last) >= now - GRACE:
            return self._between(last, now)
        reach = GRACE
        while not (ticks := self._between(max(last, now - reach), now)):
            reach *= 2
        return ticks[-1:]

    def _between(self, start: float, end: float) -> list[int]:
        return list(takewhile(lambda tick: tick <= end, self.after(start)))


class Schedule(Ticks):
    """Five fields, or six with the seconds first. `label` names the actor in errors."""

    def __init__(self, cron: object, timezone: object = None, label: str = "A schedule") -> None:
        self.zone = _zone("UTC" if timezone is None else timezone, label)
        problem = f"{label}: cron={cron!r:.80}"
        if not isinstance(cron, str) or len(cron) > _LONGEST_TEXT:
            raise ConfigError(f'{problem} must be text such as "30 2 * * *", up to {_LONGEST_TEXT} long.')
        self.text = " ".join(cron.split())
        fields = _SHORTHANDS.get(self.text.lower(), self.text).split()
        fields[-1:] = [_UP_TO_SUNDAY.sub(r"\1-7", weekdays) for weekdays in fields[-1:]]
        try:
            parsed = CronSim(" ".join(fields), datetime(2000, 1, 1, tzinfo=ZoneInfo("UTC")))
            next(parsed)
        except CronSimError as error:
            raise ConfigError(
                f"{problem} cannot be read: {str(error).lower()}. "
                'Give the minute, hour, day, month and weekday, as in "30 2 * * *".'
            ) from None
        except StopIteration:
            raise ConfigError(f"{problem} names a day that never comes.") from None
        if long_step := _long_step(fields):
            self.surprise = f"{problem} {long_step}"
        if len(parsed.hours) == 24:
            fields[-4] = "*"  # However it is spelled, every hour includes the one that autumn repeats.
        # cronsim follows clock changes only for five fields, so the seconds are added here.
        self.minutes = " ".join(fields[-5:])
        self._seconds = sorted(parsed.seconds)

    def after(self, moment: float) -> Iterator[int]:
        for minute in CronSim(self.minutes, datetime.fromtimestamp(math.floor(moment) - 60, self.zone)):
            for second in self._seconds:
                # From inside a repeated hour, cronsim may name a time in its first pass.
                if (tick := int(minute.timestamp()) + second) > moment:
                    yield tick
                    moment = tick


class Interval(Ticks):
    """It counts from the epoch, so that all workers agree and no restart puts a tick off."""

    def __init__(self, every: object, label: str = "A schedule") -> None:
        seconds = parse_duration(every, f"{label}: every").total_seconds()
        if seconds < 1 or seconds % 1:
            raise ConfigError(f"{label}: every={every!r} must be a whole number of seconds, from 1s up.")
        self.seconds, self.zone = int(seconds), ZoneInfo("UTC")
        unit, size = next(each for each in _UNITS.items() if self.seconds % each[1] == 0)
        self.text = f"{_EVERY}{self.seconds // size}{unit}"

    def after(self, moment: float) -> Iterator[int]:
        return count((int(moment // self.seconds) + 1) * self.seconds, self.seconds)


def ticks_of(options: Mapping[str, Any], label: str = "A schedule") -> Ticks | None:
    """From the options `cron`, `timezone` and `every`."""
    cron, zone, every = options.get("cron"), options.get("timezone"), options.get("every")
    if cron is not None and every is not None:
        raise ConfigError(f"{label}: give cron= or every=, not both.")
    if cron is not None:
        return Schedule(cron, zone, label)
    if zone is not None:
        raise ConfigError(f"{label}: timezone= goes with cron=.")
    return None if every is None else Interval(every, label)


def read_ticks(text: str, zone: str) -> Ticks:
    """From the `text` and zone that were stored."""
    return Interval(text.removeprefix(_EVERY)) if text.startswith(_EVERY) else Schedule(text, zone)


def _long_step(fields: list[str]) -> str | None:
    for field, (unit, span, how_often) in zip(fields[::-1], _SPANS, strict=False):
        for step in map(int, re.findall(r"/([0-9]+)", field)):
            if step > span:
                advice = f' For an interval, use every="{step}{unit}".' if unit else ""
                return f"ticks {how_often}, since a step starts afresh after {span}.{advice}"
    return None


def _zone(name: object, label: str) -> ZoneInfo:
    text = str(name) if isinstance(name, tzinfo) else name
    problem = f'{label}: timezone={name!r:.80} is not the name of a time zone, such as "America/New_York".'
    if not isinstance(text, str) or len(text) > 80:
        raise ConfigError(problem)
    try:
        return ZoneInfo(text.strip())
    except (KeyError, ValueError, OSError):
        known = {each.lower(): each for each in available_timezones()}
    if spelled := known.get(text.strip().lower().replace(" ", "_")):
        return ZoneInfo(spelled)
    raise ConfigError(problem + suggest(text, known.values()))
