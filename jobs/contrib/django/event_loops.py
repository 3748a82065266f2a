"""Django refuses queries on an event loop's thread. Under gevent, every thread seems to be that one.

Threads are greenlets there, and asyncio keeps one running loop for all of them. A greenlet that sees another's
loop can make no query, and Django hides its open transaction from it.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_hidden: dict[object, asyncio.AbstractEventLoop | None] = {}  # By greenlet, the loop that it must not see.


def on_event_loop() -> bool:
    return asyncio._get_running_loop() is not None


@contextmanager
def without_foreign_loop() -> Iterator[None]:
    """Hide another greenlet's loop from this one alone. With real threads it does nothing."""
    loop = asyncio._get_running_loop()
    if getattr(loop, "_thread_id", None) in (None, threading.get_ident()):
        yield
        return
    import greenlet

    _follow_switches(threading.get_native_id())
    _hide(greenlet.getcurrent())
    try:
        yield
    finally:
        asyncio._set_running_loop(_hidden.pop(greenlet.getcurrent()))


def _hide(current: object) -> None:
    _hidden[current] = asyncio._get_running_loop()
    asyncio._set_running_loop(None)


@cache
def _follow_switches(thread: int) -> None:
    """Others run while a query waits, and they must find the loop. Each real thread has its own tracer."""
    import greenlet

    def switched(event: str, greenlets: Any) -> None:
        origin, target = greenlets
        if origin in _hidden:
            asyncio._set_running_loop(_hidden[origin])
        if target in _hidden:
            _hide(target)
        if earlier is not None:
            earlier(event, greenlets)

    earlier = greenlet.settrace(switched)
