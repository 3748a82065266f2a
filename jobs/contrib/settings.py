"""The JOBS dictionary of Django and Flask."""

from __future__ import annotations

import os
from collections.abc import Container, Mapping
from pkgutil import resolve_name  # noqa: TID251
from typing import Any

import dramatiq

from jobs.app.runtime import get_broker
from jobs.app.settings import DEFAULTS, OBJECTS, read_settings, setting_advice
from jobs.core.errors import ConfigError

_KNOWN = (*DEFAULTS, *OBJECTS)


def read_jobs_setting(value: object, beside: Container[str], *more: str) -> dict[str, Any]:
    """Check it, and give its keys in lower case. `beside` has the names of the framework's other settings.

    `more` are keys that only this framework has.
    """
    if not isinstance(value, Mapping):
        raise ConfigError(f"JOBS must be a dict, and is a {type(value).__name__}.")
    given: dict[str, Any] = {}
    for written, each in value.items():
        name = str(written).strip().lower()
        if name not in (*_KNOWN, *more):
            raise ConfigError(f"JOBS has no setting {written!r}.{setting_advice(name)}")
        if name in given:
            raise ConfigError(f"JOBS has {name!r} twice, in different spellings.")
        given[name] = each
    read_settings({name: each for name, each in given.items() if name in DEFAULTS})
    for name in _KNOWN:
        if (flat := f"JOBS_{name.upper()}") in beside and name not in given and flat not in os.environ:
            get_broker().unheeded.warn("The settings", flat, f" Write JOBS = {{{name!r}: ...}}.")
    return given


def make_middleware(listed: object) -> list[dramatiq.Middleware]:
    """Settings are read before the application can be imported, so a dotted path may stand for a class."""
    if not isinstance(listed, list | tuple):
        raise ConfigError("JOBS['middleware'] must be a list of dotted paths, classes or instances.")
    return [_make(each) for each in listed]


def _make(given: object) -> dramatiq.Middleware:
    try:
        found = resolve_name(given.strip()) if isinstance(given, str) else given
        made = found() if isinstance(found, type) else found
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"JOBS['middleware'] has {given!r}, which cannot be made: {error}.") from error
    if not isinstance(made, dramatiq.Middleware):
        raise ConfigError(f"JOBS['middleware'] has {given!r}, which is not a dramatiq.Middleware.")
    return made
