"""Filter policies, with the meaning that Amazon SNS gives them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jobs.core.errors import ConfigError
from jobs.core.events.operators import OPERATORS, Scalar, Test, identity, scalar
from jobs.core.text import suggest

MAX_DEPTH = 16
MAX_KEYS = 100
MAX_VALUES = 5_000
MAX_TEXT = 256 * 1024


@dataclass(frozen=True)
class Leaf:
    """One key, and the values and operators of which any will do."""

    name: str
    exact: Mapping[object, Scalar]
    tests: tuple[Test, ...]
    may_be_absent: bool

    def matches(self, document: Mapping[str, Any]) -> bool:
        absent = True
        for value in _items(document, self.name):
            if not isinstance(value, dict):
                absent = False
                if identity(value) in self.exact or any(test(value) for test in self.tests):
                    return True
        return absent and self.may_be_absent


@dataclass(frozen=True)
class Inside:
    """A policy for a nested object. In a list of objects, one of them must meet all of it."""

    name: str
    policy: AllOf

    def matches(self, document: Mapping[str, Any]) -> bool:
        objects = [item for item in _items(document, self.name) if isinstance(item, dict)]
        return any(map(self.policy.matches, objects or [{}]))


@dataclass(frozen=True)
class AnyOf:
    branches: tuple[AllOf, ...]

    def matches(self, document: Mapping[str, Any]) -> bool:
        return any(branch.matches(document) for branch in self.branches)


@dataclass(frozen=True)
class AllOf:
    conditions: Mapping[str, Leaf | Inside | AnyOf]

    def matches(self, document: Mapping[str, Any]) -> bool:
        return all(condition.matches(document) for condition in self.conditions.values())


class Policy:
    """A checked policy. `nested` is for bodies, and `label` names the option in errors."""

    def __init__(self, policy: object, *, nested: bool, label: str = "The filter") -> None:
        self.root = AllOf({})
        self.source: dict[str, Any] = {}  # The policy as plain JSON values.
        if policy is not None and policy != {}:
            parser = _Parser(nested, label)
            self.source = parser.plain(policy)
            self.root = parser.all_of(self.source, "", 1)

    def __bool__(self) -> bool:
        return bool(self.source)

    def matches(self, document: object) -> bool:
        """As in SNS, what is empty or is not an object meets no policy, not even `exists: false`."""
        if not self.source:
            return True
        return isinstance(document, dict) and bool(document) and self.root.matches(document)


def _items(document: Mapping[str, Any], name: str) -> Iterator[Any]:
    """The value of a key, or those in its list and in any lists inside that."""
    pending = [document[name]] if name in document else []
    while pending:
        item = pending.pop()
        if isinstance(item, list | tuple):
            pending += item
        else:
            yield item


class _Parser:
    def __init__(self, nested: bool, label: str) -> None:
        self._nested = nested
        self._label = label
        self._keys = self._values = self._text = 0

    def plain(self, value: object, depth: int = 0) -> Any:
        """Copy a policy into JSON values, and stop as soon as it passes a limit."""
        self._values += not (isinstance(value, Mapping | list | tuple) and value)
        self._text += len(value) if isinstance(value, str) else 0
        if self._values > MAX_VALUES or self._text > MAX_TEXT:
            raise self._error("", f"it is past the limit of {MAX_VALUES:,} values or {MAX_TEXT:,} characters")
        if depth > 2 * MAX_DEPTH + 3:
            raise self._too_deep()
        if isinstance(value, Mapping):
            if not all(isinstance(name, str) and name for name in value):
                raise self._error("", "every key must be text that is not empty")
            self._text += sum(map(len, value))
            return {self._scalar(name): self.plain(item, depth + 1) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.plain(item, depth + 1) for item in value]
        return self._scalar(value)

    def _scalar(self, value: object) -> Any:
        try:
            return scalar(value)
        except ValueError as error:
            raise self._error("", str(error)) from None

    def all_of(self, policy: object, path: str, depth: int) -> AllOf:
        if not isinstance(policy, dict) or not policy:
            raise self._error(path, f'a policy is a dict such as {{"region": ["US"]}}, not {policy!r:.60}')
        self._keys += len(policy)
        if self._keys > MAX_KEYS:
            raise self._error("", f"it is past the limit of {MAX_KEYS} keys")
        if depth > MAX_DEPTH:
            raise self._too_deep()
        return AllOf({name: self._condition(name, rule, path, depth) for name, rule in policy.items()})

    def _condition(self, name: str, rule: Any, parent: str, depth: int) -> Leaf | Inside | AnyOf:
        path = f"{parent}.{name}" if parent else name
        if name == "$or" and _are_branches(rule):
            if len(rule) < 2:
                raise self._error(path, "it takes at least two policies")
            return AnyOf(tuple(self.all_of(branch, parent, depth + 1) for branch in rule))
        if isinstance(rule, dict) and not _is_bare_operator(rule):
            if not self._nested:
                raise self._error(path, "attributes do not nest. Give a list of values, or use where_body=")
            return Inside(name, self.all_of(rule, path, depth + 1))
        if not isinstance(rule, list):
            raise self._error(path, f"values and operators go in a list. Write [{rule!r:.80}]")
        return self._leaf(name, rule, path)

    def _leaf(self, name: str, rule: list[Any], path: str) -> Leaf:
        if not rule or any(isinstance(item, list) for item in rule):
            raise self._error(path, "it takes a flat list of at least one value or operator")
        exact: dict[object, Scalar] = {identity(item): item for item in rule if not isinstance(item, dict)}
        tests = tuple(self._test(item, path) for item in rule if isinstance(item, dict))
        return Leaf(name, exact, tests, may_be_absent={"exists": False} in rule)

    def _test(self, item: dict[str, Any], path: str) -> Test:
        if len(item) != 1:
            raise self._error(path, f"each dict in its list holds exactly one operator, unlike {item!r:.80}")
        ((name, operand),) = item.items()
        if name not in OPERATORS:
            hint = suggest(name[:40].lower(), OPERATORS) or f" There are {', '.join(OPERATORS)}."
            raise ConfigError(f"{self._error(path, f'{name!r:.40} is not an operator')}{hint}")
        try:
            return OPERATORS[name](operand)
        except ValueError as error:
            raise self._error(path, f"{item!r:.80} is wrong: {error!s:.200}") from None

    def _too_deep(self) -> ConfigError:
        return self._error("", f"it nests deeper than the limit of {MAX_DEPTH} levels")

    def _error(self, path: str, problem: str) -> ConfigError:
        return ConfigError(f"{self._label}{f' at {path!r:.200}' if path else ''}: {problem}.")


def _are_branches(rule: object) -> bool:
    """Otherwise SNS reads "$or" as the name of a key."""
    return isinstance(rule, list) and all(
        isinstance(branch, dict) and OPERATORS.keys().isdisjoint(branch) for branch in rule
    )


def _is_bare_operator(rule: dict[str, Any]) -> bool:
    """Whether this is an operator that lacks its list. A body may also have a key named like one."""
    if len(rule) != 1:
        return False
    ((name, operand),) = rule.items()
    if name == "numeric":
        return isinstance(operand, list) and bool(operand) and operand[0] in ("=", "<", "<=", ">", ">=")
    return name == "anything-but" or (name in OPERATORS and not isinstance(operand, list | dict))
