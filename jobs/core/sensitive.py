"""`sensitive`: hiding arguments from people, by their place in a call and by their value in a text.

A place is an argument's position or keyword, and then any fields: "1", "card" or "order.card".
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from jobs.core import encryption
from jobs.core.dead_letter import EARLIER
from jobs.core.errors import InvalidJob

HIDDEN = "[hidden]"
OPTION = "sensitive_arguments"  # The places, for processes that lack the actor.
HEADER = "x-jobs-sensitive"  # The same for a dead letter or a held job, whose sender may have lacked it too.
_SHORTEST = 3  # A shorter value would be found all over a text.
_SHORTEST_INSIDE_A_WORD = 6
_PYDANTIC_INPUT = re.compile(r"(?<=input_value=).*(?=, input_type=)")  # It is cut short, and so not found.


def places_in(options: Any) -> list[str]:
    given = options.get(OPTION) if isinstance(options, dict) else None
    return [each for each in given if isinstance(each, str)] if isinstance(given, list) else []


def has_places(options: Any) -> bool:
    """Its own, or those of a job that its options carry, such as a later step of its pipeline."""
    pending = [options]
    while pending:
        if isinstance(value := pending.pop(), dict):
            if OPTION in value:
                return True
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
    return False


def mark(options: dict[str, Any], places: Iterable[str]) -> None:
    if marked := sorted({*places_in(options), *places}):
        options[OPTION] = marked


def mark_callback(options: dict[str, Any], args: Sequence[Any]) -> None:
    """Dramatiq's callbacks get the message of their job, and `on_failure` the exception's text too."""
    if args and isinstance(args[0], dict) and has_places(args[0].get("options")):
        failed = len(args) > 1 and isinstance(args[1], dict) and args[1].keys() == {"type", "message"}
        mark(options, ["0.args", "0.kwargs", "0.options", *(["1.message"] if failed else [])])


def headers_of(options: dict[str, Any]) -> dict[str, str]:
    return {HEADER: ",".join(places_in(options))} if OPTION in options else {}


def places_in_headers(headers: Mapping[str, Any]) -> list[str]:
    given = headers.get(HEADER)
    return given.split(",") if given and isinstance(given, str) else []


def hide(
    args: Sequence[Any], kwargs: Mapping[str, Any], places: Iterable[str], found: list[Any] | None = None
) -> tuple[list[Any], dict[str, Any]]:
    """A copy of a call that may be shown. What it lacks is added to `found`."""
    args, kwargs, found = list(args), dict(kwargs), [] if found is None else found
    for first, *path in (place.split(".") for place in places):
        if first in kwargs:
            kwargs[first] = _hide_at(kwargs[first], path, found)
        elif first.isdecimal() and len(first) < 9 and int(first) < len(args):
            args[int(first)] = _hide_at(args[int(first)], path, found)
    return args, kwargs


def hide_in_body(body: bytes, places: Sequence[str]) -> bytes:
    """A job's or an event's bytes as they may be shown. If they are not JSON, that is none of them."""
    if encryption.is_encrypted(body) or not (places or OPTION.encode() in body):
        return body
    try:
        document = msgspec.json.decode(body, type=dict)
        shown = _hide_in_document(document, places)
        return body if shown == document else msgspec.json.encode(shown)
    except (msgspec.DecodeError, ValueError, TypeError, KeyError, RecursionError):
        return HIDDEN.encode()


def restore(edited: Any, shown: Any, real: Any) -> Any:
    """Put back each real value whose stand-in an edit has left where it was."""
    if isinstance(edited, str) and edited == HIDDEN:
        if shown != HIDDEN:
            raise InvalidJob(f"{HIDDEN} keeps a value only in the place where the letter shows it.")
        return real
    if type(edited) is dict:
        return {key: restore(each, _part(shown, key), _part(real, key)) for key, each in edited.items()}
    if type(edited) in (list, tuple):
        return type(edited)(restore(each, _part(shown, n), _part(real, n)) for n, each in enumerate(edited))
    return edited


class Secrets:
    """The sensitive values of one call, to be taken out of texts."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], places: Iterable[str]) -> None:
        found: list[Any] = []
        hide(args, kwargs, places, found)
        texts = {text for text in _leaves(found) if len(text) >= _SHORTEST and text != HIDDEN}
        spelt = {each for text in texts for each in (text, repr(text)[1:-1], json.dumps(text)[1:-1])}
        self._spellings = sorted(spelt, key=len, reverse=True)

    def hide(self, text: str) -> str:
        for each in self._spellings:
            if len(each) >= _SHORTEST_INSIDE_A_WORD:
                text = text.replace(each, HIDDEN)
            elif each in text:
                text = re.sub(rf"(?<![^\W_]){re.escape(each)}(?![^\W_])", HIDDEN, text)
        return _PYDANTIC_INPUT.sub(HIDDEN, text)

    def hide_within(self, value: Any, depth: int = 20) -> Any:
        """In every text that plain dicts, lists and tuples hold."""
        if type(value) is dict and depth:
            return {key: self.hide_within(each, depth - 1) for key, each in value.items()}
        if type(value) in (list, tuple) and depth:
            return type(value)(self.hide_within(each, depth - 1) for each in value)
        return self.hide(value) if type(value) is str else value


def _hide_at(value: Any, path: list[str], found: list[Any]) -> Any:
    """A value that lacks the field is hidden whole, since it may have it under another name."""
    if path and isinstance(value, list | tuple):
        return [_hide_at(each, path, found) for each in value]
    if path and isinstance(value, dict) and path[0] in value:
        return value | {path[0]: _hide_at(value[path[0]], path[1:], found)}
    found.append(value)
    return HIDDEN


def _hide_in_document(document: dict[str, Any], places: Sequence[str]) -> dict[str, Any]:
    options = _hide_in_carried(dict(document.get("options", {})))
    places = [*places, *places_in(options)]
    if earlier := options.get(EARLIER):
        bodies = [hide_in_body(base64.b64decode(each["body"]), places) for each in earlier]
        options[EARLIER] = [
            each | {"body": base64.b64encode(body).decode()}
            for each, body in zip(earlier, bodies, strict=True)
        ]
    if "actor_name" not in document:  # An event is its subscriber's one argument.
        (event,), _ = hide([document], {}, places)
        return {**event, "options": options}
    call = msgspec.convert([document["args"], document["kwargs"]], tuple[list[Any], dict[str, Any]])
    args, kwargs = hide(*call, places)
    return document | {"args": args, "kwargs": kwargs, "options": options}


def _hide_in_carried(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_hide_in_carried, value)]
    if not isinstance(value, dict):
        return value
    if "actor_name" in value and has_places(value.get("options")):
        return _hide_in_document(value, ())
    return {name: _hide_in_carried(each) for name, each in value.items()}


def _leaves(pending: list[Any]) -> Iterator[str]:
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
        elif not isinstance(value, bool | None):
            yield str(value)


def _part(whole: Any, key: Any) -> Any:
    if isinstance(whole, list | tuple):
        return whole[key] if isinstance(key, int) and key < len(whole) else None
    return whole.get(key) if isinstance(whole, dict) else None
