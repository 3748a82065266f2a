"""When a cron expression ticks. Times are seconds since the epoch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from datetime import datetime, tzinfo
from itertools import takewhile
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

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


class Schedule:
    """Five fields, or six with the seconds first. `label` names the actor in errors."""

    def __init__(self, cron: object, timezone: object = None, label: str = "A schedule") -> None:
        self.zone = _zone("UTC" if timezone is None else timezone, label)
        problem = f"{label}: cron={cron!r:.80}"
        if not isinstance(cron, str) or len(cron) > _LONGEST_TEXT:
            raise ConfigError(f'{problem} must be text such as "30 2 * * *", up to {_LONGEST_TEXT} long.')
        self.text = " ".join(cron.split())
        fields = _SHORTHANDS.get(self.text.lower(), self.text).split()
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
        if len(parsed.hours) == 24:
            fields[-4] = "*"  # However it is spelled, every hour includes the one that autumn repeats.
        # cronsim follows clock changes only for five fields, so the seconds are added here.
        self.minutes = " ".join(fields[-5:])
        self._seconds = sorted(parsed.seconds)

    def after(self, moment: float) -> Iterator[int]:
        """Every tick later than `moment`, in order."""
        for minute in CronSim(self.minutes, datetime.fromtimestamp(math.floor(moment) - 60, self.zone)):
            for second in self._seconds:
                # From inside a repeated hour, cronsim may name a time in its first pass.
                if (tick := int(minute.timestamp()) + second) > moment:
                    yield tick
                    moment = tick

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
