"""The operators of a filter policy. Each turns its operand into a test of one value, or raises ValueError."""

from __future__ import annotations

import ipaddress
import math
import operator
from collections.abc import Callable
from decimal import Decimal
from enum import Enum
from typing import Any, TypeGuard
from uuid import UUID

Scalar = str | int | float | bool | None
Test = Callable[[Scalar], bool]
_COMPARISONS = {"=": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_LARGEST = 2**63


def scalar(value: object) -> Scalar:
    """An attribute's value, or a policy's, as JSON holds it."""
    if isinstance(value, Enum):
        value = value.value
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | UUID):
        return str(value).encode().decode()  # A lone surrogate raises a ValueError.
    if not isinstance(value, int | float | Decimal):
        raise ValueError(f"a {type(value).__name__} is not text, a number, a boolean or None")
    if isinstance(value, int) and not -_LARGEST <= value < _LARGEST:
        raise ValueError("an integer must fit in 64 bits")
    if not math.isfinite(value):
        raise ValueError("a number must be finite")
    return int(value) if isinstance(value, int) else float(value)


def identity(value: Scalar) -> tuple[bool, Scalar]:
    """Equal for values that match exactly: 1 and 1.0, but not 1 and True."""
    return isinstance(value, bool), value


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _text(operand: object) -> str:
    text = scalar(operand) if isinstance(operand, str | Enum) else None
    if not isinstance(text, str) or not text:
        raise ValueError("it takes text that is not empty")
    return text


def _on_text(test: Callable[[str], bool]) -> Test:
    return lambda value: isinstance(value, str) and test(value)


def _prefix(operand: object) -> Test:
    start = _text(operand)
    return _on_text(lambda value: value.startswith(start))


def _suffix(operand: object) -> Test:
    end = _text(operand)
    return _on_text(lambda value: value.endswith(end))


def _equals_ignore_case(operand: object) -> Test:
    folded = _text(operand).casefold()
    return _on_text(lambda value: value.casefold() == folded)


def _wildcard(operand: object) -> Test:
    first, *rest = _text(operand).split("*")

    def test(value: str) -> bool:
        if not rest:
            return value == first
        position, end = len(first), len(value) - len(rest[-1])
        for piece in rest[:-1]:
            if (found := value.find(piece, position)) < 0:
                return False
            position = found + len(piece)
        return position <= end and value.startswith(first) and value.endswith(rest[-1])

    return _on_text(test)


def _cidr(operand: object) -> Test:
    network = ipaddress.ip_network(_text(operand), strict=False)

    def test(value: str) -> bool:
        try:
            return ipaddress.ip_address(value) in network
        except ValueError:
            return False

    return _on_text(test)


def _numeric(operand: object) -> Test:
    shape = 'it takes a comparison such as [">=", 100], or a range such as [">", 0, "<=", 150]'
    if not isinstance(operand, list | tuple) or len(operand) not in (2, 4):
        raise ValueError(shape)
    signs, bounds = operand[::2], [bound for bound in map(scalar, operand[1::2]) if _is_number(bound)]
    if len(bounds) != len(signs) or not all(isinstance(sign, str) and sign in _COMPARISONS for sign in signs):
        raise ValueError(shape)
    if len(signs) == 2 and not (signs[0][0] == ">" and signs[1][0] == "<" and bounds[0] < bounds[1]):
        raise ValueError("a range has its lower bound first, and then a greater upper bound")
    checks = [(_COMPARISONS[sign], bound) for sign, bound in zip(signs, bounds, strict=True)]
    return lambda value: _is_number(value) and all(compare(value, bound) for compare, bound in checks)


def _anything_but(operand: object) -> Test:
    if isinstance(operand, dict):
        if len(operand) != 1 or next(iter(operand)) not in _NEGATABLE:
            raise ValueError(f"it takes a value, a list of values, or one of {', '.join(_NEGATABLE)}")
        ((name, inner),) = operand.items()
        excluded = OPERATORS[name](inner)
        return _on_text(lambda value: not excluded(value))
    values = operand if isinstance(operand, list | tuple) else [operand]
    if not values:
        raise ValueError("its list is empty")
    refused = {identity(scalar(value)) for value in values}
    return lambda value: identity(value) not in refused


def _exists(operand: object) -> Test:
    """A missing key has no value to test, so the caller deals with that half of `false`."""
    if not isinstance(operand, bool):
        raise ValueError("it takes True or False")
    return lambda value: operand and value not in (None, "")


_NEGATABLE = ("prefix", "suffix", "wildcard", "equals-ignore-case")
OPERATORS: dict[str, Callable[[Any], Test]] = {
    "anything-but": _anything_but,
    "cidr": _cidr,
    "equals-ignore-case": _equals_ignore_case,
    "exists": _exists,
    "numeric": _numeric,
    "prefix": _prefix,
    "suffix": _suffix,
    "wildcard": _wildcard,
}
