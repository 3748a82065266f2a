"""Rates, waiting times and hot partitions, as functions of what was seen and when."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

SPACING = 5.0
_TOO_OLD = 120.0
_SHORTEST_SPAN = 1.0
_HOT_FLOOR = 10
_HOT_RATIO = 3


class Mark(msgspec.Struct, frozen=True, array_like=True):
    """One queue at one moment. The four figures after `backlog` are running totals."""

    at: float
    ready: int
    backlog: int  # Ready, prefetched, running and throttled.
    delivered: int
    failed: int
    waits: int
    wait_seconds: float
    wait: float | None = None  # The waiting time that was worked out then.
    whole: bool = True  # Every worker had reported lately. If not, the totals are behind, and give no rate.


class Trend(NamedTuple):
    wait: float | None
    produced_rate: float | None = None
    delivered_rate: float | None = None
    error_rate: float | None = None


def trend(marks: Sequence[Mark], now: Mark) -> Trend:
    """Compare the present with earlier marks, which come oldest first."""
    recent = [mark for mark in marks if _SHORTEST_SPAN <= now.at - mark.at <= _TOO_OLD]
    if not recent or now.delivered < recent[0].delivered:  # Totals fall if Redis has lost its data.
        return Trend(_standing_wait(marks, now))
    then = next((mark for mark in recent if mark.whole), recent[0])
    span, delivered, waits = now.at - then.at, now.delivered - then.delivered, now.waits - then.waits
    wait = (now.wait_seconds - then.wait_seconds) / waits if waits > 0 else _standing_wait(marks, now)
    if not (then.whole and now.whole):
        return Trend(wait)
    return Trend(
        wait=wait,
        # Senders never touch Redis, so arrivals are what left plus what the backlog gained.
        produced_rate=max(delivered + now.backlog - then.backlog, 0) / span,
        delivered_rate=delivered / span,
        error_rate=(now.failed - then.failed) / span,
    )


def with_mark(marks: Sequence[Mark], new: Mark) -> list[Mark]:
    """The two to keep. Across a gap in the heartbeats, the older is the last that was whole."""
    return [*([mark for mark in marks if mark.whole] or marks)[-1:], new]


def is_due(marks: Sequence[Mark], now: float) -> bool:
    return not marks or not 0 <= now - marks[-1].at < (SPACING if marks[-1].whole else _SHORTEST_SPAN)


def hot_partitions(depths: Sequence[int]) -> list[int]:
    """The partitions that hold several times the mean of the others."""
    total, others = sum(depths), len(depths) - 1
    return [
        index
        for index, depth in enumerate(depths)
        if others and depth >= _HOT_FLOOR and depth * others > _HOT_RATIO * (total - depth)
    ]


def _standing_wait(marks: Sequence[Mark], now: Mark) -> float | None:
    """While nothing finishes, the job at the front grows older with the clock."""
    if not now.ready:
        return 0.0
    if not marks or not marks[-1].ready or marks[-1].delivered != now.delivered:
        return marks[-1].wait if marks and now.at - marks[-1].at <= _TOO_OLD else None
    return (marks[-1].wait or 0.0) + now.at - marks[-1].at
