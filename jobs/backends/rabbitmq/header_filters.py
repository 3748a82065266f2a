"""The part of a policy that RabbitMQ applies: equality on attributes.

A headers exchange knows no lists, and tells 5 from 5.0. So each value of each attribute travels as a header
of its own, named after both. A key of the policy is then one binding that takes any of its headers. Keys that
must all hold are exchanges in a row, and the branches of an `$or` are ways side by side.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any

from jobs.backends.rabbitmq.amqp import Binding, Exchange, Part
from jobs.core.events.filters import AllOf, AnyOf, Leaf, Policy
from jobs.core.events.operators import Scalar

_LONGEST_HEADER = 120
_HEADERS_PER_BINDING = 500  # A binding must fit in one frame.


def headers_of(attributes: Mapping[str, Any]) -> dict[str, str]:
    return {
        _header(name, value): "1"
        for name, values in attributes.items()
        for value in (values if isinstance(values, list) else [values])
    }


def split(policy: Policy) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the broker checks, and what only a worker can. An `$or` of both kinds may be in both."""
    in_broker = _equalities(policy.root, policy.source)
    return in_broker, {name: rule for name, rule in policy.source.items() if in_broker.get(name) != rule}


def parts(in_broker: Mapping[str, Any], entrance: str, destination: str) -> list[Part]:
    """Exchanges and bindings that lead matching events from `entrance` to the exchange `destination`."""
    made: list[Part] = [Exchange(entrance, "headers")]
    numbers = count(1)

    def connect(policy: AllOf, source: str, end: str) -> None:
        stops = [f"{entrance}.{next(numbers)}" for _ in range(len(policy.conditions) - 1)]
        made.extend(Exchange(stop, "headers") for stop in stops)
        ways = zip(policy.conditions.values(), [source, *stops], [*stops, end], strict=True)
        for condition, here, there in ways:
            if isinstance(condition, AnyOf):
                for branch in condition.branches:
                    connect(branch, here, there)
            elif isinstance(condition, Leaf):
                headers = (_header(condition.name, value) for value in condition.exact.values())
                made.extend(Binding(here, there, "", each, to_exchange=True) for each in any_of(headers))

    connect(Policy(in_broker, nested=False).root, entrance, destination)
    return made


def any_of(headers: Iterable[str]) -> Iterator[dict[str, str]]:
    """The arguments of bindings that take a message with any of these headers."""
    names = sorted(headers)
    for start in range(0, len(names), _HEADERS_PER_BINDING):
        yield {"x-match": "any", **dict.fromkeys(names[start : start + _HEADERS_PER_BINDING], "1")}


def _equalities(policy: AllOf, source: Mapping[str, Any]) -> dict[str, Any]:
    """A policy of exact values alone, which takes at least every event that the whole one takes."""
    kept = {}
    for name, condition in policy.conditions.items():
        if isinstance(condition, Leaf) and not condition.tests:
            kept[name] = source[name]
        elif isinstance(condition, AnyOf):
            branches = list(map(_equalities, condition.branches, source[name]))
            if all(branches):
                kept[name] = branches
    return kept


def _header(name: str, value: Scalar) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "is:" + json.dumps([name, value], separators=(",", ":"), ensure_ascii=False)
    encoded = text.encode()
    return text if len(encoded) <= _LONGEST_HEADER else f"is:{hashlib.sha256(encoded).hexdigest()}"
