"""What an sqs:// URL says, and the limits that AWS sets."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import parse_qsl

from jobs.core.durations import parse_duration
from jobs.core.errors import ConfigError
from jobs.core.text import suggest

BATCH = 10
COUNT_LAG = 60
LONGEST_DELAY = 900
LONGEST_HOLD = 12 * 3600
RETENTION = 14 * 86400
MOST_RECEIVES = 1_000

_URL = re.compile(r"sqs://([a-z]+(?:-[a-z]+)+-\d+)/?(?:\?([^@#]*))?", re.IGNORECASE)
_RANGES = {"visibility_timeout": (2, 3600), "wait_time": (1, 20)}


class Options(NamedTuple):
    region: str
    visibility_timeout: int = 30
    wait_time: int = 20


def read_options(url: str) -> Options:
    """The error never quotes the URL, since Celery's form of it holds a secret key."""
    if not (parts := _URL.fullmatch(url)):
        raise ConfigError(
            "broker_url (JOBS_BROKER_URL) must name one region, as in sqs://eu-west-1. boto3 finds the "
            "credentials, and AWS_ENDPOINT_URL leads it to an emulator."
        )
    given = {}
    for name, value in parse_qsl(parts[2] or "", keep_blank_values=True):
        if name not in _RANGES:
            hint = suggest(name, _RANGES) or f" There are {' and '.join(_RANGES)}."
            raise ConfigError(f"An sqs:// broker_url has no option {name!r:.40}.{hint}")
        (least, most), seconds = _RANGES[name], parse_duration(value, name).total_seconds()
        if not (least <= seconds <= most and seconds.is_integer()):
            raise ConfigError(f"{name}={value} must be a whole number of seconds from {least} to {most:,}.")
        given[name] = int(seconds)
    return Options(parts[1].lower(), **given)
