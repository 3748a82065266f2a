"""Typed arguments: annotations check a value at send, and restore it in the worker."""

from __future__ import annotations

import dataclasses
import inspect
import math
import typing
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from enum import Enum
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import msgspec

from jobs.core.envelope import too_deep
from jobs.core.errors import InvalidJob

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_Parameter = tuple[str, Any]  # A name, and its annotation.
MAX_RESULT_BYTES = 2**20
_SCALARS = (str, int, bool, type(None))
_MAX_SHAPES = 256


def to_wire(value: object) -> Any:
    """Turn a value into what JSON can hold. Raises TypeError for one that it does not know."""
    return msgspec.to_builtins(value, str_keys=True, enc_hook=_encode_other)


def from_wire(value: object, annotation: Any) -> Any:
    return msgspec.convert(value, annotation, str_keys=True, dec_hook=_decode_other)


def dump_value(owner: str, name: str, value: Any, annotation: Any = Any) -> Any:
    """Encode one value, having proved that it comes back as it went."""
    kind = type(value)
    if kind in _SCALARS and (annotation is kind or annotation is Any):
        return value
    label = f"{owner}: argument {name!r}"
    try:
        wire = msgspec.json.decode(msgspec.json.encode(to_wire(value)))
    except RecursionError:
        raise too_deep(owner) from None
    except Exception as error:
        raise InvalidJob(f"{label} {_unencodable(name, value, error)}") from None
    try:
        back = from_wire(wire, annotation)
        same = _same(value, back) and not (annotation is Any and isinstance(value, Enum))
    except RecursionError:
        raise too_deep(owner) from None
    except (msgspec.ValidationError, TypeError, NameError) as error:
        raise InvalidJob(f"{label} does not fit its annotation {_spell(annotation)}: {error}.") from None
    if not same:
        fix = "Annotate the parameter with its type" if annotation is Any else f"Pass a {_spell(annotation)}"
        raise InvalidJob(
            f"{label} would not come back as it went: {value!r:.80} ({kind.__name__}) would arrive as "
            f"{back!r:.80}. {fix}, or pass plain JSON values, which have no NaN or infinity."
        )
    return wire


