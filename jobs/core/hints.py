"""What JSON does not say of an argument. It travels in the job's options, so the arguments keep their form."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

OPTION = "argument_hints"


class Hint(TypedDict, total=False):
    type: str  # Which of the types that its annotation leaves open.
    unset: list[list[str]]  # For each pydantic model in it, the fields that were never set.


Hints = dict[str, Hint]  # By the argument's position, or its keyword.


def places(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    return [*map(str, range(len(args))), *kwargs]


def note_unset(options: dict[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if "pydantic" not in sys.modules:
        return
    for place, value in zip(places(args, kwargs), (*args, *kwargs.values()), strict=True):
        unset = [sorted(type(each).model_fields.keys() - each.model_fields_set) for each in _models(value)]
        if any(unset):
            hints = options.get(OPTION, {})
            options[OPTION] = hints | {place: hints.get(place, {}) | {"unset": unset}}


def restore_unset(value: object, unset: list[list[str]]) -> None:
    """A field that has another value than its default by now, as after an edited replay, stays set."""
    models = list(_models(value))
    if len(models) != len(unset):  # An edit has added or removed some, and none can be told from the others.
        unset = [[name for names in unset for name in names]] * len(models)
    for model, names in zip(models, unset, strict=True):
        fields = type(model).model_fields
        for name in fields.keys() & names:
            field = fields[name]
            computed = (
                field.default_factory or field.validate_default or model.model_config.get("validate_default")
            )
            if field.default_factory in (list, dict, set) and getattr(model, name):
                continue
            if computed or getattr(model, name) == field.default:
                model.model_fields_set.discard(name)


def fields_of(value: Any) -> Sequence[str] | None:
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    if hasattr(value, "model_dump"):
        return list(type(value).model_fields)
    return getattr(value, "__struct_fields__", None)


def _models(value: object) -> Iterator[Any]:
    """In an order that the sender and the worker agree on. Sets have none, and are left out."""
    pending: list[tuple[Any, tuple[int, ...]]] = [(value, ())]
    while pending:
        item, above = pending.pop()
        if item is None or isinstance(item, str | int | float) or id(item) in above:
            continue
        if isinstance(item, dict | list | tuple):
            inside = item.values() if isinstance(item, dict) else item
        elif hasattr(item, "model_fields_set"):
            yield item
            inside = [
                getattr(item, name, None)
                for name, each in type(item).model_fields.items()
                if not each.exclude
            ]
        else:
            inside = [getattr(item, name, None) for name in fields_of(item) or ()]
        above += (id(item),)
        pending += [(each, above) for each in inside]
