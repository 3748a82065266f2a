"""Typed arguments: annotations check a value at send, and restore it in the worker."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from enum import Enum
from functools import cached_property
from typing import Any

import msgspec

from jobs.core import conversion, encoder, hints, model_aliases, sensitive
from jobs.core.conversion import Unresolved, from_wire, spell, to_wire
from jobs.core.envelope import too_deep
from jobs.core.errors import InvalidJob
from jobs.core.functions import is_decorated, signature_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_Parameter = tuple[str, Any]  # A name, and its annotation.
MAX_RESULT_BYTES = 2**20
_SCALARS = (str, int, bool, type(None))
_MAX_SHAPES = 256


def dump_value(owner: str, name: str, value: Any, annotation: Any = Any) -> Any:
    """Encode one value, having proved that it comes back as it went."""
    if model_aliases.has_unread(annotation):
        with suppress(InvalidJob):  # By their names, a worker of any version reads its fields.
            return _dump(owner, name, value, annotation, by_alias=False)
    try:
        return _dump(owner, name, value, annotation, by_alias=True)
    except InvalidJob:
        with suppress(InvalidJob):  # The model may be inside a dataclass.
            return _dump(owner, name, value, annotation, by_alias=False)
        raise


def _dump(owner: str, name: str, value: Any, annotation: Any, *, by_alias: bool) -> Any:
    label = f"{owner}: argument {name!r}"
    try:
        wire = msgspec.json.decode(msgspec.json.encode(to_wire(value, by_alias=by_alias)))
    except RecursionError:
        raise too_deep(owner) from None
    except Exception as error:
        raise InvalidJob(f"{label} {_unencodable(name, value, error)}") from None
    try:
        back = from_wire(wire, annotation)
        same = _same(value, back) and not (annotation is Any and isinstance(value, Enum))
    except RecursionError:
        raise too_deep(owner) from None
    except NameError as error:
        missing = conversion.explain_missing(error, inspect.getmodule(type(value)))
        raise InvalidJob(f"{label} cannot be restored: {missing}.") from None
    except TypeError as error:
        fix = "In a dataclass, give the field one type, or make the class a pydantic model"
        raise InvalidJob(f"{label} cannot be restored as {spell(annotation)}: {error}. {fix}.") from None
    except msgspec.ValidationError as error:
        raise InvalidJob(f"{label} does not fit its annotation {spell(annotation)}: {error}.") from None
    if not same:
        fix = "Annotate the parameter with its type" if annotation is Any else "Pass it as it would arrive"
        if annotation is not Any:
            fix += ", or annotate it and all inside it with exact types that differ in JSON"
        raise InvalidJob(
            f"{label} would not come back as it went: {value!r:.80} ({type(value).__name__}) would arrive as "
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
        return signature.load(message.args, message.kwargs, message.options, partial=partial)
    return message.args, message.kwargs


class Signature:
    """The parameters of one actor."""

    sensitive: Sequence[str] = ()  # The places of the arguments that no error may quote.

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._function = function
        self._signature = _with_decorators_keywords(function)
        self._shapes: dict[tuple[Any, ...], list[_Parameter]] = {}

    def dump(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: dict[str, Any],
        *,
        partial: bool = False,
    ) -> Arguments:
        """Check and encode a call, with its hints in `options`. A partial one may lack arguments."""
        parameters = self._match(len(args), kwargs, partial)
        values, plain = [*args, *kwargs.values()], True
        for index, (name, annotation) in enumerate(parameters):
            kind = type(values[index])
            if kind not in _SCALARS or not (annotation is kind or annotation is Any):
                values[index], chosen = self._dump_one(name, values[index], annotation)
                plain = False
                if chosen:
                    place = hints.places(args, kwargs)[index]
                    options[hints.OPTION] = options.get(hints.OPTION, {}) | {place: {"type": chosen}}
        if self.sensitive:
            sensitive.mark(options, self.sensitive)
        if not plain:
            hints.note_unset(options, args, kwargs)
        return _split(values, len(args), kwargs)

    def load(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: Mapping[str, Any],
        *,
        partial: bool = False,
    ) -> Arguments:
        """Restore a call that came as JSON, or raise InvalidJob."""
        parameters = self._match(len(args), kwargs, partial)
        values, plain = [*args, *kwargs.values()], True
        hinted = (
            [*map(options[hints.OPTION].get, hints.places(args, kwargs))] if hints.OPTION in options else ()
        )
        for index, (name, annotation) in enumerate(parameters):
            if annotation is Any or type(values[index]) is annotation:
                continue
            plain = False
            try:
                values[index] = _restore(values[index], annotation, hinted[index] if hinted else None)
            except Exception as error:  # A model's own validator may raise anything.
                if self._is_sensitive(name):
                    raise self._misfit(name, annotation) from None
                raise InvalidJob(
                    f"{self._name}: argument {name!r} does not fit {spell(annotation)}: {error!s:.500}."
                ) from error
        return (args, kwargs) if plain else _split(values, len(args), kwargs)

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """Those that a job may fill."""
        return self._without_supplied().parameters

    @cached_property
    def annotations(self) -> dict[str, Any]:
        """A parameter whose type exists only for type checkers takes plain JSON values."""
        return {name: Any if isinstance(each, Unresolved) else each for name, each in self.declared.items()}

    @cached_property
    def declared(self) -> dict[str, Any]:
        """Read at first use, when names defined further down the module exist."""
        found = {}
        for name, parameter in _with_decorators_keywords(self._function).parameters.items():
            kind = conversion.resolve(parameter.annotation, self._function)
            optional = parameter.default is None and kind is not Any and not isinstance(kind, Unresolved)
            found[name] = kind | None if optional else kind
        return found

    @cached_property
    def returns(self) -> Any:
        """The type of the result, where the function says it."""
        kind = conversion.resolve(signature_of(self._function).return_annotation, self._function)
        return Any if isinstance(kind, Unresolved) or kind is type(None) else kind

    @property
    def first(self) -> str:
        """The parameter that gets a call's first argument."""
        return next(iter(self._without_supplied().parameters))

    def _dump_one(self, name: str, value: Any, annotation: Any) -> tuple[Any, str | None]:
        """The value as JSON, and the name of its type if the worker could not tell."""
        try:
            return dump_value(self._name, name, value, annotation), None
        except InvalidJob:
            if isinstance(declared := self.declared[name], Unresolved):
                raise InvalidJob(
                    f"{self._name}: argument {name!r} takes only plain JSON: {declared}."
                ) from None
            open_types = conversion.exact_types(annotation)
            for chosen, exact in open_types.items() if len(open_types) > 1 else ():
                with suppress(InvalidJob):
                    return dump_value(self._name, name, value, exact), chosen
            if self._is_sensitive(name):
                raise self._misfit(name, annotation) from None
            raise

    def _is_sensitive(self, name: str) -> bool:
        if self.sensitive and self._signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            return True
        return any(place.partition(".")[0] == name for place in self.sensitive)

    def _misfit(self, name: str, annotation: Any) -> InvalidJob:
        return InvalidJob(
            f"{self._name}: argument {name!r} does not fit {spell(annotation)}, or JSON cannot carry it. "
            "It is sensitive, so the details are left out."
        )

    def _match(self, count: int, kwargs: Mapping[str, Any], partial: bool) -> list[_Parameter]:
        """The parameter behind each value of a call. Binding is slow, so each shape is bound once."""
        shape = (count, partial, *kwargs)
        if (known := self._shapes.get(shape)) is not None:
            return known
        signature = self._signature
        if is_decorated(self._function):
            signature, partial = self._without_supplied(), True
        bind = signature.bind_partial if partial else signature.bind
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

    def _without_supplied(self) -> inspect.Signature:
        kept = [
            each for name, each in self._signature.parameters.items() if name not in supplied(self._function)
        ]
        return self._signature.replace(parameters=kept)


