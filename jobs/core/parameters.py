"""Where an actor's parameters are in a call, and which of them are sensitive."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import takewhile
from typing import Any

from dramatiq import Actor

from jobs.core.arguments import Signature
from jobs.core.errors import ConfigError
from jobs.core.functions import signature_of
from jobs.core.text import suggest

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_PATH = re.compile(r"[^\W\d]\w*(?:\.[^\W\d][\w-]*)*")


@lru_cache(4096)
def positional_names(actor: Actor[Any, Any] | None) -> list[str]:
    parameters = _parameters(actor).values() if actor else ()
    return [each.name for each in takewhile(lambda each: each.kind in _POSITIONAL, parameters)]


@lru_cache(4096)
def sensitive_places(actor: Actor[Any, Any] | None) -> tuple[str, ...]:
    """Each by its keyword and by its position. Raises ConfigError."""
    if actor is None or (given := actor.options.get("sensitive")) is None:
        return ()
    if not isinstance(given, list | tuple | set) or not all(
        isinstance(each, str) and _PATH.fullmatch(each) for each in given
    ):
        raise ConfigError(
            f'{actor.actor_name}: sensitive takes a list of parameters or their fields, such as ["card", "user.email"].'
        )
    names, places = positional_names(actor), []
    for name, *path in (each.split(".") for each in given):
        if ":" in actor.queue_name:
            path = _in_event(actor, name, path)
        _check_parameter(actor, name)
        firsts = [name, str(names.index(name))] if name in names else [name]
        places += [".".join([first, *path]) for first in firsts]
    return tuple(places)


def _parameters(actor: Actor[Any, Any]) -> Mapping[str, inspect.Parameter]:
    signature = getattr(actor, "signature", None)
    return (signature if isinstance(signature, Signature) else signature_of(actor.fn)).parameters


def _in_event(actor: Actor[Any, Any], name: str, path: list[str]) -> list[str]:
    """The rest of an event routes it, and so cannot be hidden."""
    event = next(iter(_parameters(actor)))
    if name != event or path[:1] not in ([], ["body"]):
        raise ConfigError(
            f'{actor.actor_name}: sensitive takes "{event}.body", or a field such as "{event}.body.card".'
        )
    return path or ["body"]


def _check_parameter(actor: Actor[Any, Any], name: str) -> None:
    parameters = _parameters(actor)
    kinds = {each.kind for each in parameters.values()}
    named = [
        key for key, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if name not in named and (name in parameters or inspect.Parameter.VAR_KEYWORD not in kinds):
        raise ConfigError(
            f"{actor.actor_name}: sensitive names {name!r}, which is not one of the named parameters "
            f"({', '.join(named) or 'there are none'}).{suggest(name, named)}"
        )
