"""Signatures as text, without annotations, and whether one takes every call that another took."""

import ast
import inspect
from inspect import Parameter

_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_REST = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class _Source(str):
    __repr__ = str.__str__


class _Names(dict):
    """A class that is a default stands for its name."""

    def __missing__(self, name):
        return _Source(name)


def describe(function):
    """Such as "def (a, /, b=1, *, c=None)". A default that is no literal or class is shown as `...`."""
    kind = "async def" if inspect.iscoroutinefunction(function) else "def"
    kind = "class" if inspect.isclass(function) else kind
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # An exception that has no __init__ of its own.
        return f"{kind} (*args)"
    plain = [Parameter(each.name, each.kind, default=_default(each.default)) for each in parameters]
    return f"{kind} {inspect.Signature(plain)}"


def is_signature(text):
    return text.startswith(("def (", "async def (", "class ("))


def takes_every_call(new, old):
    (new_kind, new), (old_kind, old) = _parse(new), _parse(old)
    if new_kind != old_kind and (old_kind, new_kind) != ("def", "class"):
        return False
    matches = [_match(parameter, place, new) for place, parameter in enumerate(old)]
    if None in matches:
        return False
    defaults_stay = all(
        was.default in (was.empty, now.default) for was, now in zip(old, matches, strict=True)
    )
    added = [each for each in new if each not in matches and each.kind not in _REST]
    return defaults_stay and all(each.default is not each.empty for each in added)


def _match(old, place, parameters):
    """The parameter that gets what callers passed for `old`."""
    for index, new in enumerate(parameters):
        at_its_place, by_its_name = index == place, new.name == old.name and new.kind in _BY_NAME
        fits = {
            Parameter.POSITIONAL_ONLY: at_its_place and new.kind in _BY_POSITION,
            Parameter.POSITIONAL_OR_KEYWORD: at_its_place and by_its_name and new.kind in _BY_POSITION,
            Parameter.VAR_POSITIONAL: at_its_place and new.kind == old.kind,
            Parameter.KEYWORD_ONLY: by_its_name,
            Parameter.VAR_KEYWORD: new.kind == old.kind,
        }
        if fits[old.kind]:
            return new
    return None


def _default(value):
    if value is Parameter.empty:
        return value
    if inspect.isclass(value):
        return _Source(value.__name__)
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return _Source("...")
    return value


def _parse(text):
    kind, _, rest = text.partition(" (")
    names = _Names()
    exec(f"def function({rest}: ...", {}, names)
    return kind, list(inspect.signature(names["function"]).parameters.values())