def supplied(function: Callable[..., Any]) -> set[str]:
    """The parameters that only a decorator can fill, since no job can carry their type."""
    parameters = signature_of(function).parameters.values() if is_decorated(function) else ()
    return {
        each.name
        for each in parameters
        if conversion.is_opaque(conversion.resolve(each.annotation, function))
    }


def _with_decorators_keywords(function: Callable[..., Any]) -> inspect.Signature:
    """A decorator may take keywords of its own, which the function never sees."""
    signature = signature_of(function)
    parameters = dict(signature.parameters)
    while hasattr(function, "__wrapped__"):
        if code := getattr(function, "__code__", None):
            for name in code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]:
                parameters.setdefault(name, inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY))
        function = function.__wrapped__
    return signature.replace(parameters=sorted(parameters.values(), key=lambda each: each.kind))


def _restore(wire: Any, annotation: Any, hint: hints.Hint | None) -> Any:
    if not hint:
        return from_wire(wire, annotation)
    try:
        value = from_wire(wire, conversion.exact_types(annotation).get(hint.get("type", ""), annotation))
    except msgspec.ValidationError:  # The argument has changed since the hint was made, as in a replay.
        return from_wire(wire, annotation)
    hints.restore_unset(value, hint.get("unset", []))
    return value


def _split(values: list[Any], count: int, kwargs: Mapping[str, Any]) -> Arguments:
    if not kwargs:
        return tuple(values), {}
    return tuple(values[:count]), dict(zip(kwargs, values[count:], strict=True))


