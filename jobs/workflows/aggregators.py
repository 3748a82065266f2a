"""`aggregator`: items are sent one by one and handled in batches.

Each item is an async job that waits for its batch. So it has its own guards, retries and dead letter, and is
acked only after the batch has succeeded.
"""

from __future__ import annotations

import asyncio
import math
import threading
import typing
from collections import abc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar, overload

import dramatiq
from dramatiq.middleware import TimeLimit, TimeLimitExceeded
from dramatiq.threading import raise_thread_exception

from jobs.app.actors import declare
from jobs.client.actor import Actor
from jobs.core.arguments import Signature
from jobs.core.conversion import Unresolved
from jobs.core.durations import format_duration, parse_duration
from jobs.core.errors import ConfigError
from jobs.core.functions import accepts, afinish, finish, is_async
from jobs.core.job import running_job

T = TypeVar("T")
MAX_SIZE = 10_000
_LONGEST_WAIT = 600
_CALLS_AT_ONCE = 4
_SEQUENCES = (list, abc.Sequence, abc.Iterable, abc.Collection)


@dataclass
class _Item:
    value: Any
    context: Context
    ended: asyncio.Future[BaseException | None]


class _ItemSignature(Signature):
    def __init__(self, name: str, join: Callable[..., Any], handle: Callable[..., Any]) -> None:
        super().__init__(name, join)
        self._batch = Signature(name, handle)

    @cached_property
    def declared(self) -> dict[str, Any]:
        batch = self._batch.declared[self._batch.first]
        if isinstance(batch, Unresolved):
            return {"item": batch}
        inside = typing.get_args(batch) if typing.get_origin(batch) in _SEQUENCES else ()
        return {"item": inside[0] if inside else Any}


class Aggregator(Actor[[T], None]):
    """`send` takes one item. Calling it runs its function on a list, here and now."""

    def __init__(self, fn: Callable[..., Any], *, size: int, wait: float, **details: Any) -> None:
        async def join(item: T) -> None:
            await self._join(item)

        join.__module__, join.__doc__ = fn.__module__, fn.__doc__
        self.handle, self.size, self.wait = fn, size, wait
        self.is_async = is_async(fn)
        self.at_once = 2 * size  # The next batch fills while one runs.
        self._open: list[_Item] = []
        self._hurried = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._tasks: set[asyncio.Task[None]] = set()
        options = details["options"]
        default = details["broker"].find(TimeLimit).time_limit
        self._time_limit = (options.get("time_limit", default) or math.inf) / 1000
        # The limit is for each call, and an item may sit through several at every halving.
        options["time_limit"] = 1000 * (wait + self._time_limit * 4 * (size.bit_length() + 1) + 60)
        super().__init__(join, **details)
        self.signature = _ItemSignature(self.actor_name, join, fn)
        self.function = fn

    def run(self, values: list[T]) -> Any:
        """Handle one batch. For an async function, the result is to be awaited."""
        result = self.handle(values)
        return afinish(result) if self.is_async else finish(result, self.handle)

    def hurry(self) -> None:
        """The worker is stopping, and no more items will come."""
        self._hurried = True
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._flush)

    async def _join(self, value: T) -> None:
        self._loop, job = asyncio.get_running_loop(), running_job()
        item = _Item(value, copy_context(), self._loop.create_future())
        self._open.append(item)
        if len(self._open) >= self.size:
            self._flush()
        elif self._timer is None:
            last = self._hurried or (job is not None and job.round_size)
            self._timer = self._loop.call_later(0 if last else self.wait, self._flush)
        if (error := await item.ended) is not None:
            raise error

    def _flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        items, self._open, self._timer = self._open, [], None
        task = asyncio.create_task(self._run(items))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run(self, items: list[_Item]) -> None:
        async with self._turns:
            items = [item for item in items if not item.ended.done()]  # Some may have been cancelled.
            if not items:
                return
            error = await asyncio.create_task(self._call(items), context=items[0].context.copy())
        parts = halves(items, error)
        for part in parts:
            await self._run(part)
        for item in [] if parts else items:
            if not item.ended.done():
                item.ended.set_result(own_error(error))

    async def _call(self, items: list[_Item]) -> BaseException | None:
        values = [item.value for item in items]
        limit = asyncio.timeout(None if math.isinf(self._time_limit) else self._time_limit)
        try:
            async with limit:
                if self.is_async:
                    await self.run(values)
                    return None
                return await run_in_thread(partial(self.run, values))
        except BaseException as error:
            if limit.expired():
                return TimeLimitExceeded(f"The batch took more than {format_duration(self._time_limit)}.")
            return error


def halves(items: list[T], error: BaseException | None) -> list[list[T]]:
    """What to try next after a call, to find the items at fault. Nothing, if its end stands for them all."""
    if error is None or len(items) == 1 or isinstance(error, dramatiq.Retry | dramatiq.RateLimitExceeded):
        return []
    return [items[: len(items) // 2], items[len(items) // 2 :]]


def own_error(error: BaseException | None) -> BaseException | None:
    """An exception that a whole batch shared would gather every item's traceback."""
    if isinstance(error, dramatiq.Retry):
        return dramatiq.Retry(str(error), error.delay)
    return dramatiq.RateLimitExceeded(str(error)) if isinstance(error, dramatiq.RateLimitExceeded) else error


class AggregatorDecorator(Protocol):
    def __call__(self, fn: Callable[[list[T]], object], /) -> Aggregator[T]: ...


@overload
def aggregator(fn: Callable[[list[T]], object], /, **options: Any) -> Aggregator[T]: ...
@overload
def aggregator(*, size: int = 100, wait: timedelta | str = "1s", **options: Any) -> AggregatorDecorator: ...
def aggregator(
    fn: Callable[..., Any] | None = None, /, *, size: int = 100, wait: timedelta | str = "1s", **options: Any
) -> Any:
    """Make a function of a list into an actor that takes single items. It takes every actor option.

    A batch starts when it has `size` items, or `wait` after its first.
    """
    if fn is None:
        return partial(aggregator, size=size, wait=wait, **options)
    if not callable(fn):
        raise ConfigError(f"@jobs.aggregator takes a function, and options by name. It got {fn!r:.80}.")
    name = getattr(fn, "__name__", "aggregator")
    if type(size) is not int or not 1 <= size <= MAX_SIZE:
        raise ConfigError(f"{name}: size={size!r} must be a whole number from 1 to {MAX_SIZE:,}.")
    seconds = parse_duration(wait, f"{name}: wait").total_seconds()
    if seconds > _LONGEST_WAIT:
        raise ConfigError(f"{name}: wait={wait!r} is past the limit of 10 minutes, as items wait unacked.")
    if not accepts(fn, []):
        raise ConfigError(f"{name}: an aggregator takes one argument, the list of its items.")
    make: Any = partial(Aggregator, size=size, wait=seconds)
    return declare(fn, actor_class=make, own_keywords=("size", "wait"), **options)


# Idle threads are used again, so it grows only past calls that are stuck.
_pool = ThreadPoolExecutor(1000, "jobs-batch")


async def run_in_thread(function: Callable[[], object]) -> BaseException | None:
    """Returns what the function raised."""
    lock, running = threading.Lock(), set[int]()

    def call() -> BaseException | None:
        try:
            try:
                running.add(threading.get_ident())
                function()
            finally:
                with lock:
                    running.clear()
        except BaseException as error:
            return error
        return None

    try:
        return await asyncio.wrap_future(_pool.submit(copy_context().run, call))
    except asyncio.CancelledError:
        with lock:
            for thread in running:
                raise_thread_exception(thread, TimeLimitExceeded)
        raise
