"""Annotations: what they stand for, and restoring JSON to the types that they name."""

from __future__ import annotations

import ast
import inspect
import sys
import typing
from collections import abc
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec

from jobs.core import model_aliases

_STANDS_FOR = {abc.Sequence: (list, tuple), abc.Set: (set, frozenset)}
_STANDS_FOR |= dict.fromkeys((abc.Collection, abc.Iterable), (list, tuple, set, frozenset))  # type: ignore[arg-type]


class Unresolved(NamedTuple):
    """An annotation that names what exists only for type checkers."""

    text: str
    error: Exception
    function: Callable[..., Any]

    def __str__(self) -> str:
        return explain_missing(self.error, inspect.getmodule(self.function))


def resolve(annotation: Any, function: Callable[..., Any]) -> Any:
    """The type that one of the function's annotations stands for, or an Unresolved."""
    if annotation is inspect.Parameter.empty or annotation is object:
        return Any
    function = inspect.unwrap(function)
    holder = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, getattr(function, "__globals__", {}), include_extras=True)[
            "value"
        ]
    except (NameError, AttributeError) as error:
        return Unresolved(str(annotation), error, function)


def explain_missing(error: Exception, module: Any) -> str:
    name = getattr(error, "name", None) or str(error)
    with suppress(OSError, SyntaxError, TypeError):
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            if isinstance(node, ast.Import | ast.ImportFrom) and any(
                name in (each.asname or each.name).split(".") for each in node.names
            ):
                return (
                    f"{name} is imported only under TYPE_CHECKING. "
                    f"Move `{ast.unparse(node)}` out of that block, in {module.__name__}"
                )
    return f"{name} is not defined at the top of its module. If it is imported under TYPE_CHECKING, move that out"


def spell(annotation: Any) -> str:
    return annotation.__name__ if isinstance(annotation, type) else str(annotation).replace("typing.", "")


def to_wire(value: object, *, by_alias: bool = True) -> Any:
    """Turn a value into what JSON can hold. Raises TypeError for one that it does not know."""
    hook = _encode_other if by_alias else lambda other: _encode_other(other, by_alias=False)
    return msgspec.to_builtins(value, str_keys=True, enc_hook=hook)


def from_wire(value: object, annotation: Any) -> Any:
    try:
        return msgspec.convert(value, annotation, str_keys=True, dec_hook=_decode_other)
    except TypeError:  # msgspec takes no union whose members it cannot tell apart by their JSON type.
        if (rewritten := _with_choices(annotation)) == annotation:
            raise
    return msgspec.convert(value, rewritten, str_keys=True, dec_hook=_decode_other)


def exact_types(annotation: Any) -> dict[str, Any]:
    """By name, the types that a union or an abstract collection leaves open."""
    origin, inside = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, UnionType):
        return {name: each for member in inside for name, each in exact_types(member).items()}
    if origin is Annotated and len(found := exact_types(inside[0])) > 1:
        return {name: Annotated[each, *inside[1:]] for name, each in found.items()}
    if origin in _STANDS_FOR:
        item = inside[0] if inside else Any
        return {
            kind.__name__: kind[(item, ...) if kind is tuple else item]  # type: ignore[index]
            for kind in _STANDS_FOR[origin]
        }
    return {spell(annotation): annotation}


def is_opaque(annotation: Any) -> bool:
    """Whether it is a class that no job can carry, such as a database session."""
    if not isinstance(annotation, type) or hasattr(annotation, "model_dump"):
        return False
    with suppress(NameError, TypeError):
        custom = isinstance(msgspec.inspect.type_info(annotation), msgspec.inspect.CustomType)
        return custom and not any(issubclass(kind, annotation) for kind in (str, int, float, list, dict))
    return False


def is_text(value: object) -> bool:
    """Also for what stands in for a str, such as a lazy translation."""
    return isinstance(value, str) or (hasattr(value, "casefold") and value == str(value))


class _Choice(type):
    """Stands for a union, so that msgspec leaves the choice of its member to us."""

    members: list[Any]

    def __instancecheck__(cls, value: object) -> bool:
        return True

    def restore(cls, value: object) -> Any:
        """A member that accounts for all of the JSON comes first."""
        fitting = []
        for member in cls.members:
            with suppress(msgspec.ValidationError):
                fitting.append(from_wire(value, member))
                if msgspec.json.decode(msgspec.json.encode(to_wire(fitting[-1]))) == value:
                    return fitting[-1]
        if not fitting:
            raise ValueError(f"Expected {' or '.join(map(spell, cls.members))}")
        return fitting[0]


@lru_cache(maxsize=256)
def _choice(*members: Any) -> _Choice:
    """Equal unions may be written in any order, so we use our own. Any text fits str, which comes last."""
    ordered = sorted(members, key=lambda member: (member is str, member is float, spell(member)))
    return _Choice("Choice", (), {"members": ordered})


def _with_choices(annotation: Any) -> Any:
    origin, inside = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return _choice(*inside)
    if origin is Annotated:
        return Annotated[_with_choices(inside[0]), *inside[1:]]
    if origin in (None, Literal) or not inside:
        return annotation
    return origin[tuple(map(_with_choices, inside))]


def _encode_other(value: Any, *, by_alias: bool = True) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=by_alias, round_trip=True)
    if is_text(value):
        return str.__str__(value if isinstance(value, str) else str(value))
    for base in (int, float):
        if isinstance(value, base):
            return base(value)
    raise TypeError(f"a value of type {type(value).__name__}")


def _decode_other(kind: Any, value: Any) -> Any:
    if isinstance(kind, _Choice):
        return kind.restore(value)
    if hasattr(kind, "model_validate_json"):
        value = model_aliases.readable(value, kind) if model_aliases.has_unread(kind) else value
        return kind.model_validate_json(msgspec.json.encode(value), **_either_name())
    return value  # msgspec goes on to refuse it, unless it is of that type already.


@lru_cache(maxsize=1)
def _either_name() -> dict[str, bool]:
    """From 2.11 on, pydantic can read a field by its alias or by its name."""
    read = sys.modules["pydantic"].BaseModel.model_validate_json
    return {"by_name": True} if "by_name" in read.__code__.co_varnames else {}
