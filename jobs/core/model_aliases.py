"""A pydantic model may write a field under an alias that it does not read, and would then lose its value."""

from __future__ import annotations

from functools import lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin


def has_unread(annotation: Any) -> bool:
    """Whether a model anywhere inside it has such a field."""
    return _in_model(annotation) if _fields(annotation) else any(map(has_unread, get_args(annotation)))


def readable(value: Any, annotation: Any) -> Any:
    """The JSON, with each such field under a name that is read."""
    origin, inside = get_origin(annotation), [each for each in get_args(annotation) if each is not NoneType]
    if origin is Annotated:
        return readable(value, inside[0])
    if origin in (Union, UnionType):
        # Of several models, the one that wrote it accounts for all its keys.
        keys = value.keys() if isinstance(value, dict) else set()
        fitting = [each for each in inside if not _fields(each) or keys <= _written(each).keys()]
        return readable(value, next(iter(filter(has_unread, fitting or inside)), Any))
    if isinstance(value, list) and inside:
        kinds = inside if origin is tuple and len(inside) == len(value) and ... not in inside else None
        return [*map(readable, value, kinds or inside[:1] * len(value))]
    if not isinstance(value, dict):
        return value
    if not (written := _written(annotation)):
        return {key: readable(each, inside[-1]) for key, each in value.items()} if inside else value
    found = {key: each for key, each in value.items() if key not in written}
    for key in value.keys() & written:
        name, field = written[key]
        found[_read_as(name, field)] = readable(value[key], field.annotation)
    return found


@lru_cache(maxsize=1024)
def _in_model(model: Any) -> bool:
    seen, pending = set(), [model]
    while pending:
        pending += get_args(annotation := pending.pop())
        if (fields := _fields(annotation)) and annotation not in seen:
            seen.add(annotation)
            if any(_read_as(name, field) != key for key, (name, field) in _written(annotation).items()):
                return True
            pending += [field.annotation for field in fields.values()]
    return False


def _fields(annotation: Any) -> dict[str, Any]:
    return getattr(annotation, "model_fields", {}) if isinstance(annotation, type) else {}


def _written(model: Any) -> dict[str, tuple[str, Any]]:
    return {field.serialization_alias or name: (name, field) for name, field in _fields(model).items()}


def _read_as(name: str, field: Any) -> str:
    """The key that it is written under, if that is read too."""
    written: str = field.serialization_alias or name
    read = getattr(field.validation_alias, "choices", [field.validation_alias])
    return written if written in read else next((each for each in read if isinstance(each, str)), name)
