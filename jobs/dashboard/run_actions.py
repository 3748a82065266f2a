"""What the buttons of a workflow's run do."""

from __future__ import annotations

from functools import partial

import jobs
from jobs.app.runtime import get_broker
from jobs.core.errors import Error
from jobs.dashboard import run_search
from jobs.dashboard.actions import Name, Order, Progress
from jobs.dead import numbers
from jobs.inspection import runs


class RunOrder(Order, frozen=True):
    id: Name
    version: Name


class SignalOrder(RunOrder, frozen=True):
    name: str
    value: str = ""  # JSON, as it was typed.


class RetryOrder(RunOrder, frozen=True):
    force: bool = False


def signal(order: SignalOrder, _: Progress) -> str:
    typed = numbers.parse(order.value.strip() or "null", object, "The signal's contents")
    value = numbers.exact(typed, None, None)
    _unchanged(order)
    jobs.signal(order.id, order.name, value)
    return f"Sent the signal {order.name.strip()} to {order.id}."


def cancel(order: RunOrder, _: Progress) -> str:
    state = _unchanged(order)
    from jobs.workflows.durable import operating

    if not operating.cancel(get_broker().database, order.id, partial(_unchanged, order)):
        raise Error(f"The run {order.id} has ended, or is ending already. Nothing was done.")
    if state == "compensation_failed":
        return f"Gave up the failed compensation of {order.id}. The others go on."
    return f"Cancelling {order.id}. Steps that have begun finish, and then its compensations run."


def retry(order: RetryOrder, _: Progress) -> str:
    _unchanged(order)
    from jobs.workflows.durable import operating

    operating.retry(get_broker().database, order.id, force=order.force, check=partial(_unchanged, order))
    return f"Retrying {order.id}{', though it was compensated' * order.force}."


def _unchanged(order: RunOrder) -> str:
    """The run's state, if that is still what the person saw."""
    if (found := runs.show(order.id, count=1)) is None:
        raise Error(f"The run {order.id} is no longer there. Nothing was done.")
    state = found.run.state
    if run_search.version(found) != order.version:
        raise Error(
            f"The run {order.id} has changed since you saw it. Its state is {state}. Nothing was done."
        )
    return state