def loosely(owner: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """Encode a call without asking whether it comes back as it went."""
    try:
        return tuple(to_wire(list(args))), to_wire(dict(kwargs))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidJob(f"{owner}: JSON cannot encode {error}.") from None


def arguments_of(actor: object, message: Any, *, partial: bool = False) -> Arguments:
    """A message's arguments as its actor's function gets them. Those of Dramatiq's own actors stay JSON."""
    signature = getattr(actor, "signature", None)
    if isinstance(signature, Signature):
        return signature.load(message.args, message.kwargs, partial=partial)
    return message.args, message.kwargs


class Signature:
    """The parameters of one actor."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._function = function
        self._signature = inspect.signature(function)
        self._shapes: dict[tuple[Any, ...], list[_Parameter]] = {}

    def dump(self, args: Sequence[Any], kwargs: Mapping[str, Any], *, partial: bool = False) -> Arguments:
        """Check and encode a call. A partial one may lack arguments, as a pipeline's step does."""
        parameters = self._match(len(args), kwargs, partial)
        values = [
            dump_value(self._name, name, value, annotation)
            for (name, annotation), value in zip(parameters, (*args, *kwargs.values()), strict=True)
        ]
        return _split(values, len(args), kwargs)

    def load(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, partial: bool = False) -> Arguments:
        """Restore a call that came as JSON, or raise InvalidJob."""
        parameters = self._match(len(args), kwargs, partial)
        values = [*args, *kwargs.values()]
        for index, (name, annotation) in enumerate(parameters):
            if annotation is Any or type(values[index]) is annotation:
                continue
            try:
                values[index] = from_wire(values[index], annotation)
            except Exception as error:  # A model's own validator may raise anything.
                raise InvalidJob(
                    f"{self._name}: argument {name!r} does not fit {_spell(annotation)}: {error!s:.500}."
                ) from error
        return _split(values, len(args), kwargs)

    @cached_property
    def annotations(self) -> dict[str, Any]:
        """Resolved at first use, when names defined further down the module exist."""
        function = inspect.unwrap(self._function)
        scope = getattr(function, "__globals__", {})
        return {name: _resolve(each, scope) for name, each in self._signature.parameters.items()}

    def _match(self, count: int, kwargs: Mapping[str, Any], partial: bool) -> list[_Parameter]:
        """The parameter behind each value of a call. Binding is slow, so each shape is bound once."""
        shape = (count, partial, *kwargs)
        if (known := self._shapes.get(shape)) is not None:
            return known
        bind = self._signature.bind_partial if partial else self._signature.bind
        try:
            bound = bind(*range(count), **{key: count + index for index, key in enumerate(kwargs)})
        except TypeError as error:
            raise InvalidJob(f"{self._name}: {error}.") from None
        found: dict[int, _Parameter] = {}
        for name, held in bound.arguments.items():
            places = held.values() if isinstance(held, dict) else held if isinstance(held, tuple) else [held]
            found.update(dict.fromkeys(places, (name, self.annotations[name])))
        parameters = [found[index] for index in range(len(found))]
        if len(self._shapes) < _MAX_SHAPES:
            self._shapes[shape] = parameters
        return parameters


def _split(values: list[Any], count: int, kwargs: Mapping[str, Any]) -> Arguments:
    if not kwargs:
        return tuple(values), {}
    return tuple(values[:count]), dict(zip(kwargs, values[count:], strict=True))


def _resolve(parameter: inspect.Parameter, scope: dict[str, Any]) -> Any:
    if parameter.annotation in (parameter.empty, object):
        return Any
    holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
    try:
        annotation = typing.get_type_hints(holder, scope, include_extras=True)["value"]
    except NameError:
        return Any  # Imported only for type checkers. Such a parameter takes plain JSON values.
    return annotation | None if parameter.default is None and annotation is not Any else annotation


def _encode_other(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, round_trip=True)
    if isinstance(value, str):
        return str.__str__(value)
    for base in (int, float):
        if isinstance(value, base):
            return base(value)
    raise TypeError(f"a value of type {type(value).__name__}")


def _decode_other(kind: Any, value: Any) -> Any:
    if hasattr(kind, "model_validate_json"):
        return kind.model_validate_json(msgspec.json.encode(value))
    return value  # msgspec goes on to refuse it, unless it is of that type already.


def _same(sent: Any, back: Any) -> Any:
    """Equal in value and in type. A subclass of a JSON type may come back as that type."""
    if isinstance(back, float):
        return isinstance(sent, int | float) and math.isfinite(back) and sent == back
    if type(back) in (str, int):
        return isinstance(sent, type(back)) and sent == back
    if type(back) is dict:
        return isinstance(sent, dict) and sent.keys() == back.keys() and _all_same(sent.values(), back, sent)
    if type(sent) is not type(back):
        return False
    if isinstance(sent, list | tuple):
        return len(sent) == len(back) and all(map(_same, sent, back))
    if isinstance(sent, datetime):
        # Two zones never compare equal in the hour that a clock change repeats.
        return sent.isoformat() == back.isoformat()
    fields = _fields(sent)
    if fields is not None:
        return all(_same(getattr(sent, name), getattr(back, name)) for name in fields)
    return bool(sent == back)


def _all_same(values: Any, back: dict[Any, Any], keys: Any) -> bool:
    return all(map(_same, values, map(back.__getitem__, keys)))


def _fields(value: Any) -> Sequence[str] | None:
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    if hasattr(value, "model_dump"):
        return list(type(value).model_fields)
    return getattr(value, "__struct_fields__", None)


def _unencodable(name: str, value: object, error: Exception) -> str:
    kind = type(value).__name__
    for key in ("pk", "id"):
        if hasattr(value, key) and not dataclasses.is_dataclass(value):
            return f"is an instance of {kind}, which JSON cannot encode. Pass its key, {name}.{key}, instead."
    return f"holds {error}, which JSON cannot encode. Pass a key that the job can look up, or plain values."


def _spell(annotation: Any) -> str:
    return annotation.__name__ if isinstance(annotation, type) else str(annotation).replace("typing.", "")


def encode_result(result: object) -> bytes:
    """A job's result as JSON, for Redis. Raises a ValueError that says why it cannot be kept."""
    try:
        encoded = msgspec.json.encode(to_wire(result))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"JSON cannot encode {error}") from None
    if len(encoded) > MAX_RESULT_BYTES:
        raise ValueError(f"it has {len(encoded):,} bytes, and the limit is {MAX_RESULT_BYTES:,}")
    return encoded