def _same(sent: Any, back: Any) -> Any:
    """Equal in value and in type. A subclass of a JSON type may come back as that type."""
    if isinstance(back, float):
        return isinstance(sent, int | float) and math.isfinite(back) and sent == back
    if type(back) in (str, int):
        return (conversion.is_text(sent) if type(back) is str else isinstance(sent, int)) and sent == back
    if type(back) is dict:
        return isinstance(sent, dict) and sent.keys() == back.keys() and _all_same(sent.values(), back, sent)
    if type(sent) is not type(back):
        return False
    if isinstance(sent, list | tuple):
        return len(sent) == len(back) and all(map(_same, sent, back))
    if isinstance(sent, datetime):
        # Two zones never compare equal in the hour that a clock change repeats.
        return sent.isoformat() == back.isoformat()
    fields = hints.fields_of(sent)
    if fields is not None:
        return all(_same(getattr(sent, name), getattr(back, name)) for name in fields)
    return bool(sent == back)


def _all_same(values: Any, back: dict[Any, Any], keys: Any) -> bool:
    return all(map(_same, values, map(back.__getitem__, keys)))


def _unencodable(name: str, value: object, error: Exception) -> str:
    kind = type(value).__name__
    for key in ("pk", "id"):
        if hasattr(value, key) and not dataclasses.is_dataclass(value):
            return f"is an instance of {kind}, which JSON cannot encode. Pass its key, {name}.{key}, instead."
    return f"holds {error}, which JSON cannot encode. Pass a key that the job can look up, or plain values."


def encode_result(result: object) -> str:
    """A job's result, as it is stored. Raises a ValueError that says why it cannot be kept."""
    try:
        encoded = msgspec.json.encode(to_wire(result))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"JSON cannot encode {error}") from None
    if len(encoded) > MAX_RESULT_BYTES:
        raise ValueError(f"it has {len(encoded):,} bytes, and the limit is {MAX_RESULT_BYTES:,}")
    return "null" if encoded == b"null" else encoder.to_stored(encoded)


def checked_result(actor: object, result: object) -> str:
    """The same, for a result that will be restored to its actor's annotation."""
    try:
        stored = encode_result(result)
    except ValueError as error:
        raise ValueError(f"its result cannot be kept: {error}") from None
    if returns(actor) is not Any:
        restore_result(actor, msgspec.json.decode(msgspec.json.encode(to_wire(result))))
    return stored


def returns(actor: object) -> Any:
    signature = getattr(actor, "signature", None)
    return signature.returns if isinstance(signature, Signature) else Any


def restore_result(actor: object, wire: Any) -> Any:
    """Raises a ValueError if it does not fit the annotation."""
    kind = returns(actor)
    try:
        return wire if kind is Any or type(wire) is kind else from_wire(wire, kind)
    except Exception as error:  # A model's own validator may raise anything.
        raise ValueError(f"its result does not fit {spell(kind)}: {error!s:.500}") from None


def decode_result(stored: str) -> Any:
    return msgspec.json.decode(encoder.from_stored(stored))
