"""The last hour, for the charts. Tabs that ask for the same within seconds share one reading."""

from __future__ import annotations

import threading
import time
from functools import lru_cache
from typing import Any

from jobs import inspection

_SHARED_FOR = 3


class History:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read = lru_cache(maxsize=32)(_read)

    def of(self, queue: str | None, actor: str | None) -> dict[str, Any]:
        with self._lock:
            return self._read(queue, actor, time.monotonic() // _SHARED_FOR)


def _read(queue: str | None, actor: str | None, _moment: float) -> dict[str, Any]:
    periods = [_figures(period) for period in inspection.history(queue, actor)]
    if actor:  # Depth belongs to a queue.
        depths = {period.start: period.depth for period in inspection.history(queue)}
        periods = [figures | {"depth": depths.get(figures["start"])} for figures in periods]
    actors = [
        {"actor": each.actor, "queue": each.queue} | _figures(each.period)
        for each in inspection.actors(queue)
    ]
    return {"periods": periods, "actors": actors}


def _figures(period: inspection.Period) -> dict[str, Any]:
    plain = ("start", "seconds", "done", "retried", "deferred", "dead", "cancelled", "depth")
    times = {"run": _quantiles(period.run), "wait": _quantiles(period.wait)}
    return {name: getattr(period, name) for name in plain} | times


def _quantiles(histogram: inspection.Histogram) -> dict[str, float | None]:
    return {f"p{share}": histogram.quantile(share / 100) for share in (50, 95, 99)}
