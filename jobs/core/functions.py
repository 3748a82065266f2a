"""The application's functions: reading them through their decorators, and calling them so that they run."""

from __future__ import annotations

import ast
import inspect
import logging
import sys
import textwrap
import threading
from collections.abc import Awaitable, Callable, Coroutine
from functools import lru_cache
from types import CodeType
from typing import Any

import dramatiq.asyncio
from dramatiq.asyncio import EventLoopThread, get_event_loop_thread, set_event_loop_thread

from jobs.core.errors import ConfigError

_starting = threading.Lock()

if sys.version_info >= (3, 14):
    from annotationlib import Format

    def _as_written(function: Callable[..., Any]) -> inspect.Signature:
        """An annotation that names what does not exist, or not yet, stays a forward reference."""
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

else:
    _as_written = inspect.signature


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Without the parameters that its decorators are seen to fill, which would shift or take a job's arguments."""
    signature, layers = _as_written(function), []
    while hasattr(function, "__wrapped__") and not hasattr(function, "__signature__"):
        layers.append(function)
        function = function.__wrapped__
    parameters = list(signature.parameters.values())
    for wrapper in reversed(layers):
        filled = _filled_by(wrapper, parameters)
        parameters = [each for each in parameters if each.name not in filled]
    return signature.replace(parameters=parameters)


def as_declared(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dramatiq wraps an `async def` so that it blocks a thread, and we want the coroutine."""
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    return function.__wrapped__ if file == inspect.getfile(dramatiq.asyncio) else function  # type: ignore[attr-defined]


def is_decorated(function: Callable[..., Any]) -> bool:
    """If so, a call may lack arguments, since a decorator may add them."""
    return hasattr(as_declared(function), "__wrapped__")


def accepts(function: Callable[..., Any], /, *args: object, **kwargs: object) -> bool:
    try:
        signature = signature_of(function)
        (signature.bind_partial if is_decorated(function) else signature.bind)(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def is_async(function: Callable[..., Any]) -> bool:
    """Whether it is called on the event loop: an `async def`, also under decorators that only pass it on."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        return True
    inner = getattr(function, "__wrapped__", None)
    return inner is not None and is_async(inner) and _passes_on(function)


def _passes_on(wrapper: Any) -> bool:
    """Whether the wrapper does nothing with the coroutine but return it.

    Any other may run it, as with `asyncio.run`, and so needs a thread. That is also the safe answer in doubt.
    """
    source, names = _read(wrapper)
    body = [node for statement in getattr(source, "body", ()) for node in ast.walk(statement)]
    parents = {child: node for node in body for child in ast.iter_child_nodes(node)}
    reads = [node for node in body if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]

    def is_returned(node: ast.AST) -> bool:
        match parents.get(node):
            case ast.Call(func=called) as call if called is node:
                return is_returned(call)
            case ast.Assign(targets=[ast.Name(id=name)]):
                return all(isinstance(parents[each], ast.Return) for each in reads if each.id == name)
            case parent:
                return isinstance(parent, ast.Return)

    uses = [node for node in reads if node.id in names and not isinstance(parents[node], ast.Attribute)]
    return bool(uses) and all(map(is_returned, uses))


def _filled_by(wrapper: Any, parameters: list[inspect.Parameter]) -> set[str]:
    """Those that each of its calls fills, as in `function(session, *args, user=user)`."""
    source, names = _read(wrapper)
    if not names or not (code := wrapper.__code__).co_flags & inspect.CO_VARARGS:
        return set()
    *own, rest = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 1]
    nodes = list(ast.walk(source))
    if any(isinstance(node, ast.Name) and node.id == rest and type(node.ctx) is ast.Store for node in nodes):
        return set()

    def filled(call: ast.Call) -> set[str]:
        places = [place for place, each in enumerate(call.args) if ast.unparse(each) == f"*{rest}"]
        first = parameters[: max(places[0] - code.co_argcount, 0)] if places else []
        named = {each.arg for each in call.keywords}
        return {each.name for each in first if each.kind <= each.POSITIONAL_OR_KEYWORD} | {
            each.name for each in parameters if each.name in named and each.default is each.empty
        }

    calls = [filled(node) for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in names]
    # What the wrapper takes by name, as with `kwargs.pop("user")`, comes from the job after all.
    own += [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    return set.intersection(*calls).difference(own) if calls else set()


def _read(wrapper: Any) -> tuple[ast.AST, set[str]]:
    """Its source, and its names for the function that it wraps. There are none if it cannot be read."""
    try:
        cells = zip(wrapper.__code__.co_freevars, wrapper.__closure__, strict=True)
        names = {name for name, cell in cells if cell.cell_contents is wrapper.__wrapped__}
        return _parse(wrapper.__code__), names
    except (AttributeError, OSError, SyntaxError, TypeError, ValueError):
        return ast.Pass(), set()


@lru_cache(256)
def _parse(code: CodeType) -> ast.AST:
    return ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]


def finish(result: Any, function: Callable[..., Any]) -> Any:
    """On a thread, see a call to its end. It may only have made something to await, or a generator."""
    # Any other awaitable of a plain function is a future, whose work is under way elsewhere.
    if not inspect.isawaitable(result) or not (
        isinstance(result, Coroutine) or is_async(inspect.unwrap(function))
    ):
        return _checked(result)
    with _starting:
        loop = get_event_loop_thread() or start_event_loop()
    result, error = loop.run_coroutine(_outcome(result))
    if error is not None:
        raise error
    return result


async def afinish(result: Any) -> Any:
    """The same on the event loop. A decorator may give an answer of its own, or one more coroutine."""
    if inspect.isawaitable(result):
        result = await result
    while isinstance(result, Coroutine):
        result = await result
    return result if result is None else _checked(result)


async def _outcome(coroutine: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    try:
        return await afinish(coroutine), None
    except (SystemExit, KeyboardInterrupt) as error:  # In a task, these would end the whole loop.
        return None, error


def _checked(result: Any) -> Any:
    if (inspect.isgenerator(result) or inspect.isasyncgen(result)) and result.__name__ != "<genexpr>":
        raise ConfigError(f"{result.__name__} is a generator, so calling it ran none of its code.")
    return result


def start_event_loop() -> EventLoopThread:
    """For async jobs. It is Dramatiq's too, whose code may call an async actor from a thread."""
    thread = EventLoopThread(logging.getLogger("jobs.worker.loop"))
    thread.logger.setLevel(logging.WARNING)
    thread.daemon = True
    thread.start(timeout=60)
    set_event_loop_thread(thread)
    return thread
