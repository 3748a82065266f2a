"""An actor in outline: what a worker tells the tools that do not import the application."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from jobs.core.arguments import Signature
from jobs.core.functions import is_decorated

_SIMPLE = (str, int, float, bool, Decimal, UUID, date, datetime, list, dict)
# Any other annotation is told as none, so that an outline refuses nothing that its actor would take.
_ANNOTATIONS: dict[str, Any] = {kind.__name__: kind for kind in _SIMPLE} | {
    f"{kind.__name__} | None": kind | None for kind in _SIMPLE
}


class Parameter(msgspec.Struct, frozen=True):
    name: str
    kind: str  # As `inspect` names it.
    required: bool
    annotation: str | None


class Outline(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    queue: str
    module: str = ""
    function: str = ""
    parameters: list[Parameter] | None = None  # None if the worker checks no arguments.
    partial: bool = False  # Middleware or a decorator may add arguments.
    ordered: bool = False
    limits: dict[str, str] = {}  # By guard, such as "1/s" for "rate_limit".

    def signature(self) -> Signature | None:
        if self.parameters is None:
            return None

        def function() -> None: ...

        function.__signature__ = inspect.Signature(list(map(_restore, self.parameters)))  # type: ignore[attr-defined]
        return Signature(self.name, function)


def outline_of(actor: Any, *, partial: bool = False) -> Outline:
    signature = getattr(actor, "signature", None)
    function = inspect.unwrap(actor.fn)
    return Outline(
        name=actor.actor_name,
        queue=actor.queue_name,
        module=getattr(function, "__module__", None) or "",
        function=getattr(function, "__qualname__", ""),
        parameters=_parameters(signature) if type(signature) is Signature else None,
        partial=partial or is_decorated(actor.fn),
        ordered=actor.options.get("order_by") is not None,
        limits=_limits(actor.options),
    )


def _parameters(signature: Signature) -> list[Parameter]:
    def spelt(annotation: Any) -> str | None:
        return next((name for name, kind in _ANNOTATIONS.items() if kind == annotation), None)

    return [
        Parameter(name, each.kind.name, each.default is each.empty, spelt(signature.annotations[name]))
        for name, each in signature.parameters.items()
    ]


def _restore(parameter: Parameter) -> inspect.Parameter:
    return inspect.Parameter(
        parameter.name,
        getattr(inspect.Parameter, parameter.kind),
        default=inspect.Parameter.empty if parameter.required else ...,
        annotation=_ANNOTATIONS.get(parameter.annotation or "", Any),
    )


def _limits(options: Mapping[str, Any]) -> dict[str, str]:
    limits = {}
    for guard, field, words in (("rate_limit", "rate", "{}"), ("concurrency", "limit", "{} at a time")):
        if (given := options.get(guard)) is not None:
            scope = " for each key" if getattr(given, "per", None) else ""
            limits[guard] = words.format(getattr(given, field, given)) + scope
    return limits
