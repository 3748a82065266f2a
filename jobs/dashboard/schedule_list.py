"""The schedules that were set at run time, a page at a time, and what their buttons do."""

from __future__ import annotations

from dataclasses import astuple, replace

from jobs.core.errors import Error
from jobs.dashboard.actions import Name, Order, Progress
from jobs.dashboard.records import Row, plain, version_of
from jobs.scheduling import schedules
from jobs.scheduling.schedules import Schedule

_PAGE = 50


class ScheduleOrder(Order, frozen=True):
    name: Name
    version: Name


def find(text: str, page: int) -> Row:
    count, page, found = schedules.search(text.strip(), page, _PAGE)
    rows = [plain(each) | {"version": _version(each)} for each in found]
    return {"count": count, "page": page, "pages": -(-count // _PAGE), "schedules": rows}


def pause(order: ScheduleOrder, _: Progress) -> str:
    schedules.set_paused(_unchanged(order), True)
    return f"Paused {order.name}. The ticks of a pause are never sent."


def resume(order: ScheduleOrder, _: Progress) -> str:
    schedules.set_paused(_unchanged(order), False)
    return f"Resumed {order.name}, with its next tick."


def run_now(order: ScheduleOrder, _: Progress) -> str:
    return f"Sent the job of {order.name}, as {schedules.run_now(_unchanged(order)).message_id}."


def remove(order: ScheduleOrder, _: Progress) -> str:
    schedules.unschedule(_unchanged(order))
    return f"Removed {order.name}."


def _unchanged(order: ScheduleOrder) -> str:
    if (found := schedules.find(order.name)) is None:
        raise Error(f"The schedule {order.name} is no longer there. Nothing was done.")
    if _version(found) != order.version:
        raise Error(f"The schedule {order.name} has changed since you saw it. Nothing was done.")
    return order.name


def _version(schedule: Schedule) -> str:
    """A tick is no change."""
    return version_of(astuple(replace(schedule, next_run=None, last_run=None, error=None)))
