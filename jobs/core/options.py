"""Options as users write them, checked and turned into what Dramatiq's messages and actors hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

import dramatiq

from jobs.core.durations import check_delay, parse_delay, parse_duration, parse_millis
from jobs.core.errors import ConfigError, Error, InvalidJob
from jobs.core.text import suggest

_MILLIS = ("min_backoff", "max_backoff", "time_limit", "max_age", "result_ttl")
_CALLBACKS = ("on_success", "on_failure", "on_retry_exhausted", "on_dead")
_FOR_ONE_JOB = ("priority", "idempotency_key", "max_retries", "min_backoff", "max_backoff")


def actor_options(actor_name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    options = _dramatiq_options(given, f"{actor_name}: ", ConfigError)
    if options.get("retry_when") is not None and not callable(options["retry_when"]):
        raise ConfigError(
            f"{actor_name}: retry_when takes a function of the retries so far and the exception."
        )
    if (throws := options.get("throws")) is not None:
        options["throws"] = kinds = tuple(throws) if isinstance(throws, list | tuple | set) else (throws,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise ConfigError(f"{actor_name}: throws takes an exception class, or a tuple of them.")
    return options


def message_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """For Dramatiq's `message_with_options` and `send_with_options`."""
    options = _dramatiq_options(given, "", InvalidJob)
    if options.get("delay") is not None:
        options["delay"] = parse_millis(options["delay"], "delay", InvalidJob)
    return options


def send_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """For `with_options`, where a bare number is no duration."""
    options = {name: value for name, value in given.items() if value is not None}
    for name, value in options.items():
        if name not in _FOR_ONE_JOB:
            raise InvalidJob(f"A job has no option {name!r}.{suggest(name, _FOR_ONE_JOB)}")
        if name in _MILLIS:
            options[name] = parse_duration(value, name, InvalidJob)
    if type(options.get("priority", 0)) is not int:
        raise InvalidJob(f"priority={options['priority']!r} must be a whole number. Lower runs first.")
    if "idempotency_key" in options:
        options["idempotency_key"] = str(options["idempotency_key"])
    return _dramatiq_options(options, "", InvalidJob)


def delay_of(delay: object, at: object) -> Callable[[float], float]:
    """Check `delay=` and `at=`, and give the seconds to wait as a function of the time of sending."""
    if at is None:
        seconds = 0.0 if delay is None else parse_delay(delay)
        return lambda now: seconds
    if delay is not None:
        raise InvalidJob("Give delay= or at=, not both.")
    if not isinstance(at, datetime) or at.utcoffset() is None:
        raise InvalidJob(f"at={at!r:.80} must be a datetime with a time zone, such as datetime.now(UTC).")
    return lambda now: check_delay(max(at.timestamp() - now, 0.0))


def _dramatiq_options(given: Mapping[str, Any], prefix: str, error: type[Error]) -> dict[str, Any]:
    options = dict(given)
    for name, value in given.items():
        if value is None:
            continue
        if name in _MILLIS:
            millis = parse_millis(value, prefix + name, error)
            options[name] = millis if math.isinf(millis) else math.ceil(millis)
        elif name in _CALLBACKS:
            options[name] = value.actor_name if isinstance(value, dramatiq.Actor) else value
            if not isinstance(options[name], str):
                raise error(f"{prefix}{name} takes an actor or its name, not {value!r:.80}.")
        elif name == "max_retries" and (type(value) is not int or value < 0):
            raise error(
                f"{prefix}max_retries={value!r} must be a whole number from 0 up, or None for no limit."
            )
    return options


def check_count(value: object, name: str) -> None:
    if type(value) is not int or not 1 <= value <= 10**12:
        raise ConfigError(f"{name}={value!r:.60} must be a whole number from 1 up.")
