"""JSON that a person has typed. A number with a fraction keeps its digits until its type is known."""

from __future__ import annotations

import json
import re
from decimal import Decimal
from typing import Any, NoReturn

from jobs.core.errors import InvalidJob

_DECIMAL = re.compile(r"-?\d+(\.\d+)?")


class _Number(float):
    def __init__(self, text: str) -> None:
        self.text = text


def parse(text: str, kind: type, what: str) -> Any:
    """An array or an object, or InvalidJob."""
    try:
        value = json.loads(text.strip().lstrip("\ufeff"), parse_float=_Number, parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise InvalidJob(f"{what} are not valid JSON: {error}.") from None
    if not isinstance(value, kind):
        raise InvalidJob(f"{what} must be a JSON {'array, [...]' if kind is list else 'object, {...}'}.")
    return value


def exact(typed: Any, restored: Any, before: Any) -> Any:
    """Write each typed number so that it arrives whole. A Decimal travels as text.

    `restored` is the same value as the actor would get it, and `before` is what it replaces, where known.
    """
    if type(typed) is list:
        return [exact(each, _part(restored, n), _part(before, n)) for n, each in enumerate(typed)]
    if type(typed) is dict:
        return {key: exact(each, _part(restored, key), _part(before, key)) for key, each in typed.items()}
    if not isinstance(typed, _Number):
        return typed
    plain = float(typed)
    if isinstance(restored, Decimal):
        return typed.text
    if repr(plain) != typed.text and isinstance(before, str) and _DECIMAL.fullmatch(before):
        return typed.text
    if Decimal(repr(plain)) != Decimal(typed.text):
        raise InvalidJob(f"{typed.text:.80} would be rounded to {plain!r}. For a Decimal, put it in quotes.")
    return plain


def _part(whole: Any, key: int | str) -> Any:
    if isinstance(whole, dict):
        return whole.get(key)
    if isinstance(key, str):
        return getattr(whole, key, None)
    return whole[key] if isinstance(whole, list | tuple) and key < len(whole) else None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"it has no {constant}")
