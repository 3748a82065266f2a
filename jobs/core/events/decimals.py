"""A Decimal travels as text, to keep its digits. A filter must still see a number, so its place is noted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

Place = list[str | int]


def places(body: object, wire: object) -> list[Place]:
    """The way to each Decimal in a body, of which `wire` is the JSON form."""
    kept = msgspec.to_builtins(body, str_keys=True, builtin_types=(Decimal,), enc_hook=_look_inside)
    return [] if kept == wire else list(_find(kept, []))


def as_numbers(wire: Any, found: Sequence[Place]) -> Any:
    """A copy of a body, with a number in each of these places."""
    if not found:
        return wire
    root = [msgspec.to_builtins(wire)]
    for place in found:
        with suppress(LookupError, TypeError, ValueError):  # Another program may have written it.
            holder: Any = root
            *steps, last = 0, *place
            for step in steps:
                holder = holder[step]
            if isinstance(holder[last], str):
                holder[last] = float(holder[last])
    return root[0]


def _look_inside(value: Any) -> Any:
    return value.model_dump(by_alias=True, round_trip=True) if hasattr(value, "model_dump") else None


def _find(value: object, place: Place) -> Iterator[Place]:
    if isinstance(value, Decimal):
        yield place
    elif isinstance(value, dict | list | tuple):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _find(item, [*place, step])
